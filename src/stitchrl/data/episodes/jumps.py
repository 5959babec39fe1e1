"""How far observations move from row to row. A reset shows as a jump."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def step_sizes(observations: NDArray[Any]) -> NDArray[np.float32]:
    """[N, ...] -> [N - 1]: how far each row is from the next, where an ordinary step is about 1."""
    flat = observations.reshape(len(observations), -1)
    flat = flat[:, :: 1 + flat.shape[1] // 512]  # some of an image's pixels are enough
    sizes = np.zeros(len(flat) - 1, dtype=np.float32)
    if not len(sizes):
        return sizes
    with np.errstate(all="ignore"):  # broken values are reported elsewhere
        rows = np.random.default_rng(0).integers(len(sizes), size=4096)
        sample = np.nan_to_num(np.abs(np.subtract(flat[rows + 1], flat[rows], dtype=np.float64)), posinf=0)
        # Each column's unit is the upper quartile of its changes, which neither rests nor resets sway.
        weights = np.array([1 / np.quantile(c[c > 0], 0.75) if c.any() else 0 for c in sample.T])
        weights = (weights / (np.quantile(sample @ weights, 0.75) or np.inf)).astype(np.float32)
        for start in range(0, len(sizes), 4096):  # in pieces that stay in the cache
            block = flat[start : start + 4097].astype(np.float32, copy=False)
            sizes[start : start + 4096] = np.einsum("nd,d->n", np.abs(block[1:] - block[:-1]), weights)
    return np.nan_to_num(sizes, copy=False)


def resets_lie_at(shift: int, sizes: NDArray[np.float32], last: NDArray[np.bool_]) -> bool:
    """Whether the observations run on smoothly past the episodes' ends, and jump `shift` rows from them."""
    ends = np.flatnonzero(last[:-1])
    ends = ends[(ends + shift >= 0) & (ends + shift < len(sizes))]
    ends = ends[~last[ends + shift]]
    if len(ends) < 3:
        return False
    at_end, shifted = sizes[ends], sizes[ends + shift]
    return bool(np.median(at_end) < 2 and np.median(shifted) > 3 and np.mean(shifted / 2 > at_end) >= 0.8)


def runs_on(observations: NDArray[Any], rows: NDArray[Any]) -> bool:
    """Whether the steps from these rows, none of them the first or the last, are ordinary ones and not resets."""
    sizes, flat = step_sizes(observations), observations.reshape(len(observations), -1)[:, :512]
    these, those = np.random.default_rng(0).integers(len(flat), size=(2, 1000))
    with np.errstate(all="ignore"):
        apart = np.median(np.abs(np.subtract(flat[these], flat[those], dtype=float)), axis=0)
        moved = np.quantile(np.abs(np.subtract(flat[rows + 1], flat[rows], dtype=float)), 0.75, axis=0)
    return bool((moved < apart / 4).any() and np.median(sizes[rows]) <= 3 * np.median(sizes[rows - 1]))
