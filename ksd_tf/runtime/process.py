"""Process-wide set-up. Commands call it explicitly, so that importing a layer changes nothing."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module

from ksd_tf.runtime.private_api import get_cpu_features


def enable_onednn() -> None:
    """Default `TF_ENABLE_ONEDNN_OPTS`, which TensorFlow reads once, when it is imported."""
    if "AVX2" in get_cpu_features():  # TensorFlow enables oneDNN only on newer processors
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


@cache
def load_tensorflow() -> None:
    """Import TensorFlow without its start-up messages. Call it before any module that needs it."""
    enable_onednn()
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "0":
        with suppress_native_stderr():  # some C++ lines come before the log level applies
            import_module("tensorflow").get_logger().setLevel("ERROR")
    from ksd_tf.runtime.gpus import select_usable_gpus

    select_usable_gpus()


@contextmanager
def suppress_native_stderr() -> Iterator[None]:
    """Discard all that the process writes to file descriptor 2, as C++ libraries do directly."""
    sys.stderr.flush()
    standard_error = os.dup(2)
    try:
        with open(os.devnull, "wb") as null_device:
            os.dup2(null_device.fileno(), 2)
        yield
    finally:
        os.dup2(standard_error, 2)
        os.close(standard_error)
