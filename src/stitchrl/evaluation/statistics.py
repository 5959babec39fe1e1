"""Intervals."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval of the mean. One value gives none."""
    if len(values) < 2:
        return None
    radius = stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(len(values))
    return float(np.mean(values) - radius), float(np.mean(values) + radius)
