"""Finding values so far from the rest of their column that they cannot be measurements."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

OVERFLOW = 1e15  # a sum of squares of such values leaves float32
# What loggers write for "no reading", with either sign: a row of nines, or the end of an integer's range.
NINES = [10.0**digits - rest for digits in range(2, 10) for rest in (1, 0.1, 0.01)]
SENTINELS = np.array([*NINES, 999.25, 255, 32767, 32768, 65535, 2**31, 2**32], dtype=np.float32)
FAR = 10  # times the range of all nearer values, with nothing in between
MANY = 8  # different values, below which a column has no spread to judge by


class Extreme(NamedTuple):
    name: str
    rows: NDArray[Any]
    value: float  # at the first of the rows
    usual: tuple[float, float]
    absurd: bool  # it is no reading, or it would set the column's scale or an action's bounds


def column_ranges(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """[N, D] -> each column's least and greatest value."""
    # NumPy reduces long rows many times faster than short ones, so 256 rows are taken as one.
    whole, width = len(values) // 256 * 256, values.shape[1]
    if whole:
        wide = values[:whole].reshape(-1, 256 * width)
        ends = [wide.min(axis=0).reshape(-1, width), wide.max(axis=0).reshape(-1, width)]
        values = np.vstack([*ends, values[whole:]])
    return values.min(axis=0), values.max(axis=0)


def find(
    values: NDArray[Any], names: list[str], role: str, ended: NDArray[np.bool_] | None = None
) -> Iterator[Extreme]:
    """Search [N, D] "observations", "actions" or "rewards" for values that lie apart from their column.

    `ended` [N] marks the rows that end an episode, where a reward of -999 may well be meant.
    """
    values = values.reshape(len(values), -1)
    picked = np.random.default_rng(0).integers(len(values), size=4096) if len(values) > 4096 else slice(None)
    samples = np.sort(values[picked].T.astype(np.float64))
    for index, (low, high) in enumerate(zip(*np.array(column_ranges(values), dtype=np.float64), strict=True)):
        # Each value counts once, so that neither a sparse column nor a frequent sentinel sets the scale.
        sample = samples[index][np.abs(samples[index]) < OVERFLOW]
        sample = sample[np.diff(sample, prepend=np.nan) != 0]
        if not len(sample := sample[~_is_sentinel(sample)] if len(sample) > 1 else sample):
            sample = np.zeros(1)
        trim = 1 + len(sample) // 20 if len(sample) >= MANY else 0
        least, most = sample[trim], sample[-1 - trim]
        reach = FAR * (most - least) if trim else OVERFLOW
        if least - reach < low and high < most + reach and not _is_sentinel(np.array([low, high])).any():
            continue
        column = values[:, index].astype(np.float32)
        floor, ceiling = (
            -_limit(-column, -most, -least, len(sample)),
            _limit(column, least, most, len(sample)),
        )
        finite = np.isfinite(column)
        if (far := ((column <= floor) | (column >= ceiling)) & finite).any():
            near = column[finite & ~far]
            if found := _judge(column, far, near, most - least, role, ended):
                rows, absurd = found
                yield Extreme(names[index], rows, column[rows[0]], (least, most), absurd)


def _is_sentinel(values: NDArray[Any]) -> NDArray[np.bool_]:
    with np.errstate(over="ignore"):
        return np.isin(np.abs(values).astype(np.float32), SENTINELS)


def _limit(column: NDArray[Any], least: float, most: float, distinct: int) -> np.float64:
    """The least of the values above `most` that a wide gap parts from the rest."""
    tail = np.unique(column[(column > most) & (column < OVERFLOW)]).astype(np.float64)
    before = np.append(most, tail[:-1])
    spread = before - least
    # A sentinel needs less of a gap, unless the column has only a few levels. A percentage may reach 99.
    is_sentinel = _is_sentinel(tail) & (spread > 0)
    needed = np.where(is_sentinel, FAR if distinct < MANY else np.where(np.abs(tail) < 100, 0.9, 0.5), FAR)
    apart = (tail - before > needed * spread) & (is_sentinel | (distinct >= MANY))
    return np.float64(tail[apart][0] if apart.any() else OVERFLOW)


def _judge(
    column: NDArray[Any], far: NDArray[np.bool_], near: NDArray[Any], usual: float, role: str, ended: Any
) -> tuple[NDArray[Any], bool] | None:
    """The rows to report, and whether they are absurd. Far values that last or recur are a mode of their own."""
    rows, size = np.flatnonzero(far), np.abs(column[far].astype(np.float64))
    if size.max() >= OVERFLOW or not len(near):
        return rows[size >= OVERFLOW] if role == "rewards" and len(near) else rows, True
    inflation = np.append(near, column[far]).std(dtype=np.float64) / (near.std(dtype=np.float64) or 1e-30)
    is_huge = size.max() >= 999 and np.abs(column[far] - np.float64(near[0])).max() > 100 * usual
    marked = rows[_is_sentinel(size)]
    if role == "rewards":  # a great penalty or prize is common
        marked = marked[(np.abs(column[marked]) > 998) & (True if ended is None else ~ended[marked])]
        if len(marked) and inflation <= 1e5:
            return marked, ended is not None
        return (rows, bool(inflation > 1e5)) if is_huge else None
    is_brief = len(rows) <= 2 * (1 + (np.diff(rows) > 1).sum())
    is_stray = is_brief and len(rows) <= max(min(3, len(column) / 15), len(column) / 200)
    if role == "actions" and (is_stray or is_huge):
        return rows, True
    # Spikes that recur may be real, as prices' are. Dropouts to zero are not.
    is_glitch = is_stray and (len(rows) <= 3 or not size.any())
    if (is_glitch and inflation > 1.5) or (is_huge and inflation > 10):
        return rows, True
    if len(marked):
        return marked, True
    return (rows, False) if is_stray or is_huge else None
