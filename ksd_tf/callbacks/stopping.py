"""Stop training at the end of its budget, or on a signal."""

import math
import signal
import threading
from contextlib import ExitStack

from ksd_tf.training.trainer import Logs, TrainerCallback, get_budget_fraction


class BudgetStopping(TrainerCallback):
    """Stops at `steps` or `max_minutes`, whichever comes first."""

    def get_step_limit(self) -> float:
        settings, history = self.trainer.run.settings, self.trainer.history
        limit = (settings.steps or math.inf) - history.step
        if settings.max_minutes:
            remaining_seconds = 60 * settings.max_minutes - history.seconds
            limit = min(limit, remaining_seconds / self.trainer.seconds_per_step + 1)
        return limit

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        if get_budget_fraction(self.trainer.run, self.trainer.history) >= 1:
            self.trainer.gan.stop_training = True


class SignalStopping(TrainerCallback):
    """Defers Ctrl-C and SIGTERM until the current steps have ended and are saved."""

    def on_train_begin(self, logs: Logs) -> None:
        self._previous_handlers = ExitStack()
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, self._record_signal)
                self._previous_handlers.callback(signal.signal, number, previous)

    def on_train_end(self, logs: Logs) -> None:
        self._previous_handlers.close()

    def _record_signal(self, number: int, _: object) -> None:
        self.trainer.signal_number = number
