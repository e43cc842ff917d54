"""Interpolation between latents in Z, (N, Z), or between styles in W, (N, stages, style_size).

Styles are interpolated linearly. Latents in Z also interpolate their norm, because a straight line
between two standard normal vectors passes through norms that the generator never saw.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

NORM_EPSILON = 1e-12


def blend_latents(start: np.ndarray, end: np.ndarray, fraction: ArrayLike) -> np.ndarray:
    """Move from `start` toward `end`.

    Args:
        start: N latents or styles, or one.
        end: N latents or styles, or one.
        fraction: 0 for `start` and 1 for `end`: a scalar, or an array that broadcasts to them.

    Returns:
        N float32 latents or styles.
    """
    weight = np.asarray(fraction, np.float32)
    blended = (1 - weight) * start + weight * end
    if blended.ndim == 3:
        return np.asarray(blended)
    return _set_norms(blended, (1 - weight) * _get_norms(start) + weight * _get_norms(end))


def create_loop(keyframes: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Fit a closed curve through K `keyframes`, with continuous velocity and acceleration.

    Returns:
        A function from positions (N,) to N latents or styles. Position i gives keyframe i, and
        position K gives keyframe 0 again.
    """
    from scipy.interpolate import CubicSpline

    closed = np.concat([keyframes, keyframes[:1]])
    curve, norms = (
        CubicSpline(np.arange(len(closed)), values, bc_type="periodic")
        for values in (closed, _get_norms(closed))
    )

    def evaluate_loop(positions: np.ndarray) -> np.ndarray:
        points = curve(positions)
        points = points if points.ndim == 3 else _set_norms(points, norms(positions))
        return np.asarray(points, np.float32)

    return evaluate_loop


def _get_norms(latents: np.ndarray) -> np.ndarray:
    return np.asarray(np.linalg.norm(latents, axis=-1, keepdims=True))


def _set_norms(latents: np.ndarray, norms: np.ndarray) -> np.ndarray:
    return np.asarray(latents * (norms / np.maximum(_get_norms(latents), NORM_EPSILON)))
