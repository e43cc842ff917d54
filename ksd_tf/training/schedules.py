"""The settings that a compiled step reads from variables, and their schedules over images seen."""

import math
from collections.abc import Mapping

import keras
import tensorflow as tf
from tensorflow import Tensor

from ksd_tf.config.optimization import ScheduleShape
from ksd_tf.config.settings import Settings


def interpolate_schedule(
    start: float, end: float, fraction: Tensor, shape: ScheduleShape
) -> Tensor:
    """Return the value at `fraction` of the horizon. It stays at `end` after the horizon."""
    fraction = tf.minimum(fraction, 1.0)
    if shape == "exponential":
        return start * (end / start) ** fraction
    alpha = (1 - tf.cos(math.pi * fraction)) / 2 if shape == "cosine" else fraction
    return (1 - alpha) * start + alpha * end


class Hyperparameters:
    """Variables that hold settings, so that a new value needs no new compilation.

    Args:
        variables: The variable of each setting, by its name.
        settings: The source of the initial values and of the schedules.
    """

    def __init__(
        self, variables: Mapping[str, tf.Variable | keras.Variable], settings: Settings
    ) -> None:
        self.variables, self._settings = dict(variables), settings

    def assign(self, settings: Settings) -> None:
        """Set each variable to its value in `settings`, which must have the same schedules."""
        for name, variable in self.variables.items():
            variable.assign(getattr(settings, name))

    def apply_schedules(self, images_seen: Tensor) -> None:
        """Set the current replica's copy of each scheduled variable."""
        settings = self._settings
        for name, end in settings.get_final_values().items():
            fraction = images_seen / settings.schedule_images
            start = getattr(settings, name)
            value = interpolate_schedule(start, end, fraction, settings.schedule_shape)
            tf.raw_ops.AssignVariableOp(resource=self.variables[name].handle, value=value)
