"""The callbacks of every run, in the order in which they depend on each other."""

import logging
from collections.abc import Sequence

import keras

from ksd_tf.callbacks.augmentation import AugmentationController
from ksd_tf.callbacks.checkpoint import CheckpointWriter
from ksd_tf.callbacks.diagnostics import DiagnosticsReporter, FailureDetector
from ksd_tf.callbacks.evaluation import Evaluator, LossRecorder
from ksd_tf.callbacks.preview import PreviewWriter
from ksd_tf.callbacks.progress import ProgressReporter
from ksd_tf.callbacks.stopping import BudgetStopping, SignalStopping
from ksd_tf.callbacks.tensorboard import TensorBoardWriter
from ksd_tf.errors import SettingsError
from ksd_tf.runs.run import Run
from ksd_tf.runtime.devices import Devices


def create_callbacks(
    run: Run,
    devices: Devices,
    user_callbacks: Sequence[keras.callbacks.Callback] | None = None,
    log_level: int = logging.INFO,
) -> list[keras.callbacks.Callback]:
    """Return the callbacks for `Trainer.fit`.

    Args:
        run: The run to train.
        devices: Its devices. Only the chief evaluates, writes files and calls `user_callbacks`.
        user_callbacks: They follow the evaluation, whose results are in their epoch logs.
        log_level: The level of the line that is logged for each evaluation.
    """
    user_callbacks = user_callbacks or ()
    if not isinstance(user_callbacks, Sequence) or not all(
        isinstance(callback, keras.callbacks.Callback) for callback in user_callbacks
    ):
        raise SettingsError(
            f"callbacks must be a list of keras.callbacks.Callback; got {user_callbacks!r}."
        )
    # This one is first, because all workers must enter its collective even if the chief raises.
    callbacks = [AugmentationController()] if run.settings.has_adaptive_augmentation else []
    if not devices.is_chief:
        return [*callbacks, SignalStopping()]
    detector, previews = FailureDetector(), PreviewWriter()
    return [
        *callbacks,
        detector,
        BudgetStopping(),
        LossRecorder(),
        Evaluator(),
        previews,
        TensorBoardWriter(previews),
        DiagnosticsReporter(detector),
        ProgressReporter(previews, log_level),
        *user_callbacks,
        CheckpointWriter(),
        SignalStopping(),  # last, so that a second signal cannot interrupt the final checkpoint
    ]
