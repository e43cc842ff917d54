"""Estimates of the distance from a batch `v` (B, d) to a distribution q.

Each takes the squared distances `s` (B, B) within `v`, which the caller may have bounded.
"""

from collections.abc import Callable

from keras import ops
from tensorflow import Tensor

from ksd_tf.losses.kernels import (
    cross_squared_distances,
    difference_products,
    gaussian,
    pair_mean,
    squared_distances,
)

type Discrepancy = Callable[[Tensor, Tensor, float], Tensor]
type Score = Callable[[Tensor], Tensor]


def ksd_uniform(v: Tensor, s: Tensor, sigma: float) -> Tensor:
    d = v.shape[-1]
    return pair_mean(gaussian(s, sigma) * (d / sigma**2 - s / sigma**4))


def ksd_normal(v: Tensor, s: Tensor, sigma: float) -> Tensor:
    d, products = v.shape[-1], ops.matmul(v, ops.transpose(v))
    return pair_mean(gaussian(s, sigma) * (products + (d - s) / sigma**2 - s / sigma**4))


def ksd(v: Tensor, s: Tensor, sigma: float, score: Score) -> Tensor:
    """KSD to the distribution whose score function, ∇ log q, is `score`."""
    d, t = v.shape[-1], score(v)
    cross, unbounded_s = difference_products(t, v), squared_distances(v)
    # The cross term is c · s. Where a bound has replaced s, c is held constant.
    c = ops.stop_gradient(ops.divide_no_nan(cross, unbounded_s))
    cross = ops.where(ops.equal(s, unbounded_s), cross, c * s)
    products = ops.matmul(t, ops.transpose(t))
    return pair_mean(gaussian(s, sigma) * (products + (cross + d) / sigma**2 - s / sigma**4))


def compute_mean_kernel(v: Tensor, s: Tensor, sigma: float) -> Tensor:
    """⟨k⟩: the part of MMD² that involves `v` alone."""
    return pair_mean(gaussian(s, sigma))


def mmd_delta(v: Tensor, s: Tensor, sigma: float) -> Tensor:
    """MMD² to a point at 0."""
    to_origin = gaussian(ops.sum(ops.square(v), axis=1), sigma)
    return compute_mean_kernel(v, s, sigma) - 2 * ops.mean(to_origin) + 1


def mmd(v: Tensor, s: Tensor, sigma: float, other: Tensor) -> Tensor:
    """MMD² to the distribution that `other` was drawn from."""
    between = ops.mean(gaussian(cross_squared_distances(v, other), sigma))
    return (
        compute_mean_kernel(v, s, sigma)
        - 2 * between
        + compute_mean_kernel(other, squared_distances(other), sigma)
    )
