"""Faults that a table's time column shows: repeated rows and missing ones."""

from typing import Any

import numpy as np

from stitchrl.data.origin import Finding, count
from stitchrl.data.tables import clock
from stitchrl.data.tables.clock import Flags
from stitchrl.data.tables.order import Keys


def check(keys: Keys, order: Any, last: Flags | None, fields: dict[str, Any]) -> Flags:
    """Add the findings, and return which of the ordered rows are exact copies of the next."""
    copies = np.zeros(len(keys.files), dtype=bool)
    if keys.times is None or (keys.has_next and keys.episodes is None):  # such rows may be shuffled
        return copies
    times, places = keys.times[order], keys.places[order]
    inside = ~(keys.flagged[order] if last is None else last)[:-1]
    gaps = np.diff(times)
    if len(repeats := np.flatnonzero(inside & (gaps == 0))):
        rows = np.arange(len(times))[order]
        same = _equal(fields, rows[repeats], rows[repeats + 1])
        row = repeats[same.argmin()]
        pair = f"time {times[row]}" if abs(times[row]) < 1e12 else "a timestamp"
        if keys.episodes is not None:
            pair = f"episode {keys.episodes[int(rows[row])]}, {pair}"
        message = f"{places(row, row + 1)}: {pair} is repeated"
        if same.all():
            copies[repeats] = True
            keys.findings.append(
                Finding(
                    "repeated_row",
                    f"{message}. Such exact copies were dropped: {count(len(repeats), 'row')}.",
                )
            )
        else:
            message += (
                f", with other values ({count((~same).sum(), 'row')} in all). Remove the wrong rows, name "
                "all the columns that tell the episodes apart with --episode, or pass --time '' to keep the "
                "rows' order."
            )
            keys.findings.append(Finding("repeated_row", message, "error"))

    if clock.regular_gap(gaps[inside]) and (holes := clock.outages(gaps, inside)).any():
        message = (
            f"The time skips ahead inside an episode at {count(holes.sum(), 'row')}, first at "
            f"{places(holes.argmax() + 1)}. If rows were lost there, pass --cut outages."
        )
        keys.findings.append(Finding("time_gap", message))
    return copies


def _equal(values: Any, these: Any, those: Any) -> Flags:
    if isinstance(values, dict):
        return np.all([_equal(part, these, those) for part in values.values()], axis=0)
    this, that = values[these], values[those]
    return ((this == that) | ((this != this) & (that != that))).reshape(len(these), -1).all(axis=1)
