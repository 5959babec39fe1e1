"""Where a set of episodes was cut off, so that returns from another set can be cut in the same way."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def cutoff_rates(lengths: ArrayLike, terminated: ArrayLike) -> dict[int, float]:
    """For each length, the share that was cut off there of the episodes that could have gone on (Kaplan–Meier)."""
    ordered = np.sort(lengths)
    at, cut = np.unique(np.asarray(lengths)[~np.asarray(terminated, bool)], return_counts=True)
    longer = len(ordered) - np.searchsorted(ordered, at, side="right")
    return dict(zip(at.tolist(), (cut / (cut + longer)).tolist(), strict=True))


def cut_returns(rewards: ArrayLike, lengths: ArrayLike, rates: Mapping[int, float]) -> NDArray[np.float64]:
    """Each episode's expected return, had it been cut off at these rates. Rewards [N], lengths [E] -> [E]."""
    sizes: NDArray[Any] = np.asarray(lengths)
    goes_on = np.ones(sizes.max())
    for length, rate in rates.items():
        if length < len(goes_on):
            goes_on[length] = 1 - rate
    starts = np.cumsum(sizes) - sizes
    times = np.arange(sizes.sum()) - np.repeat(starts, sizes)
    return np.add.reduceat(np.cumprod(goes_on)[times] * np.asarray(rewards), starts)
