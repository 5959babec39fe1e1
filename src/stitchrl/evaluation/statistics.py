"""Intervals."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri, stdtrit


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval of the mean. One value gives none."""
    if len(values) < 2:
        return None
    radius = stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(len(values))
    return float(np.mean(values) - radius), float(np.mean(values) + radius)


def share_interval(outcomes: Sequence[float]) -> tuple[float, float]:
    """Wilson's 95% interval of the share that is true. Unlike Student's, it has a width when all agree."""
    share, weight = np.mean(outcomes), ndtri(0.975) ** 2 / len(outcomes)
    middle, radius = share + weight / 2, math.sqrt(weight * (share * (1 - share) + weight / 4))
    return max(0.0, float((middle - radius) / (1 + weight))), min(
        1.0, float((middle + radius) / (1 + weight))
    )
