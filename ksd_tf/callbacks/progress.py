"""Show the losses, the score, the latest preview and the remaining time."""

import logging
import math

import psutil

from ksd_tf.callbacks.preview import PreviewWriter
from ksd_tf.progress import ProgressBar, format_duration
from ksd_tf.training.trainer import Logs, TrainerCallback, get_budget_fraction

log = logging.getLogger(__name__)
ESTIMATE_AFTER_SECONDS = 3


class ProgressReporter(TrainerCallback):
    """Updates a progress bar, and logs a line at `log_level` for each evaluation."""

    def __init__(self, previews: PreviewWriter, log_level: int) -> None:
        super().__init__()
        self._previews, self._log_level = previews, log_level

    def on_train_begin(self, logs: Logs) -> None:
        run, history = self.trainer.run, self.trainer.history
        self._bar = ProgressBar("Training", get_budget_fraction(run, history))
        self._estimate_origin: tuple[int, float] | None = None
        self._has_estimated = False

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        run, history = self.trainer.run, self.trainer.history
        self._bar.show(get_budget_fraction(run, history), f"step {self._format_status(logs)}")
        if not self._has_estimated:
            self._estimate_remaining_time()

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        log.log(self._log_level, f"Step {self._format_status(logs)}, preview {self._previews.path}")

    def on_train_end(self, logs: Logs) -> None:
        self._bar.close()

    def _format_status(self, logs: Logs) -> str:
        history = self.trainer.history
        latest = history.final or (history.scores[-1] if history.scores else None)
        return (
            f"{history.step:,}, G loss {logs['generator_loss']:.3g}, "
            f"D loss {logs['discriminator_loss']:.3g}"
            + (f", score {latest['frechet']:.3g}" if latest else "")
        )

    def _estimate_remaining_time(self) -> None:
        settings, history = self.trainer.run.settings, self.trainer.history
        # The first call is left out, because it allocates memory and selects kernels.
        step, seconds = self._estimate_origin = self._estimate_origin or (
            history.step,
            history.seconds,
        )
        if history.seconds - seconds < ESTIMATE_AFTER_SECONDS:
            return
        self._has_estimated = True
        seconds_per_step = (history.seconds - seconds) / (history.step - step)
        remaining_seconds = min(
            ((settings.steps or math.inf) - history.step) * seconds_per_step,
            60 * (settings.max_minutes or math.inf) - history.seconds,
        )
        log.info(
            f"A step takes {seconds_per_step * 1000:,.1f} ms: expect "
            f"{format_duration(max(remaining_seconds, 0))} more, in about "
            f"{psutil.Process().memory_info().rss / 1e9:.1f} GB of main memory."
        )
