"""Settings of the training step. A new default must keep the behavior of stored runs."""

import reprlib
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, field_validator

from ksd_tf.config.base import BaseConfig
from ksd_tf.config.extensions import KERNEL_SETTINGS
from ksd_tf.config.names import require_known
from ksd_tf.errors import SettingsError

ScheduleShape = Literal["cosine", "linear", "exponential"]
LEARNING_RATES = ("generator_rate", "discriminator_rate")
REGULARIZER_WEIGHTS = ("penalty", "r1", "r2")
SCHEDULABLE_SETTINGS = (*LEARNING_RATES, *REGULARIZER_WEIGHTS, *KERNEL_SETTINGS, "barrier", "logit")


class OptimizationConfig(BaseConfig):
    """Batches, optimizers, regularizers and schedules."""

    penalty: float = Field(0.0, ge=0)
    """Weight of the gradient penalty."""
    r1: float = Field(0.0, ge=0)
    """Weight of the discriminator's squared Jacobian norm at real images."""
    r2: float = Field(0.0, ge=0)
    """Weight of the discriminator's squared Jacobian norm at generated images."""
    regularizer_interval: int = Field(1, ge=1, le=1024)
    """Apply penalty, r1 and r2 once in this many steps, multiplied by this number."""
    regularizer_stride: int = Field(4, ge=1, le=16384)
    """Compute r1 and r2 on one in this many images of a batch."""
    batch_size: int = Field(64, ge=2, le=16384)
    """Images in one update, over all replicas."""
    n_critic: int = Field(1, ge=1, le=32)
    """Discriminator updates for each generator update."""
    simultaneous: bool = False
    """Update both networks from one shared pass, not one after the other."""
    generator_rate: float = Field(2e-4, gt=0)
    """Adam's learning rate for the generator."""
    discriminator_rate: float = Field(5e-4, gt=0)
    """Adam's learning rate for the discriminator."""
    beta_1: float = Field(0.5, ge=0, lt=1)
    """Decay of Adam's first moment."""
    beta_2: float = Field(0.999, ge=0, lt=1)
    """Decay of Adam's second moment."""
    average_half_life: float = Field(0.05, gt=0, le=1)
    """Half-life of the generator's EMA, as a fraction of the steps so far."""
    schedule: list[str] = []
    """Final values of learning rates, weights or kernel settings, each as NAME=VALUE."""
    schedule_images: int = Field(10_000_000, ge=1, le=10**15)
    """Images seen after which scheduled settings stay at their final values."""
    schedule_shape: ScheduleShape = "cosine"
    """How scheduled settings move from their initial to their final values."""

    @field_validator("schedule", mode="before")
    @classmethod
    def _normalize_schedule(cls, value: Any) -> list[str]:
        """Accept a mapping too, and give equal schedules one spelling, as runs are hashed by it."""
        entries = value if isinstance(value, list | tuple) else [value]
        pairs = value.items() if isinstance(value, Mapping) else map(_split_entry, entries)
        final_values: dict[str, float] = {}
        for key, number in pairs:
            name = str(key).strip().replace("-", "_")
            if require_known("schedulable setting", name, SCHEDULABLE_SETTINGS) in final_values:
                raise SettingsError(f"schedule names {name} twice.")
            final_values[name] = _parse_final_value(name, number)
        return [f"{name}={number!r}" for name, number in sorted(final_values.items())]

    def get_final_values(self) -> dict[str, float]:
        """Return the final value of each scheduled setting."""
        return {name: float(number) for name, number in map(_split_entry, self.schedule)}

    def check_schedule(self) -> None:
        """Check the final values against the other settings. Call it on resolved settings."""
        final_values = self.get_final_values()
        final = self.model_dump(include=set(SCHEDULABLE_SETTINGS)) | final_values
        for name, end in final_values.items():
            start = getattr(self, name)
            if self.schedule_shape == "exponential" and not (start and end):
                raise SettingsError(
                    f"An exponential schedule cannot start or end at 0; {name} goes from {start} "
                    f"to {end}. Set schedule_shape to cosine or linear."
                )
        if final_values.keys() & {"b_l", "b_u"} and final["b_l"] >= final["b_u"]:
            raise SettingsError(
                f"b_l must stay less than b_u; schedule ends at b_l {final['b_l']}, "
                f"b_u {final['b_u']}."
            )


def _split_entry(entry: object) -> tuple[str, str]:
    if not isinstance(entry, str) or "=" not in entry:
        raise SettingsError(
            f"Each entry of schedule must be NAME=FINAL_VALUE; got {reprlib.repr(entry)}."
        )
    name, _, number = entry.partition("=")
    return name, number


def _parse_final_value(name: str, value: Any) -> float:
    minimum = 1e-6 if name == "sigma" else 0
    try:
        if not isinstance(value, bool) and minimum <= float(value) <= 1e30:
            return float(value)
    except TypeError, ValueError, OverflowError:
        pass
    raise SettingsError(
        f"The final value of {name} in schedule must be a number from {minimum} to 1e30; "
        f"got {reprlib.repr(value)}."
    )
