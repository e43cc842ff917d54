import gc
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

CACHE = tempfile.TemporaryDirectory(prefix="ksd-tf-tests-")
os.environ |= {"NO_GCE_CHECK": "true", "KSD_TF_CACHE": CACHE.name}
os.environ["TF_NUM_INTRAOP_THREADS"] = "1"  # the tests already run side by side

import ksd_tf  # noqa: E402
from ksd_tf.runtime.process import load_tensorflow  # noqa: E402

load_tensorflow()

import tensorflow as tf  # noqa: E402

from ksd_tf.cli.main import main  # noqa: E402
from ksd_tf.config.extensions import ARCHITECTURES, LOSSES  # noqa: E402
from ksd_tf.config.features import FEATURE_EXTRACTORS  # noqa: E402
from ksd_tf.data.readers import READERS  # noqa: E402
from ksd_tf.runtime import devices, plugins  # noqa: E402
from ksd_tf.training.trainer import Trainer  # noqa: E402
from tests.helpers import TINY, make_smooth_images  # noqa: E402

# This process checks exact values and replicas on virtual CPUs. Tests marked `gpu` start their own.
HAS_GPU = bool(tf.config.list_physical_devices("GPU"))
tf.config.set_visible_devices([], "GPU")
devices.initialize_devices(2)  # virtual devices must exist before TensorFlow's first operation
settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _work_in_a_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _select_the_device_of_subprocesses(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    elif not HAS_GPU:
        pytest.skip("TensorFlow finds no GPU")


@pytest.fixture
def train_eagerly(monkeypatch):
    """Skip tracing the training step, which takes longer than running it a few times."""
    fit = Trainer.fit

    def fit_eagerly(*arguments):
        tf.config.run_functions_eagerly(True)
        try:
            return fit(*arguments)
        finally:
            tf.config.run_functions_eagerly(False)

    monkeypatch.setattr(Trainer, "fit", fit_eagerly)


@pytest.fixture
def unload_plugins(monkeypatch):
    """Start with only the built-in names. Yields a function that unloads the test's plugins."""
    registries = (LOSSES, ARCHITECTURES, FEATURE_EXTRACTORS, READERS)
    for registry in registries:
        for name in registry.keys() - registry.builtin_names:
            monkeypatch.delitem(registry, name)  # other test modules still need theirs

    def unload():
        for registry in registries:
            for name in registry.keys() - registry.builtin_names:
                del registry[name]
        plugins._loaded_plugins.clear()
        for name in [name for name in sys.modules if name.startswith("ksd_tf_plugin_")]:
            del sys.modules[name]

    monkeypatch.setattr(sys, "path", list(sys.path))
    yield unload
    unload()


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("KSD_TF_TEST_DATA")
    if not directory:
        pytest.skip(
            "KSD_TF_TEST_DATA does not name the directory of real data and reference values"
        )
    return Path(directory)


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """200 color images at 16 px, in three classes with names that need escaping."""
    path = tmp_path_factory.mktemp("data") / "shapes <b>.npz"
    names = ["<script>alert(1)</script>", "=1+1 | $x_", "caña"]
    np.savez(path, images=make_smooth_images(200), labels=np.arange(200) % 3, class_names=names)
    return path


@pytest.fixture(scope="session")
def trained(tmp_path_factory, source):
    """The result of a short conditional run."""
    directory = tmp_path_factory.mktemp("trained")
    return ksd_tf.train(
        **TINY,
        dataset=source,
        conditional=True,
        steps=30,
        score_every=10,
        out=directory / "run <img src=x>",
        export_dir=directory / "models",
    )


@pytest.fixture
def cli(capsys):
    """A function that runs a command in this process, and returns (exit status, stdout, stderr)."""

    def run_command(*arguments):
        try:
            exit_status = main([str(argument) for argument in arguments])
        except SystemExit as error:
            exit_status = error.code
        return exit_status, *capsys.readouterr()

    return run_command


@pytest.fixture(autouse=True, scope="module")
def _exclude_survivors_from_garbage_collection():
    """Traced graphs leave millions of objects, which every later collection would traverse."""
    yield
    gc.collect()
    gc.freeze()
