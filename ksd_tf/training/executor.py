"""Run many training steps in one compiled call."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from ksd_tf.config.names import Precision
from ksd_tf.config.settings import Settings
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.data.pipeline import Chunk, InputPipeline, load_batch
from ksd_tf.runs.run import Run
from ksd_tf.runtime.devices import Devices
from ksd_tf.training.builders import create_initial_gan, get_state_variables, get_static_config
from ksd_tf.training.rng import StreamTable
from ksd_tf.training.statistics import STATISTICS

SECONDS_PER_EXECUTION = 0.25  # signals and time budgets are checked between calls
MAX_STEPS_PER_EXECUTION = 1024

_step_cache: ContextVar[_StepCache | None] = ContextVar("step_cache", default=None)


@contextmanager
def reuse_compiled_steps() -> Iterator[None]:
    """Let consecutive executors share one compiled step if only seeds and hyperparameters differ.

    Creating an executor then resets the previous one's model. One step is kept, until the exit.
    """
    token = _step_cache.set(_StepCache())
    try:
        yield
    finally:
        _step_cache.reset(token)


class CompiledStep:
    """A run's model, and the function that trains it.

    Attributes:
        gan: The model.
        run_chunk: Maps `(chunks, start, stop)`, with a `Chunk` for each local replica and int64
            offsets into it, to float32 (chunk steps, len(STATISTICS)), filled from start to stop.
    """

    def __init__(
        self, run: Run, train: ImageDataset | None, devices: Devices, precision: Precision
    ) -> None:
        with devices.strategy.scope():
            self.gan = gan = create_initial_gan(run, train, precision)
            self._streams = streams = StreamTable()
        self.variables = get_state_variables(gan)
        strategy, settings = devices.strategy, run.settings
        # XLA cannot compile collectives, so it compiles the clusters of operations between them.
        self.is_clustered = is_clustered = devices.uses_xla and devices.replicas > 1
        load = partial(load_batch, channels=run.data.channels, mirror=bool(settings.mirror))
        if is_clustered:  # some uint8 operations have no GPU kernel, and would run on the host
            load = tf.function(load, jit_compile=True, autograph=False)

        def run_replica_step(chunk: Chunk, offset: Tensor) -> Tensor:
            images, labels = load(chunk, offset)
            with streams.activate():
                statistics = gan.run_step((images, labels) if settings.conditional else images)
            return tf.stack([statistics[name] for name in STATISTICS])

        def run_chunk(chunks: list[Chunk], start: Tensor, stop: Tensor) -> Tensor:
            chunk = strategy.experimental_distribute_values_from_function(
                lambda context: chunks[context.replica_id_in_sync_group % len(chunks)]
            )

            def run_step(offset: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
                with tf.xla.experimental.jit_scope() if is_clustered else nullcontext():
                    results = strategy.run(run_replica_step, (chunk, offset))
                row = strategy.experimental_local_results(results)[0]
                return offset + 1, tf.tensor_scatter_nd_update(rows, [[offset]], [row])

            rows = tf.zeros((chunks[0].indices.shape[0], len(STATISTICS)))
            _, rows = tf.while_loop(
                lambda offset, _: offset < stop, run_step, (start, rows), parallel_iterations=1
            )
            streams.set_seed(gan.seed)  # runs once, now that tracing has listed the streams
            return rows

        jit_compile = devices.uses_xla and not is_clustered
        self.run_chunk = tf.function(run_chunk, jit_compile=jit_compile, autograph=False)

    def get_state(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self.variables]

    def set_state(self, state: list[np.ndarray]) -> None:
        for variable, value in zip(self.variables, state, strict=True):
            variable.assign(value)

    def restart(self, settings: Settings, initial_state: list[np.ndarray]) -> None:
        """Prepare for another run with the same `get_static_config`."""
        self.set_state(initial_state)
        assert self.gan.hyperparameters
        self.gan.hyperparameters.assign(settings)
        self.gan.seed = settings.seed
        self._streams.set_seed(settings.seed)


@dataclass
class _StepCache:
    key: object = None
    step: CompiledStep | None = None
    initial_state: list[np.ndarray] = field(default_factory=list)  # for `step.gan.seed`


class TrainStepExecutor:
    """Joins a run's model, data and devices. The position in the data follows `gan.step`.

    Args:
        run: The source of the settings.
        train: The training images.
        devices: Where to train.
        precision: The networks' precision, other than "auto".
        is_resumed: Whether a checkpoint will replace the state, which then need not fit the data.

    Attributes:
        gan: The model, in its initial state.
        steps_per_execution: How many steps to pass to `run_steps`. It is the setting of that name,
            or else adapts after each call. All workers have the same value.
    """

    def __init__(
        self,
        run: Run,
        train: ImageDataset,
        devices: Devices,
        precision: Precision,
        is_resumed: bool = False,
    ) -> None:
        settings, self._devices = run.settings, devices
        self.compiled_step = _get_compiled_step(run, train, devices, precision, is_resumed)
        self.gan = self.compiled_step.gan
        self.steps_per_execution = settings.steps_per_execution or 1
        self._is_adaptive = settings.steps_per_execution is None
        self.pipeline = InputPipeline(
            train,
            settings.batch_size * settings.n_critic,
            seed=settings.seed,
            max_resident_bytes=devices.get_dataset_memory_limit(),
            devices=devices.local_names,
            first_replica=devices.first_replica,
            replica_count=devices.replicas,
        )

    def compile(self) -> None:
        """Trace and compile the step, so that no timed call does. The state does not change."""
        step = int(self.gan.step.numpy())
        if self.compiled_step.is_clustered:  # a cluster compiles only when it runs
            state = self.compiled_step.get_state()
            self._run_within_chunk(step, 1)
            self.compiled_step.set_state(state)
        else:
            self._run_within_chunk(step, 0)

    def run_steps(self, count: int) -> dict[str, np.ndarray]:
        """Take `count` steps. How steps are grouped into calls never changes a result.

        Returns:
            float32 (count,) for each name in `STATISTICS`, equal on all workers.
        """
        start_time, step = perf_counter(), int(self.gan.step.numpy())
        rows = np.empty((count, len(STATISTICS)), np.float32)
        done = 0
        while done < count:
            part = self._run_within_chunk(step + done, count - done)
            rows[done : done + len(part)] = part
            done += len(part)
        if self._is_adaptive and count:
            seconds = self._devices.all_reduce_max(perf_counter() - start_time)
            target = int(count * SECONDS_PER_EXECUTION / seconds)
            self.steps_per_execution = min(max(target, 1), MAX_STEPS_PER_EXECUTION)
        return dict(zip(STATISTICS, rows.T, strict=True))

    def _run_within_chunk(self, step: int, max_count: int) -> np.ndarray:
        chunk_index, start = divmod(step, self.pipeline.chunk_steps)
        stop = min(start + max_count, self.pipeline.chunk_steps)
        offsets = [tf.constant(offset, "int64") for offset in (start, stop)]
        chunks = self.pipeline.get_chunks(chunk_index)
        with _disable_remapping() if self.compiled_step.is_clustered else nullcontext():
            return self.compiled_step.run_chunk(chunks, *offsets).numpy()[start:stop]


@contextmanager
def _disable_remapping() -> Iterator[None]:
    """Stop Grappler from fusing operations into ones that XLA cannot add to a cluster."""
    is_enabled = tf.config.optimizer.get_experimental_options().get("remapping", True)
    tf.config.optimizer.set_experimental_options({"remapping": False})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"remapping": is_enabled})


def _get_compiled_step(
    run: Run, train: ImageDataset, devices: Devices, precision: Precision, is_resumed: bool
) -> CompiledStep:
    cache = _step_cache.get()
    if cache is None:
        return CompiledStep(run, None if is_resumed else train, devices, precision)
    key = (get_static_config(run), devices, precision)
    if cache.step and cache.key == key:
        if cache.step.gan.seed != run.settings.seed:
            variables = get_state_variables(create_initial_gan(run, train, precision))
            cache.initial_state = [variable.numpy() for variable in variables]
        cache.step.restart(run.settings, cache.initial_state)
    else:
        cache.step, cache.initial_state = None, []  # free the previous model first
        cache.step = CompiledStep(run, train, devices, precision)
        cache.key, cache.initial_state = key, cache.step.get_state()
    return cache.step
