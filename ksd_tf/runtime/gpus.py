"""Find the GPUs that TensorFlow can train on, and say in one line why any other is unused."""

import logging
import os
import subprocess
from contextlib import suppress
from functools import cache
from importlib import metadata

import tensorflow as tf

log = logging.getLogger(__name__)
CUDNN_PACKAGE = "nvidia-cudnn-cu12"
# From this version, cuDNN has no kernels below MIN_COMPUTE_CAPABILITY. TensorFlow does not check.
CUDNN_WITHOUT_OLD_GPUS = (9, 11)
MIN_COMPUTE_CAPABILITY = (7, 5)
ASSUMED_GPU_BYTES = 8 * 2**30  # if the driver does not report it


@cache
def query_installed_gpus() -> dict[str, int]:
    """Return the memory in bytes of each GPU model that the NVIDIA driver reports."""
    command = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.check_output(
            command, stderr=subprocess.DEVNULL, encoding="utf-8", errors="replace", timeout=10
        )
    except OSError, subprocess.SubprocessError:
        return {}
    rows = (line.rpartition(", ") for line in output.splitlines())
    return {
        name: int(mebibytes) * 2**20 if mebibytes.isdigit() else ASSUMED_GPU_BYTES
        for name, _, mebibytes in rows
        if name
    }


def get_compute_capability(gpu: tf.config.PhysicalDevice) -> tuple[int, int]:
    """Return the GPU's (major, minor) compute capability, or (0, 0) if it is not NVIDIA's."""
    return tf.config.experimental.get_device_details(gpu).get("compute_capability", (0, 0))


def get_memory_bytes(gpu: tf.config.PhysicalDevice) -> int:
    """Return the GPU's total memory, which TensorFlow has no public function for."""
    return query_installed_gpus().get(_get_name(gpu), ASSUMED_GPU_BYTES)


@cache
def select_usable_gpus() -> tuple[tf.config.PhysicalDevice, ...]:
    """Return the visible GPUs, after hiding those that the installed cuDNN cannot run on."""
    gpus, cudnn_version = tf.config.get_visible_devices("GPU"), _get_cudnn_version()
    if not gpus:
        _explain_missing_gpu(has_extra=bool(cudnn_version))
        return ()
    minimum = MIN_COMPUTE_CAPABILITY if cudnn_version >= CUDNN_WITHOUT_OLD_GPUS else (0, 0)
    usable = tuple(gpu for gpu in gpus if get_compute_capability(gpu) >= minimum)
    if unsupported := next((gpu for gpu in gpus if gpu not in usable), None):
        with suppress(RuntimeError):  # TensorFlow has started, and keeps its devices
            tf.config.set_visible_devices(list(usable), "GPU")
        log.warning(
            f"Not using the {_get_name(unsupported)}: its compute capability is "
            f"{_format_version(get_compute_capability(unsupported))}, and cuDNN "
            f"{_format_version(cudnn_version)} needs {_format_version(minimum)}. "
            f"Install '{CUDNN_PACKAGE}<{_format_version(CUDNN_WITHOUT_OLD_GPUS)}' to use it."
        )
    return usable


def _explain_missing_gpu(has_extra: bool) -> None:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or tf.config.list_physical_devices("GPU") or not query_installed_gpus():
        return
    if not tf.test.is_built_with_cuda():
        advice = "this build of TensorFlow has no CUDA support. On Windows, use WSL2."
    elif has_extra:
        advice = "TensorFlow cannot open it. Set TF_CPP_MIN_LOG_LEVEL=0 to see why."
    else:
        advice = "the `gpu` extra is not installed. Run `pip install '.[gpu]'`."
    log.warning(f"Using the CPU, not the {next(iter(query_installed_gpus()))}: {advice}")


def _get_cudnn_version() -> tuple[int, ...]:
    try:
        return tuple(map(int, metadata.version(CUDNN_PACKAGE).split(".")[:2]))
    except metadata.PackageNotFoundError:
        return ()


def _get_name(gpu: tf.config.PhysicalDevice) -> str:
    return tf.config.experimental.get_device_details(gpu).get("device_name", gpu.name)


def _format_version(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
