"""The training loop. Everything but the steps themselves is a Keras callback."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property

import keras
import numpy as np
import tensorflow as tf

from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.errors import DivergedError, Interrupted, RunError, SettingsError
from ksd_tf.inference.networks import get_network_config
from ksd_tf.runs.checkpoints import Checkpoint, NamedArrays, TrainingHistory
from ksd_tf.runs.run import Run
from ksd_tf.runtime.devices import Devices
from ksd_tf.training import memory, state
from ksd_tf.training.evaluation_schedule import EvaluationSchedule, get_sample_count
from ksd_tf.training.executor import TrainStepExecutor
from ksd_tf.training.overfitting_probe import OverfittingProbe
from ksd_tf.training.snapshot import GeneratorSnapshot
from ksd_tf.training.statistics import LOSS_NAMES
from ksd_tf.training.transfer import transfer_networks

MAX_CALL_SECONDS = 0.5  # signals are handled between calls of the executor
# Workers exchange `status * _STATUS_UNIT + step_count`. A higher status is a signal's number + 2.
_RUNNING, _FINISHED, _FAILED, _STATUS_UNIT = 0, 1, 2, 2**32
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")

type Logs = dict[str, float]


class TrainerCallback(keras.callbacks.Callback):
    """A callback that reads its `trainer`, and accepts a "batch" of any number of steps."""

    trainer: Trainer

    def get_step_limit(self) -> float:
        """Return how many steps may run before this callback must be called again."""
        return math.inf


class Trainer:
    """Trains a run's GAN until a callback sets `model.stop_training`.

    To callbacks, an epoch is the interval between two evaluations, and a batch is one call of the
    executor, numbered by its step from 0. A call ends at the next scheduled event, so no result
    depends on how many steps it takes.

    Args:
        run: The run to train. The caller holds its lock.
        images: The run's whole dataset.
        devices: The devices to train on.
        start: The checkpoint to resume from, or None for a new run.

    Attributes:
        history: The step, the time, and the rows that callbacks have recorded.
        statistics: The executor's results for the latest call, each of shape (steps,).
        best_weights: The generator of `history.best`.
        is_evaluation_scheduled: False if the epoch ends only because training does.
        is_state_valid: Whether the variables belong to `history.step`, and are fit to save.
        seconds_per_step: The latest call's speed.
        signal_number: The signal that interrupts training, or 0.
    """

    def __init__(
        self, run: Run, images: ImageDataset, devices: Devices, start: Checkpoint | None = None
    ) -> None:
        settings = run.settings
        self.run, self.devices = run, devices
        self.train_images, self.validation_images = images.split(settings.hold_out)
        self.history = start.progress if start else TrainingHistory()
        self.sample_count = self.history.sample_count or get_sample_count(
            run.image_spec, has_gpu=bool(devices.gpus)
        )
        self.history.sample_count = self.sample_count
        self.statistics: dict[str, np.ndarray] = {}
        self.best_weights: NamedArrays = start.arrays.get("best", {}) if start else {}
        self.is_evaluation_scheduled, self.is_state_valid = False, True
        self.seconds_per_step, self.signal_number = math.inf, 0
        self._schedule = EvaluationSchedule(settings, self.history, self.sample_count)

        precision = devices.resolve_precision(settings.precision)
        if not devices.gpus:
            batch_size = settings.batch_size // (settings.accumulation_steps or 1)
            memory.require_host_memory(get_network_config(run, precision), batch_size)
        if settings.deterministic:
            tf.config.experimental.enable_op_determinism()
        with self._translate_errors():
            self._executor = TrainStepExecutor(
                run, self.train_images, devices, precision, is_resumed=start is not None
            )
            self.gan = self._executor.gan
            if start:
                state.restore_state(self.gan, start.arrays)
            elif settings.fine_tune:
                transfer_networks(Run.open(settings.fine_tune), run, self.gan)

    @cached_property
    def snapshot(self) -> GeneratorSnapshot:
        """The EMA generator, for callbacks to sample and save."""
        return GeneratorSnapshot(self.run, self.gan)

    @cached_property
    def probe(self) -> OverfittingProbe | None:
        """Measures the discriminator's overfitting, if the run has a validation split."""
        if not self.validation_images:
            return None
        datasets = (self.train_images, self.validation_images)
        return OverfittingProbe(self.gan, *datasets, self.run.settings.conditional)

    def fit(self, callbacks: Sequence[keras.callbacks.Callback]) -> TrainingHistory:
        """Train, calling `callbacks` in order. `on_train_end` is called after an error too.

        Returns:
            The run's history.

        Raises:
            Interrupted: If a signal stopped training.
        """
        for callback in callbacks:
            if isinstance(callback, TrainerCallback):
                callback.trainer = self
            callback.set_model(self.gan)
            callback.set_params({"verbose": 0, "epochs": None, "steps": None})
        self.gan.stop_training, self.history.final = False, None
        started = []
        with self._translate_errors():
            self._executor.compile()
            try:
                for callback in callbacks:
                    callback.on_train_begin({})
                    started.append(callback)
                self._run_loop(callbacks)
            finally:
                with ExitStack() as stack:
                    for callback in reversed(started):
                        stack.callback(callback.on_train_end, dict(self.history.final or {}))
        if self.signal_number:
            raise Interrupted(
                f"Stopped at step {self.history.step:,} and saved. The same command resumes.",
                self.signal_number,
            )
        return self.history

    def _run_loop(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        history, gan = self.history, self.gan
        limits = [cb.get_step_limit for cb in callbacks if isinstance(cb, TrainerCallback)]
        limits.append(self._schedule.get_step_limit)
        if any(map(_observes_each_step, callbacks)):
            limits.append(lambda: 1)
        origin, epoch = time.monotonic() - history.seconds, len(history.scores)
        epoch_steps, loss_sums = 0, dict.fromkeys(LOSS_NAMES, 0.0)
        is_stopping = False
        while True:
            with self._report_failure():
                for callback in () if is_stopping or epoch_steps else callbacks:
                    callback.on_epoch_begin(epoch, {})
                for callback in () if is_stopping else callbacks:
                    callback.on_train_batch_begin(history.step, {})
            step_limit = min(limit() for limit in limits)
            if not (count := self._agree_on_step_count(step_limit, is_stopping)):
                return
            self._run_steps(count)
            history.seconds = time.monotonic() - origin
            epoch_steps += count
            for name in LOSS_NAMES:
                loss_sums[name] += float(self.statistics[name].sum(dtype=np.float64))

            with self._report_failure():
                logs = {name: float(values[-1]) for name, values in self.statistics.items()}
                for callback in callbacks:
                    callback.on_train_batch_end(history.step - 1, logs)
                self.is_evaluation_scheduled = self._schedule.is_due()
                if self.is_evaluation_scheduled or gan.stop_training:
                    logs = {name: total / epoch_steps for name, total in loss_sums.items()}
                    with self._schedule.record_evaluation():
                        for callback in callbacks:
                            callback.on_epoch_end(epoch, logs)
                    epoch, epoch_steps, loss_sums = epoch + 1, 0, dict.fromkeys(LOSS_NAMES, 0.0)
            is_stopping = gan.stop_training or bool(self.signal_number)

    def _run_steps(self, count: int) -> None:
        self.is_state_valid, start = False, time.perf_counter()
        self.statistics = self._executor.run_steps(count)
        self.seconds_per_step = (time.perf_counter() - start) / count
        self.history.step += count
        self.is_state_valid = True

    def _agree_on_step_count(self, step_limit: float, is_stopping: bool) -> int:
        """Return the chief's length for the next call, or 0 if any worker stops."""
        limit = min(
            step_limit, self._executor.steps_per_execution, MAX_CALL_SECONDS / self.seconds_per_step
        )
        count = max(int(limit), 1) if self.devices.is_chief else 0
        status = _RUNNING
        if is_stopping:
            status = _FAILED + self.signal_number if self.signal_number else _FINISHED
        message = self.devices.all_reduce_max(status * _STATUS_UNIT + count)
        status, count = divmod(int(message), _STATUS_UNIT)
        if status == _FAILED:
            raise RunError("Training stopped on another worker, whose output gives the cause.")
        if status > _FAILED:
            self.signal_number = status - _FAILED
        return count if status == _RUNNING else 0

    @contextmanager
    def _report_failure(self) -> Iterator[None]:
        """Release the other workers if a callback raises, since they wait for this one."""
        try:
            yield
        except Exception as error:
            if isinstance(error, DivergedError):
                self.is_state_valid = False
            if not isinstance(error, tf.errors.OpError):
                self.devices.all_reduce_max(_FAILED * _STATUS_UNIT)
            raise

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            # TensorFlow puts the cause at the end of a long stack trace.
            cause = " ".join(" ".join(error.message.splitlines()[-3:]).split())[-400:]
            if isinstance(error, tf.errors.ResourceExhaustedError) and "space" not in cause:
                raise SettingsError(f"Training ran out of memory. {memory.ADVICE}") from error
            action = "Start every worker" if self.devices.has_workers else "Run the command"
            raise RunError(f"Training stopped: {cause}\n{action} again to resume.") from error


def get_budget_fraction(run: Run, history: TrainingHistory) -> float:
    """Return the larger used fraction of `steps` and `max_minutes`: 1 or more once one is spent."""
    steps, minutes = run.settings.steps, run.settings.max_minutes
    return max(history.step / (steps or math.inf), history.seconds / 60 / (minutes or math.inf))


def _observes_each_step(callback: keras.callbacks.Callback) -> bool:
    """Return whether a user's callback has a batch hook, whose results must not depend on speed."""
    return not isinstance(callback, TrainerCallback) and any(
        getattr(getattr(callback, hook), "__func__", None)
        is not getattr(keras.callbacks.Callback, hook)
        for hook in _BATCH_HOOKS
    )
