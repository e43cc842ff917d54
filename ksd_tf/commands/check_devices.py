"""The `devices` command."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from ksd_tf.commands.planning import Plan, plan_run, read_overrides
from ksd_tf.config.names import Precision
from ksd_tf.errors import RunError

if TYPE_CHECKING:
    from ksd_tf.training.gan import GAN

TIMED_SECONDS = 3
COMPARED_IMAGE_COUNT = 16
TOLERANCES = {"float32": 0.01, "bfloat16": 0.1, "float16": 0.1}  # GPUs round float32 to TF32


class PrecisionCheck(TypedDict):
    """The speed and the accuracy of training in one precision."""

    precision: str
    """The precision of the networks' arithmetic."""
    milliseconds: float
    """Mean duration of a training step, without compilation."""
    error: float
    """Relative error of the networks' outputs, against float32 on the CPU."""


class DevicesResult(TypedDict):
    """The result of `check_devices`."""

    devices: str
    """The devices that would train."""
    preset: str | None
    """The preset that was timed."""
    resolution: int | str | None
    """The resolution that was timed."""
    batch_size: int
    """Images in one update, over all replicas."""
    accumulation_steps: int | None
    """Microbatches that each replica splits its part of a batch into."""
    checks: list[PrecisionCheck]
    """One check in float32 and, if that differs, one in the run's precision."""


def check_devices(config: str | Path | None = None, **settings: Any) -> DevicesResult:
    """Time the training step, and check the devices' arithmetic against the CPU's.

    Args:
        config: A YAML file of settings.
        **settings: The settings of `train`. Nothing is written.

    Returns:
        The devices, and the time and error in each precision.

    Raises:
        RunError: A loss is not finite, or the error is too large for the precision.
    """
    overrides, source = read_overrides(settings, config)
    with TemporaryDirectory() as unused:
        plan = plan_run(overrides | {"out": unused}, source=source)
    resolved = plan.run.settings
    precisions: list[Precision] = list(dict.fromkeys(["float32", resolved.precision]))
    return {
        "devices": plan.devices.describe(),
        "preset": resolved.preset,
        "resolution": resolved.resolution,
        "batch_size": resolved.batch_size,
        "accumulation_steps": resolved.accumulation_steps,
        "checks": [_check_precision(plan, precision) for precision in precisions],
    }


def _check_precision(plan: Plan, precision: Precision) -> PrecisionCheck:
    from ksd_tf.training.executor import TrainStepExecutor
    from ksd_tf.training.statistics import LOSS_NAMES

    devices = plan.devices
    executor = TrainStepExecutor(plan.run, plan.images, devices, precision)
    executor.compile()
    statistics = executor.run_steps(1)
    step_count, start = 0, time.monotonic()
    while devices.all_reduce_max(elapsed := time.monotonic() - start) < TIMED_SECONDS:
        step_count += (count := executor.steps_per_execution)
        statistics = executor.run_steps(count)

    losses = {name: float(statistics[name][-1]) for name in LOSS_NAMES}
    error = _compute_relative_error(plan, executor.gan)
    if not (error <= TOLERANCES[precision] and np.isfinite(list(losses.values())).all()):
        raise RunError(
            f"In {precision}, {devices.describe()} gave losses of {losses} and outputs {error:.1%} "
            "from the CPU's. Check the drivers, or try another --precision."
        )
    return {"precision": precision, "milliseconds": 1000 * elapsed / step_count, "error": error}


def _compute_relative_error(plan: Plan, gan: GAN) -> float:
    """XLA samples other random numbers, so this compares the trained networks on fixed inputs."""
    import tensorflow as tf

    from ksd_tf import networks
    from ksd_tf.inference.networks import get_network_config
    from ksd_tf.networks.sampler import from_uint8, pack_inputs

    settings = plan.run.settings
    microbatch_size = settings.batch_size // (settings.accumulation_steps or 1)
    real = plan.images.sample(min(COMPARED_IMAGE_COUNT, microbatch_size))
    labels = real.labels if settings.conditional else None
    latents = np.random.RandomState(0).randn(len(real), settings.latent_size).astype(np.float32)

    def compute_outputs(generator: Any, discriminator: Any) -> tf.Tensor:
        batches = (generator(pack_inputs(latents, labels)), from_uint8(real[:]))
        return tf.cast([discriminator(pack_inputs(x, labels)) for x in batches], "float32")

    trained = (gan.generator, gan.discriminator)
    actual = tf.function(
        lambda: compute_outputs(*trained), jit_compile=plan.devices.uses_xla, autograph=False
    )()
    with tf.device("CPU:0"):
        network_config = get_network_config(plan.run)
        copies = (networks.generator(network_config), networks.discriminator(network_config))
        for copy, network in zip(copies, trained, strict=True):
            copy.set_weights(network.get_weights())
        expected = compute_outputs(*copies)
    return float(tf.norm(actual - expected) / tf.norm(expected))
