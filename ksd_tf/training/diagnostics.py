"""Recognize failed training from the statistics of each step, and describe the remedy."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ksd_tf.config.extensions import LOSSES
from ksd_tf.config.settings import Settings
from ksd_tf.errors import DivergedError
from ksd_tf.runs.run import Run

type Statistics = Mapping[str, np.ndarray]

# Thresholds are relative to the run's own values where possible, because losses differ in scale.
STALLED_GRADIENT_NORM, STALLED_GRADIENT_RATIO, ZERO_GRADIENT_NORM = 1e-4, 1e-3, 1e-10
MAX_BARRIER_RECOVERY_STEPS = 500
COLLAPSED_VARIANCE_RATIO = 0.02
CONSTANT_LOSS_TOLERANCE, UNBEATABLE_SEPARATION = 1e-4, 10.0
MAX_ADVISED_RATE, MAX_ADVISED_GAIN, ADVISED_BARRIER = 1e-3, 16, 0.25
COLLAPSED_SPREAD, MIN_IMAGES_FOR_COLLAPSE, OVERFITTED_GAP = 0.2, 50_000, 0.8
MIN_VALIDATION_COUNT = 5  # with fewer images, a large gap is often chance


class TrainingFailedError(DivergedError):
    """Training has stalled or collapsed, or the generator cannot beat the discriminator."""


@dataclass(frozen=True)
class Failure:
    """A way in which training fails.

    Attributes:
        description: The symptom, as a sentence without its period.
        step_count: The count of steps with the symptom at which the run has failed.
        recovery_weight: What each step without the symptom subtracts from that count.
    """

    description: str
    step_count: int
    recovery_weight: int


FAILURES = {
    "stall": Failure("Training has stalled: the generator gets no gradient", 100, 1),
    "collapse": Failure(
        f"The generator has collapsed: its images have under {COLLAPSED_VARIANCE_RATIO:.0%} of "
        "the real images' variance",
        300,
        2,
    ),
    "unbeatable": Failure(
        "The discriminator is unbeatable: it rejects every generated image by a wide margin", 300, 4
    ),
}


def detect_failures(
    statistics: Statistics, state: dict[str, float], settings: Settings
) -> dict[str, int]:
    """Count the symptoms in consecutive steps. How steps are grouped into calls has no effect.

    Args:
        statistics: The executor's results, each of shape (steps,).
        state: What earlier calls have left, or {}. It is updated, and has a count for each failure.
        settings: The run's settings. A barrier is given time to end a stall.

    Returns:
        For each kind in `FAILURES` whose count is at its limit, the index of the first such step.
    """
    indices = {}
    for kind, has_symptom in _detect_symptoms(statistics, state).items():
        failure = FAILURES[kind]
        counts = count_symptoms(has_symptom, int(state.get(kind, 0)), failure.recovery_weight)
        state[kind] = int(counts[-1])
        can_recover = kind == "stall" and settings.barrier and _supports_barrier(settings)
        limit = MAX_BARRIER_RECOVERY_STEPS if can_recover else failure.step_count
        if (has_failed := counts >= limit).any():
            indices[kind] = int(has_failed.argmax())
    return indices


def count_symptoms(has_symptom: np.ndarray, initial_count: int, recovery_weight: int) -> np.ndarray:
    """Return the count after each step: +1 with the symptom, else -`recovery_weight`, at least 0.

    This is a CUSUM, so a few good steps within a failure do not restart the count.
    """
    totals = initial_count + np.where(has_symptom, 1, -recovery_weight).cumsum()
    return totals - np.minimum(np.minimum.accumulate(totals), 0)


def _detect_symptoms(statistics: Statistics, state: dict[str, float]) -> dict[str, np.ndarray]:
    def update_peak(name: str, values: np.ndarray) -> np.ndarray:
        finite = np.where(np.isfinite(values), values, 0)  # float16 gradients can overflow
        peaks = np.maximum(np.maximum.accumulate(finite), state.get(name, 0.0))
        state[name] = float(peaks[-1])
        return peaks

    norms, losses = statistics["fake_gradient_norm"], statistics["discriminator_loss"]
    relative_norms = STALLED_GRADIENT_RATIO * update_peak("peak_gradient_norm", norms)
    stalled_norms = np.maximum(
        np.minimum(relative_norms, STALLED_GRADIENT_NORM), ZERO_GRADIENT_NORM
    )

    # A healthy discriminator can rank every image correctly too, but its loss varies by batch.
    previous_losses = np.append(np.float32(state.get("previous_loss", 0.0)), losses[:-1])
    state["previous_loss"] = float(losses[-1])
    scales = np.maximum(np.abs(losses), np.minimum(update_peak("peak_loss", np.abs(losses)), 1))
    is_loss_constant = np.abs(losses - previous_losses) <= CONSTANT_LOSS_TOLERANCE * scales
    has_margin = is_loss_constant | (statistics["separation"] > UNBEATABLE_SEPARATION)
    return {
        "stall": norms < stalled_norms,
        "collapse": statistics["variance_ratio"] < COLLAPSED_VARIANCE_RATIO,
        "unbeatable": (statistics["discriminator_accuracy"] == 1) & has_margin,
    }


def get_advice(kind: str, settings: Settings) -> str:
    """Return what to change after a failure: a key of `FAILURES`, or "divergence"."""
    generator_rate, discriminator_rate = (
        min(rate / 4, MAX_ADVISED_RATE)
        for rate in (settings.generator_rate, settings.discriminator_rate)
    )
    if kind == "unbeatable":
        generator_rate = max(settings.generator_rate, discriminator_rate)
    flags = [f"--discriminator-rate {discriminator_rate:g}"]
    if generator_rate != settings.generator_rate:
        flags.append(f"--generator-rate {generator_rate:g}")
    if kind == "stall" and _supports_barrier(settings) and not settings.barrier:
        flags = [f"--barrier {ADVISED_BARRIER}"]
    elif kind != "collapse" and settings.gain > 1:
        flags.append(f"--gain {min(max(settings.gain / 4, 1), MAX_ADVISED_GAIN):g}")
    is_unconstrained = settings.spectral_norm == "none" and settings.architecture != "style"
    if kind == "unbeatable" and is_unconstrained:
        flags.append("--spectral-norm kernel")
    if kind == "divergence" and settings.precision != "float32":
        return f"Resume with --precision float32, or start a new run with {' '.join(flags)}."
    return f"Start a new run with {' '.join(flags)}."


def _supports_barrier(settings: Settings) -> bool:
    return settings.outputs > 1 and "sigma" not in LOSSES[settings.loss].ignored_settings


def diagnose_training(row: Mapping[str, float], run: Run) -> dict[str, str]:
    """Return a message for each problem that an evaluation shows, by kind.

    Args:
        row: A row of `TrainingHistory.scores`.
        run: The run that it belongs to.
    """
    diagnostics, step, settings = {}, int(row["step"]), run.settings
    # An untrained generator has little variety too.
    if row["spread"] < COLLAPSED_SPREAD and step * settings.batch_size >= MIN_IMAGES_FOR_COLLAPSE:
        diagnostics["collapse"] = (
            f"The generator has collapsed: at step {step:,} its samples have {row['spread']:.0%} "
            f"of the real images' feature variance. {get_advice('collapse', settings)}"
        )
    if row.get("saturated"):
        diagnostics["stall"] = (
            f"{FAILURES['stall'].description} at step {step:,}. {get_advice('stall', settings)}"
        )
    if row.get("gap", 0) > OVERFITTED_GAP and run.data.held_out >= MIN_VALIDATION_COUNT:
        remedy = "More images" if settings.augment else "More images, --augment"
        diagnostics["overfitting"] = (
            f"The discriminator is overfitting: at step {step:,} it separates training images "
            f"from validation images (gap {row['gap']:.2f}). {remedy} or a shorter run will help. "
            "Check for near-duplicates with `ksd-tf audit`."
        )
    return diagnostics
