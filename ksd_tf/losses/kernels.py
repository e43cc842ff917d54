"""Pairwise quantities over a batch of vectors."""

from keras import ops
from tensorflow import Tensor


def difference_products(a: Tensor, b: Tensor) -> Tensor:
    """(a_i - a_j)·(b_i - b_j), from two (B, d) batches to (B, B)."""
    # Centering first keeps the Gram expansion accurate far from the origin.
    gram = ops.matmul(a - ops.mean(a, axis=0), ops.transpose(b - ops.mean(b, axis=0)))
    diagonal = ops.sum(gram * identity_like(gram), axis=1, keepdims=True)
    return (diagonal - gram) + ops.transpose(diagonal - gram)


def squared_distances(v: Tensor) -> Tensor:
    """s = |v_i - v_j|², from (B, d) to (B, B)."""
    return ops.relu(difference_products(v, v))


def cross_squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """|a_i - b_j|², from (A, d) and (B, d) to (A, B)."""
    count = ops.shape(a)[0]
    return squared_distances(ops.concatenate([a, b]))[:count, count:]


def gaussian(s: Tensor, sigma: float) -> Tensor:
    """k = exp(-s / 2σ²)."""
    return ops.exp(-s / (2 * sigma**2))


def pair_mean(values: Tensor) -> Tensor:
    """⟨·⟩: the mean of a (B, B) matrix over pairs i ≠ j."""
    pairs = 1 - identity_like(values)
    return ops.divide_no_nan(ops.sum(values * pairs), ops.sum(pairs))


def identity_like(square: Tensor) -> Tensor:
    return ops.eye(ops.shape(square)[0], dtype=square.dtype)
