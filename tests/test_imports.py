"""What importing each part of the package does to the process. Each test starts a new one."""

import os
import subprocess
import sys

SIDE_EFFECTS = """
import logging, os, signal, sys, warnings
import keras, tensorflow as tf
from PIL import Image, ImageFile

def read_process_state():
    return {
        "environment": {k: v for k, v in os.environ.items() if k != "TF_ENABLE_ONEDNN_OPTS"},
        "pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, "HEIF" in Image.OPEN),
        "warnings": [f for f in warnings.filters if f[2].__module__ == "builtins"],
        "logging": (list(logging.root.handlers), logging.root.level, tf.get_logger().level),
        "signals": signal.getsignal(signal.SIGINT),
        "path": list(sys.path),
        "threads": tf.config.threading.get_intra_op_parallelism_threads(),
        "dtype": keras.config.dtype_policy().name,
    }

def reject_redirection(*arguments):
    raise AssertionError("A file descriptor was redirected.")

os.dup2 = reject_redirection
before = read_process_state()
import ksd_tf
from ksd_tf.networks import SpectralConv2D
ksd_tf.losses.get("ksd_normal"), ksd_tf.GAN
after = read_process_state()
assert after == before, [name for name in before if after[name] != before[name]]
tf.config.set_visible_devices([], "GPU")
tf.config.threading.set_inter_op_parallelism_threads(3)  # fails once TensorFlow has started
"""


def run_script(script):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("TF_", "KERAS_BACK"))}
    command = [sys.executable, "-c", script]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_importing_a_loss_a_layer_or_gan_changes_nothing():
    run_script(SIDE_EFFECTS)


def test_commands_and_registration_import_without_tensorflow():
    run_script(
        "import sys; sys.modules['tensorflow'] = None\n"
        "import ksd_tf, ksd_tf.cli.main, ksd_tf.cli.summaries\n"
        "ksd_tf.register_loss('my_loss', print)\n"
        "for command in ksd_tf.cli.parser.COMMANDS.values(): getattr(ksd_tf, command.function)"
    )
