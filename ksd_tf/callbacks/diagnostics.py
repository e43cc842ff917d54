"""Stop a run that has failed, and warn about one that has a problem."""

import logging

import numpy as np

from ksd_tf.errors import DivergedError
from ksd_tf.runs import checkpoints
from ksd_tf.runs.run import Run
from ksd_tf.training.diagnostics import (
    FAILURES,
    TrainingFailedError,
    detect_failures,
    diagnose_training,
    get_advice,
)
from ksd_tf.training.statistics import LOSS_NAMES
from ksd_tf.training.trainer import Logs, TrainerCallback

log = logging.getLogger(__name__)


class FailureDetector(TrainerCallback):
    """Checks the statistics of every step, before any other callback can save that step."""

    def on_train_begin(self, logs: Logs) -> None:
        self._reported_kinds = set[str]()

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        run, history, statistics = self.trainer.run, self.trainer.history, self.trainer.statistics
        is_finite = np.isfinite([statistics[name] for name in LOSS_NAMES]).all(axis=0)
        first_step = history.step - len(is_finite) + 1
        if not is_finite.all():
            raise create_divergence_error("A loss", first_step + int(is_finite.argmin()), run)
        indices = detect_failures(statistics, history.failure_state, run.settings)
        for kind in sorted(indices, key=indices.__getitem__):
            problem = f"{FAILURES[kind].description} (step {first_step + indices[kind]:,})."
            advice = get_advice(kind, run.settings)
            if run.settings.stop_on_failure:
                raise TrainingFailedError(
                    f"{problem} {_describe_saved_work(run)}\n{advice} "
                    "To continue this run regardless, add --no-stop-on-failure."
                )
            self.warn_once(kind, f"{problem} {advice}")

    def warn_once(self, kind: str, message: str) -> None:
        """Log `message`, unless a problem of this `kind` has been logged."""
        if kind not in self._reported_kinds:
            self._reported_kinds.add(kind)
            log.warning(message)


class DiagnosticsReporter(TrainerCallback):
    """Warns about the problems that an evaluation shows, unless `detector` already has."""

    def __init__(self, detector: FailureDetector) -> None:
        super().__init__()
        self._detector = detector

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        trainer = self.trainer
        for kind, message in diagnose_training(trainer.history.curve()[-1], trainer.run).items():
            if kind != "stall" or trainer.gan.stop_training:  # until the end, it may recover
                self._detector.warn_once(kind, message)


def create_divergence_error(subject: str, step: int, run: Run) -> DivergedError:
    """Return the error for a `subject`, such as "A loss", that is not finite at `step`."""
    return DivergedError(
        f"{subject} is not finite at step {step:,}: training has diverged. "
        f"{_describe_saved_work(run)}\n{get_advice('divergence', run.settings)}"
    )


def _describe_saved_work(run: Run) -> str:
    if not (checkpoint := checkpoints.latest(run.checkpoints, groups=())):
        return "Nothing was exported."
    return (
        f"The checkpoint of step {checkpoint.progress.step:,} is kept for `ksd-tf sample` and "
        "`ksd-tf export`, and nothing was exported."
    )
