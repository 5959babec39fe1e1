"""Intervals."""

from collections.abc import Sequence

import numpy as np
import scipy  # which loads `stats` on first use


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval of the mean. One value gives none."""
    if len(values) < 2:
        return None
    radius = scipy.stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / len(values) ** 0.5
    return float(np.mean(values) - radius), float(np.mean(values) + radius)


def share_interval(outcomes: Sequence[float]) -> tuple[float, float]:
    """Wilson's 95% interval of the share that is true. Unlike Student's, it has a width when all agree."""
    low, high = scipy.stats.binomtest(int(sum(outcomes)), len(outcomes)).proportion_ci(method="wilson")
    return float(low), float(high)
