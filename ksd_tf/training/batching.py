"""Choose a new run's global batch from the device count, and its microbatches from their memory."""

from dataclasses import replace

from ksd_tf.config.resolve import check_batch_divisibility
from ksd_tf.config.settings import Settings
from ksd_tf.errors import SettingsError
from ksd_tf.inference.networks import get_network_config
from ksd_tf.runs.run import Run
from ksd_tf.runtime.devices import Devices
from ksd_tf.training.gan import MIN_BATCH_SIZE
from ksd_tf.training.memory import estimate_training_bytes

PUBLISHED_PRESETS = ("paper", "celeba", "mini_imagenet")  # their batch is part of the method
MAX_GLOBAL_BATCH_SIZE = 4096  # a kernel loss's memory grows with its square
TRAINING_MEMORY_FRACTION = 0.6  # the dataset and the libraries need the rest


def select_global_batch_size(settings: Settings, devices: Devices, image_count: int) -> int:
    """Return the batch size of a new run whose `settings.batch_size` is a default for one device.

    Each GPU gets that default, while the global batch stays within half of `image_count`. CPU
    replicas divide it, rounded up to equal shards.
    """
    size, replicas = settings.batch_size, devices.replicas
    if replicas == 1 or settings.preset in PUBLISHED_PRESETS:
        return size
    local_size = max(-(-size // replicas), MIN_BATCH_SIZE)
    if devices.gpus or (settings.preset or "").startswith("gpu"):
        limit = min(image_count // 2, MAX_GLOBAL_BATCH_SIZE) // replicas
        local_size = max(local_size, min(size, limit))
    return local_size * replicas


def resolve_accumulation_steps(run: Run, devices: Devices) -> Run:
    """Return `run` with `accumulation_steps` set, by default to the fewest that fit in memory."""
    settings = run.settings
    if settings.accumulation_steps:
        return run
    network_config = get_network_config(run, settings.precision)
    local_size = settings.batch_size // devices.replicas
    available = -devices.all_reduce_max(-TRAINING_MEMORY_FRACTION * devices.get_memory_bytes())
    counts = [n for n in range(1, local_size // MIN_BATCH_SIZE + 1) if local_size % n == 0] or [1]
    fitting = (
        n for n in counts if estimate_training_bytes(network_config, local_size // n) <= available
    )
    return replace(run, settings=settings.update(accumulation_steps=next(fitting, counts[-1])))


def check_step_settings(settings: Settings, devices: Devices) -> None:
    """Raise `SettingsError` unless the batch splits equally, and the schedules are valid."""
    settings.check_schedule()
    check_batch_divisibility(settings.batch_size, devices.replicas)
    local_size = settings.batch_size // devices.replicas
    if local_size % (settings.accumulation_steps or 1):
        raise SettingsError(
            f"accumulation_steps must divide each replica's {local_size} images of a batch; "
            f"got {settings.accumulation_steps}."
        )
