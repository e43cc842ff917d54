"""Save checkpoints."""

import time

import numpy as np

from ksd_tf.callbacks.diagnostics import create_divergence_error
from ksd_tf.runs import checkpoints
from ksd_tf.runs.checkpoints import Checkpoint
from ksd_tf.training.state import read_state
from ksd_tf.training.trainer import Logs, TrainerCallback


class CheckpointWriter(TrainerCallback):
    """Saves after the first evaluation, every `checkpoint_minutes`, and when training ends."""

    def on_train_begin(self, logs: Logs) -> None:
        self._first_step = self._saved_step = self.trainer.history.step
        self._saved_time = time.monotonic()

    def on_train_batch_begin(self, batch: int, logs: Logs) -> None:
        # Here, unlike at the end of a batch, the history includes the last step's evaluation.
        history, interval = self.trainer.history, 60 * self.trainer.run.settings.checkpoint_minutes
        is_first = bool(history.scores) and not self._saved_step
        is_due = is_first or time.monotonic() - self._saved_time >= interval
        if is_due and history.step > self._saved_step:
            self._save_checkpoint()

    def on_train_end(self, logs: Logs) -> None:
        trainer, history = self.trainer, self.trainer.history
        if not trainer.is_state_valid or history.step == self._first_step:
            return
        # A callback such as EarlyStopping may have restored the weights of an earlier step.
        if (step := int(trainer.gan.step.numpy())) < history.step:
            history.truncate(step)
        self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        trainer, history = self.trainer, self.trainer.history
        trainer.snapshot.update()
        arrays = read_state(trainer.gan) | {"last": trainer.snapshot.read_weights()}
        arrays["best"] = trainer.best_weights if history.best else {}
        if not all(np.isfinite(x).all() for group in arrays.values() for x in group.values()):
            raise create_divergence_error("A weight", history.step, trainer.run)
        checkpoints.save(trainer.run.checkpoints, Checkpoint(history, arrays))
        self._saved_step, self._saved_time = history.step, time.monotonic()
