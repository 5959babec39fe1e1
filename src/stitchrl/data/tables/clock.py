"""What the gaps between a series' times tell: its pace, its outages, and where its clock was put back."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.tables.timestamps import DAY, HOUR, Times

type Flags = NDArray[np.bool_]

DAYS_IN_NUMBERS = (24, 1440, 86_400)  # hours, minutes and seconds since midnight


def regular_gap(gaps: NDArray[Any]) -> float | None:
    """The usual gap, if most are near it."""
    sample = gaps[:: 1 + len(gaps) // 20_000]
    usual = float(np.median(sample)) if len(sample) else 0
    return usual if usual > 0 and np.mean(np.abs(sample - usual) < usual / 4) > 0.8 else None


def long_gap(gaps: NDArray[Any]) -> float:
    """A gap that nine in ten stay within."""
    return float(np.quantile(gaps[gaps > 0], 0.9, method="lower")) if (gaps > 0).any() else np.inf


def outages(gaps: NDArray[Any], inside: Flags) -> Flags:
    """Which of the gaps inside a series mean that rows are missing."""
    usual = regular_gap(gaps[inside])
    if usual == DAY:  # a long weekend is none
        return inside & (gaps > 4 * DAY)
    return inside & (gaps > (1.75 * usual if usual else 5 * long_gap(gaps[inside])))


def unwind(times: Times, series: NDArray[Any] | None) -> NDArray[Any]:
    """Times that keep rising past midnight and through autumn's repeated hour, if the rows are in order.

    `series` [N] tells interleaved series apart. Without it, numbers that start again are left to mean so.
    """
    values = times.values
    if times.kind == "numbers" and (series is None or values.min() < 0 or values.max() >= 86_400):
        return values
    if (values[1:] > values[:-1]).all():
        return values
    order: Any = slice(None)
    inside = np.ones(len(values) - 1, dtype=bool)
    if series is not None:
        inside = series[1:] == series[:-1]
        if inside.mean() > 0.75 and ((values[1:] > values[:-1]) | ~inside).all() and times.kind == "numbers":
            return values
        order = np.argsort(series, kind="stable")
        inside = series[order][1:] == series[order][:-1]
    ordered = values[order]
    way = 1 if (np.diff(ordered)[inside] >= 0).sum() >= inside.sum() / 2 else -1  # the newest may come first
    ordered, inside = ordered[::way], inside[::way]
    gaps = np.diff(ordered)
    back = inside & (gaps <= 0)
    if not back.any() or (inside & (gaps < 0)).sum() > inside.sum() / 3:
        return values
    if times.kind == "timestamps":
        period, back = HOUR, back & _is_autumn_night(ordered[:-1], ordered[1:])
    elif times.kind == "times of day":
        period, back = DAY, back & (gaps < -DAY / 2)
    else:
        period = next(day for day in DAYS_IN_NUMBERS if values.max() < day)
        back &= gaps < -period / 2
    if times.kind != "times of day":
        back &= gaps + period <= 2 * long_gap(gaps[inside])
    turns = np.append(0, np.cumsum(back))
    turns -= np.maximum.accumulate(np.where(np.append(True, ~inside), turns, 0))  # each series counts its own
    unwound = values.copy()
    unwound[order] = (ordered + period * turns)[::way]
    return unwound


def _is_autumn_night(before: NDArray[Any], after: NDArray[Any]) -> Flags:
    """Both lie in one of the hours that are repeated. Equal times count only on a Sunday."""
    is_sunday = after // DAY % 7 == 3
    return (before // HOUR == after // HOUR) & (after % DAY < 4 * HOUR) & ((after < before) | is_sunday)
