import socket
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
from PIL import Image

from ksd_tf import GAN, networks
from ksd_tf.config.extensions import LOSSES

TINY = {"width": 4, "latent_size": 8, "outputs": 4, "batch_size": 8, "precision": "float32"}
TINY_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in TINY.items()]


def make_smooth_images(count, size=16, seed=0):
    """Smooth color images, all different."""
    coarse = np.random.default_rng(seed).integers(0, 256, (count, 5, 5, 3), dtype=np.uint8)
    return np.array([Image.fromarray(x).resize((size, size)) for x in coarse])


def make_noise_images(count):
    """Grayscale images at 32 px, quick to make by the thousand."""
    return np.random.default_rng(0).integers(0, 256, (count, 32, 32, 1), dtype=np.uint8)


def build_small_gan(
    loss="ksd_uniform",
    create_optimizer=lambda: keras.optimizers.SGD(0.1),
    blueprint_fields=None,
    **options,
):
    keras.utils.set_random_seed(0)
    outputs = LOSSES[loss].defaults.get("outputs", 4)
    small = {"architecture": "compact", "resolution": 16, "width": 4, "latent_size": 8, "gain": 4}
    blueprint = networks.Blueprint(outputs=outputs, **small | (blueprint_fields or {}))
    gan = GAN(networks.generator(blueprint), networks.discriminator(blueprint), **options)
    gan.compile(loss, create_optimizer(), create_optimizer())
    return gan


def flatten_weights(weights):
    return np.concat([np.ravel(weight.numpy()) for weight in weights])


def spawn_command(*arguments, **options):
    command = [sys.executable, "-m", "ksd_tf", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes | options)


def wait_for_exit(process, status=0):
    out, err = process.communicate(timeout=300)
    assert process.returncode == status, err
    assert "Traceback" not in err
    return out, err


def wait_until_path_exists(pattern, process):
    deadline = time.monotonic() + 200
    while not any(Path().glob(pattern)):
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
