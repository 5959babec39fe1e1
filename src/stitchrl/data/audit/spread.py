"""How the values of a column are spread."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

BINS = 20


@dataclass(frozen=True)
class Spread:
    mean: float
    min: float
    max: float
    histogram: list[int]  # counts in equal bins from min to max

    @staticmethod
    def of(values: NDArray[Any]) -> Spread:
        low, high = float(values.min()), float(values.max())
        histogram = np.zeros(BINS, dtype=np.int64)
        for piece in np.array_split(values, 1 + len(values) // 65_536):  # to stay in the cache
            bins = np.nan_to_num((piece.astype(np.float64) - low) * (BINS / (high - low or 1)))
            histogram += np.bincount(bins.clip(0, BINS - 1).astype(np.intp), minlength=BINS)
        return Spread(float(values.mean(dtype=np.float64)), low, high, histogram.tolist())
