"""When a training run is scored, and with how many samples."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ksd_tf.config.image_spec import ImageSpec
from ksd_tf.config.settings import Settings
from ksd_tf.runs.checkpoints import TrainingHistory

MAX_SAMPLE_COUNT, MIN_SAMPLE_COUNT = 1000, 64
CPU_SAMPLE_PIXELS, GPU_SAMPLE_PIXELS = 2**20, 2**26

IMAGES_PER_EVALUATION = 50_000
MIN_INTERVAL_STEPS, MIN_INTERVAL_IMAGES = 64, 8000
EARLY_INTERVAL_DIVISOR, EVAL_INTERVAL_DIVISOR = 4, 8

TIMED_EVALUATION_COUNT = 9
MIN_INTERVAL_SECONDS, FIRST_INTERVAL_SECONDS = 5, 20
MIN_INTERVAL_TO_COST_RATIO, TARGET_INTERVAL_TO_COST_RATIO = 4, 16


def get_sample_count(spec: ImageSpec, has_gpu: bool) -> int:
    """Return the samples for each evaluation: fewer of larger images, to bound its cost."""
    pixel_count = GPU_SAMPLE_PIXELS if has_gpu else CPU_SAMPLE_PIXELS
    return min(max(pixel_count // spec.pixel_count, MIN_SAMPLE_COUNT), MAX_SAMPLE_COUNT)


def iterate_evaluation_steps(settings: Settings, sample_count: int) -> Iterator[int]:
    """Yield the steps to score. They ignore the budget, so extending a run does not move them."""
    regular = first = settings.score_every or math.ceil(IMAGES_PER_EVALUATION / settings.batch_size)
    if not settings.score_every:
        # The largest sample count means small images or a GPU, where steps are fast.
        images = MIN_INTERVAL_IMAGES if sample_count == MAX_SAMPLE_COUNT else 0
        first = max(MIN_INTERVAL_STEPS, images // settings.batch_size)
    step = 0
    while True:
        early = min(regular, step // EARLY_INTERVAL_DIVISOR)
        step += max(first, early, step // EVAL_INTERVAL_DIVISOR)
        yield step


class EvaluationSchedule:
    """Follows the steps or, with neither `steps` nor `score_every` set, the clock."""

    def __init__(self, settings: Settings, history: TrainingHistory, sample_count: int) -> None:
        self._history = history
        is_timed = not (settings.steps or settings.score_every)
        self._budget_seconds = 60 * (settings.max_minutes or 0) if is_timed else 0
        self._steps = iterate_evaluation_steps(settings, sample_count)
        self._next_step = self._next_seconds = math.inf
        self._has_evaluated = False
        self._advance(history.scores[-1]["seconds"] if history.scores else 0.0, cost_seconds=0.0)

    def get_step_limit(self) -> float:
        """Return the steps that remain before the next evaluation."""
        return self._next_step - self._history.step

    def is_due(self) -> bool:
        """Return whether the current step must be scored."""
        return self._history.step >= self._next_step or self._history.seconds >= self._next_seconds

    @contextmanager
    def record_evaluation(self) -> Iterator[None]:
        """Time an evaluation, then schedule the next."""
        start = time.monotonic()
        yield
        # The first evaluation also allocates memory and selects kernels, so it overstates the cost.
        cost_seconds = time.monotonic() - start if self._has_evaluated else 0.0
        self._has_evaluated = True
        self._advance(self._history.seconds, cost_seconds)

    def _advance(self, last_seconds: float, cost_seconds: float) -> None:
        if not self._budget_seconds:
            self._next_step = next(step for step in self._steps if step > self._history.step)
            return
        budget_interval = self._budget_seconds / TIMED_EVALUATION_COUNT
        growing_interval = FIRST_INTERVAL_SECONDS + last_seconds / EVAL_INTERVAL_DIVISOR
        # Slow evaluations are spaced out, but a run of 3 minutes or more keeps its count of them.
        cost_interval = min(
            TARGET_INTERVAL_TO_COST_RATIO * cost_seconds,
            max(budget_interval, FIRST_INTERVAL_SECONDS),
        )
        interval = max(min(budget_interval, growing_interval), cost_interval)
        self._next_seconds = last_seconds + max(
            interval, MIN_INTERVAL_SECONDS, MIN_INTERVAL_TO_COST_RATIO * cost_seconds
        )
