"""Confidence intervals and significance tests over seeds."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

SIGNIFICANCE_LEVEL = 0.05


def compute_confidence_interval(values: Sequence[float]) -> tuple[float | None, float | None]:
    """Return the mean and the half width of its 95% t-interval, or None where undefined."""
    if len(values) < 2:
        return (float(values[0]) if values else None), None
    quantile = stats.t.ppf(1 - SIGNIFICANCE_LEVEL / 2, len(values) - 1)
    return float(np.mean(values)), float(quantile * np.std(values, ddof=1) / np.sqrt(len(values)))


def is_significantly_lower(a: Sequence[float], b: Sequence[float], candidate_count: int) -> bool:
    """Return whether Welch's one-sided test finds that `a` has the lower mean.

    Args:
        a: The values of the candidate that ranked first.
        b: The values of another candidate.
        candidate_count: How many could have ranked first. It divides the significance level.
    """
    if min(len(a), len(b)) < 2:
        return False
    moments = (moment for x in (a, b) for moment in (np.mean(x), np.std(x, ddof=1), len(x)))
    result = stats.ttest_ind_from_stats(*moments, equal_var=False, alternative="less")
    return bool(result.pvalue < SIGNIFICANCE_LEVEL / candidate_count)
