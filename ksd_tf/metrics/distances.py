"""Distances between two sets of features (N, d), and the Inception Score."""

import math
from functools import reduce

import numpy as np
from scipy import linalg, special

KID_BLOCK_SIZE, MIN_KID_ERROR_BLOCKS, INCEPTION_SCORE_SPLITS = 1000, 10, 10
ROWS_PER_CHUNK = 4096


def compute_frechet_distance(a: np.ndarray, b: np.ndarray) -> float:
    """Return |μ_a - μ_b|² + tr(Σ_a + Σ_b - 2 (Σ_a Σ_b)^½), for (N, d) and (M, d), N, M ≥ 2."""
    return compute_frechet_from_moments(*compute_moments(a), *compute_moments(b))


def compute_moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean (d,) and a factor F (at most d, d) of the covariance Σ = FᵀF of (N, d)."""
    mean = x.mean(axis=0, dtype=np.float64)
    if len(x) <= x.shape[1]:
        return mean, (x - mean) / math.sqrt(len(x) - 1)
    chunks = (
        x[start : start + ROWS_PER_CHUNK] - mean for start in range(0, len(x), ROWS_PER_CHUNK)
    )
    covariance = reduce(np.add, (chunk.T @ chunk for chunk in chunks)) / (len(x) - 1)
    upper, pivots, rank, _ = linalg.lapack.dpstrf(covariance)  # Cholesky for singular matrices too
    return mean, np.triu(upper)[:rank, np.argsort(pivots)]


def compute_frechet_from_moments(
    mean_a: np.ndarray, factor_a: np.ndarray, mean_b: np.ndarray, factor_b: np.ndarray
) -> float:
    """Return the Fréchet distance, given two results of `compute_moments`."""
    # tr (Σ_a Σ_b)^½ is the sum of the singular values of F_a F_bᵀ: no matrix root is needed.
    cross = factor_a @ factor_b.T
    gram = cross @ cross.T if len(cross) <= cross.shape[1] else cross.T @ cross
    root_trace = np.sqrt(np.linalg.eigvalsh(gram).clip(0)).sum()
    traces = np.square(factor_a).sum() + np.square(factor_b).sum()
    return max(float(np.square(mean_a - mean_b).sum() + traces - 2 * root_trace), 0.0)


def compute_kid(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    """Return the kernel distance of Bińkowski et al. (2018) and its standard error.

    Both are taken over disjoint blocks, which are independent. Overlapping subsets are not: on
    small sets their standard error would be 0.

    Args:
        a: Features (N, d), in random order.
        b: Features (M, d), in random order.
    """
    smaller, larger = sorted((len(a), len(b)))
    block_count = min(math.ceil(larger / KID_BLOCK_SIZE), smaller // 2)
    estimates = error_estimates = _compute_block_estimates(a, b, block_count)
    if block_count < (error_block_count := min(MIN_KID_ERROR_BLOCKS, smaller // 2)):
        error_estimates = _compute_block_estimates(a, b, error_block_count)
    standard_error = np.std(error_estimates, ddof=1) / math.sqrt(len(error_estimates))
    return float(np.mean(estimates)), float(standard_error)


def _compute_block_estimates(a: np.ndarray, b: np.ndarray, block_count: int) -> list[float]:
    """Return the unbiased MMD² under the kernel (x·y / d + 1)³, for each pair of blocks."""

    def sum_kernel(x: np.ndarray, y: np.ndarray) -> float:
        base = x @ y.T
        base /= x.shape[1]
        base += 1
        if x is y:
            np.fill_diagonal(base, 0)
        return float(np.vdot(base * base, base))

    estimates = []
    for blocks in zip(np.array_split(a, block_count), np.array_split(b, block_count), strict=True):
        x, y = (block.astype(np.float64) for block in blocks)
        within = sum(sum_kernel(z, z) / (len(z) * (len(z) - 1)) for z in (x, y))
        estimates.append(within - 2 * sum_kernel(x, y) / (len(x) * len(y)))
    return estimates


def compute_inception_score(logits: np.ndarray) -> tuple[float, float]:
    """Return the mean and standard deviation of exp E KL(p(y|x) ‖ p(y)) over splits.

    Args:
        logits: A classifier's outputs (N, classes), in random order.
    """
    count, scores = len(logits), []
    split_count = min(INCEPTION_SCORE_SPLITS, count // 2)
    for i in range(split_count):
        split = logits[i * count // split_count : (i + 1) * count // split_count]
        p = special.softmax(split.astype(np.float64), axis=1)
        # E KL(p(y|x) ‖ p(y)) = H(y) - H(y|x).
        scores.append(np.exp(special.entr(p.mean(axis=0)).sum() - special.entr(p).sum() / len(p)))
    return float(np.mean(scores)), float(np.std(scores))
