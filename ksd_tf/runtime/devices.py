"""Which devices train, and in which precision."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property

import psutil
import tensorflow as tf
from tensorflow import Tensor

from ksd_tf.config.names import Precision
from ksd_tf.errors import SettingsError
from ksd_tf.runtime.gpus import get_compute_capability, get_memory_bytes, select_usable_gpus
from ksd_tf.runtime.private_api import get_cpu_features

MIN_BFLOAT16_COMPUTE_CAPABILITY = (8, 0)
DATASET_MEMORY_FRACTION = 0.25
_mirrored_replica_counts: set[int] = set()


@dataclass(frozen=True)
class Devices:
    """The replicas that train one model.

    Attributes:
        strategy: Their distribution strategy.
        gpus: This process's GPUs, or none if it trains on the CPU.
        is_chief: Whether this process writes the run directory.
        has_workers: Whether `TF_CONFIG` describes a cluster.
        force_xla: Compile with XLA on a CPU too, to test the code path of GPUs.
    """

    strategy: tf.distribute.Strategy
    gpus: tuple[tf.config.PhysicalDevice, ...]
    is_chief: bool = True
    has_workers: bool = False
    force_xla: bool = False

    @property
    def replicas(self) -> int:
        """The number of replicas of all workers."""
        return int(self.strategy.num_replicas_in_sync)

    @property
    def uses_xla(self) -> bool:
        return bool(self.gpus) or self.force_xla  # XLA is slower than oneDNN on a CPU

    @property
    def local_names(self) -> tuple[str, ...]:
        """The device name of each replica in this process."""
        if self.replicas == 1:
            return ("/GPU:0",) if self.gpus else ("/CPU:0",)
        return tuple(self.strategy.extended.worker_devices)

    @property
    def first_replica(self) -> int:
        """The index of this process's first replica among those of all workers."""
        indices = self.strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        return int(self.strategy.experimental_local_results(indices)[0])

    def get_memory_bytes(self) -> int:
        """Return the memory of one replica: the smallest GPU's, or its part of the main memory."""
        if self.gpus:
            return min(map(get_memory_bytes, self.gpus))
        return psutil.virtual_memory().total // len(self.local_names)

    def get_dataset_memory_limit(self) -> float:
        """Return the size in bytes of the largest dataset that stays on the device."""
        return DATASET_MEMORY_FRACTION * self.get_memory_bytes()

    def resolve_precision(self, requested: Precision) -> Precision:
        """Replace "auto" with bfloat16 where the hardware has it, and float32 elsewhere."""
        if requested != "auto":
            return requested
        if self.gpus:
            capability = min(map(get_compute_capability, self.gpus))
            is_native = capability >= MIN_BFLOAT16_COMPUTE_CAPABILITY
        else:
            is_native = "AVX512BF16" in get_cpu_features()
        return "bfloat16" if is_native else "float32"

    def describe(self) -> str:
        """Return a phrase such as "2 GPUs with XLA"."""
        if self.gpus:
            return f"{self.replicas} GPU{'s' * (self.replicas > 1)} with XLA"
        cores = f"{count} CPU cores" if (count := os.process_cpu_count()) != 1 else "1 CPU core"
        return cores if self.replicas == 1 else f"{self.replicas} replicas on {cores}"

    def all_reduce_max(self, value: float) -> float:
        """Return the largest `value` among the workers, so that all take the same decision."""
        if not self.has_workers:
            return value
        return float(self._reduce_max(tf.constant([value], "float64")))

    @cached_property
    def _reduce_max(self) -> Callable[[Tensor], Tensor]:
        # An eager `gather` traces a new function on each call.
        def reduce_max(value: Tensor) -> Tensor:
            values = self.strategy.run(lambda: tf.identity(value))
            return tf.reduce_max(self.strategy.gather(values, axis=0))

        return tf.function(reduce_max, autograph=False)


def prefer_parallel_operations() -> None:
    """On two cores, small operations finish sooner side by side than split between threads."""
    if os.process_cpu_count() == 2 and not tf.config.get_visible_devices("GPU"):
        with suppress(RuntimeError):  # TensorFlow has started, and keeps its threads
            tf.config.threading.set_intra_op_parallelism_threads(1)


@cache
def initialize_devices(replicas: int | None = None) -> Devices:
    """Create the strategy. Call it before any other use of TensorFlow, which fixes its devices.

    Args:
        replicas: GPUs to use, or virtual CPU devices where there is none. Default: every GPU.
    """
    gpus = select_usable_gpus()
    if os.environ.get("TF_CONFIG"):
        return _join_cluster(gpus, replicas)
    count = replicas or len(gpus) or 1
    if gpus and count > len(gpus):
        raise SettingsError(f"replicas is {count}, but TensorFlow sees only {len(gpus)} GPUs.")
    if count == 1:
        return Devices(tf.distribute.get_strategy(), gpus[:1])
    if _mirrored_replica_counts - {count}:  # TensorFlow gives every mirrored group the same key
        raise SettingsError(
            f"This process has used {min(_mirrored_replica_counts)} replicas, and TensorFlow "
            f"cannot change that. Start a new process for {count} replicas."
        )
    names = tf.config.list_logical_devices("GPU") if gpus else _create_virtual_cpus(count)
    _mirrored_replica_counts.add(count)
    return Devices(tf.distribute.MirroredStrategy(names[:count]), gpus[:count])


def _create_virtual_cpus(count: int) -> list[tf.config.LogicalDevice]:
    cpu = tf.config.list_physical_devices("CPU")[0]
    if len(tf.config.get_logical_device_configuration(cpu) or ()) < count:
        try:
            configurations = [tf.config.LogicalDeviceConfiguration()] * count
            tf.config.set_logical_device_configuration(cpu, configurations)
        except RuntimeError:
            raise SettingsError(
                f"TensorFlow has already started with fewer than {count} devices. "
                "Train with replicas before any other use of it, or in a new process."
            ) from None
    return list(tf.config.list_logical_devices("CPU"))


def _join_cluster(gpus: tuple[tf.config.PhysicalDevice, ...], replicas: int | None) -> Devices:
    if replicas:
        raise SettingsError("Leave replicas unset with TF_CONFIG: each worker uses all its GPUs.")
    prefer_parallel_operations()  # the strategy starts TensorFlow, which fixes its threads
    # The automatic choice is a ring over gRPC, even between GPUs.
    implementations = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(
        implementation=implementations.NCCL if gpus else implementations.RING
    )
    try:
        strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    except (ValueError, AttributeError, TypeError) as error:
        raise SettingsError(f"TF_CONFIG does not describe a cluster: {error}") from None
    return Devices(strategy, gpus, strategy.extended.should_checkpoint, has_workers=True)
