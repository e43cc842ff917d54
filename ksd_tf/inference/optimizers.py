"""Optimizers for a batch of independent problems, with one loss and gradient call for each step.

Each `update` takes the indices `rows` (n,) of the unfinished problems, with their `points` (n, D)
and the `losses` (n,) and `gradients` (n, D) there. It returns the points to evaluate next.
"""

import math

import numpy as np

LEARNING_RATE, BETA_1, BETA_2 = 1.0, 0.8, 0.9
FIRST_STEP_RMS, MAX_STEP_RMS, BACKTRACK_FACTOR = 0.02, 0.5, 0.5
EPSILON = 1e-20


class Adam:
    """Adam with a cosine decay over `step_count` steps. Its large steps cross local minima."""

    def __init__(self, shape: tuple[int, ...], step_count: int) -> None:
        self._momentum, self._variance = np.zeros(shape), np.zeros((shape[0], 1))
        self._step, self._step_count = 0, step_count

    def update(
        self, rows: np.ndarray, points: np.ndarray, losses: np.ndarray, gradients: np.ndarray
    ) -> np.ndarray:
        learning_rate = LEARNING_RATE * (1 + math.cos(math.pi * self._step / self._step_count)) / 2
        self._step += 1
        self._momentum[rows] += (1 - BETA_1) * (gradients - self._momentum[rows])
        # One second moment for each problem keeps the update independent of the basis.
        squares = np.square(gradients).mean(axis=1, keepdims=True)
        self._variance[rows] += (1 - BETA_2) * (squares - self._variance[rows])
        scale = np.sqrt(self._variance[rows] / (1 - BETA_2**self._step) + EPSILON)
        return np.asarray(points - learning_rate * self._momentum[rows] / scale)


class BFGS:
    """BFGS with backtracking. It converges along directions that barely change the image.

    SciPy's solves one problem at a time, which would run the generator on batches of one.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._points, self._gradients = np.zeros(shape), np.zeros(shape)
        self._losses, self._step_sizes = np.full(shape[0], np.inf), np.ones(shape[0])
        self._inverse_hessians: dict[int, np.ndarray] = {}

    def update(
        self, rows: np.ndarray, points: np.ndarray, losses: np.ndarray, gradients: np.ndarray
    ) -> np.ndarray:
        return np.array(list(map(self._update_row, rows, points, losses, gradients, strict=True)))

    def _update_row(
        self, row: int, point: np.ndarray, loss: float, gradient: np.ndarray
    ) -> np.ndarray:
        if row not in self._inverse_hessians:
            scale = FIRST_STEP_RMS / _compute_rms(gradient)
            self._inverse_hessians[row] = scale * np.eye(len(point))
        else:
            differences = point - self._points[row], gradient - self._gradients[row]
            _update_inverse_hessian(self._inverse_hessians[row], *differences)
        if loss < self._losses[row]:
            self._points[row], self._losses[row], self._gradients[row] = point, loss, gradient
            self._step_sizes[row] = 1
        else:
            self._step_sizes[row] *= BACKTRACK_FACTOR
        step = self._inverse_hessians[row] @ self._gradients[row]
        step *= self._step_sizes[row] * min(1, MAX_STEP_RMS / _compute_rms(step))
        return np.asarray(self._points[row] - step)


def _update_inverse_hessian(matrix: np.ndarray, s: np.ndarray, y: np.ndarray) -> None:
    """Apply the BFGS update in place, for the step `s` and the change `y` in the gradient."""
    if (curvature := s @ y) > EPSILON:
        # Self-scaling: BFGS alone is slow to enlarge an estimate that starts too small.
        matrix *= np.clip(curvature / (y @ matrix @ y), 1, 2)
        product = matrix @ y
        half = np.outer(s * (1 + y @ product / curvature) / 2 - product, s) / curvature
        matrix += half + half.T


def _compute_rms(vector: np.ndarray) -> float:
    return math.sqrt(np.square(vector, dtype=np.float64).mean() + EPSILON)
