"""Finding values so far from the rest of their column that they cannot be measurements."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SMALLEST_SENTINEL = 999  # loggers write -999, 9999 or 65535 for "no reading"
OVERFLOW = 1e15  # a sum of squares of such values leaves float32


class Extreme(NamedTuple):
    name: str
    rows: NDArray[Any]
    value: float  # at the first of the rows
    usual: tuple[float, float]
    absurd: bool  # it would flatten the column's scaling


def column_ranges(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """[N, D] -> each column's least and greatest value."""
    # NumPy reduces long rows many times faster than short ones, so 256 rows are taken as one.
    whole, width = len(values) // 256 * 256, values.shape[1]
    if whole:
        wide = values[:whole].reshape(-1, 256 * width)
        ends = [wide.min(axis=0).reshape(-1, width), wide.max(axis=0).reshape(-1, width)]
        values = np.vstack([*ends, values[whole:]])
    return values.min(axis=0), values.max(axis=0)


def find(values: NDArray[Any], names: list[str], role: str) -> Iterator[Extreme]:
    """Search [N, D] "observations", "actions" or "rewards" for values 100 times further out than is usual."""
    values = values.reshape(len(values), -1)
    low, high = column_ranges(values)
    for index in np.flatnonzero(~(np.maximum(-low, high) < SMALLEST_SENTINEL)):
        column = values[:, index]
        # Each value counts once, so that neither a sparse column nor a frequent sentinel sets the scale.
        sample = np.unique(column[:: 1 + len(column) // 20_000]).astype(np.float64)
        sample = sample[np.abs(sample) < OVERFLOW]
        trim = 1 + len(sample) // 20 if len(sample) >= 8 else 0
        least, most = (sample[trim], sample[-1 - trim]) if len(sample) else (0.0, 0.0)
        reach = 100 * (most - least) if trim else OVERFLOW
        floor = np.clip(least - reach, -OVERFLOW, 1 - SMALLEST_SENTINEL)
        ceiling = np.clip(most + reach, SMALLEST_SENTINEL - 1, OVERFLOW)
        if floor <= low[index] and high[index] <= ceiling:
            continue
        finite = np.isfinite(column)
        far = ((column < floor) | (column > ceiling)) & finite
        if far.any():
            # One value sets an action's bounds. A huge penalty or prize, though, may well be meant.
            tolerance = {"observations": 10, "actions": 1, "rewards": 1e5}[role]
            absurd = np.abs(column[far]).max() >= OVERFLOW or (
                column[finite].std(dtype=np.float64) > tolerance * column[finite & ~far].std(dtype=np.float64)
            )
            yield Extreme(names[index], np.flatnonzero(far), column[far][0], (least, most), bool(absurd))
