"""Which of a table's columns is its clock. A name is not enough: `t` may be a temperature."""

import re
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stitchrl.data.options import Options
from stitchrl.data.readers import roles
from stitchrl.data.tables import cells, clock, timestamps
from stitchrl.data.tables.table import Table
from stitchrl.errors import StitchError
from stitchrl.spaces import fold


def choose(found: roles.Roles, table: Table, options: Options, parser: cells.Parser) -> list[str]:
    """Set the time in `found`, unless the user did. Returns the columns that only have a clock's name."""
    sample, stalling = table.sample, list[list[str]]()
    if options.time is None:
        found.pop("time", None)
    taken = {name for role, names in found.items() if role != "observations" for name in names}
    episodes = (
        sample.select(pl.struct(found["episode"]).hash())[:, 0].to_numpy() if "episode" in found else None
    )
    no_clocks = [
        name
        for name in sample.columns
        if name not in taken and roles.UNIT.sub("", fold(name)) == "t"
        if (times := _read(sample, [name], parser)) and not _behaves_as_clock(times, episodes, sample.columns)
    ]
    if options.time is not None:
        return no_clocks
    free = [name for name in sample.columns if name not in taken and name not in no_clocks]
    stamped = [name for name in free if _is_stamped(sample[name])]
    is_pair = len(stamped) == 2 and any(
        timestamps.is_date(sample[date]) and _is_time_of_day(sample[hour])
        for date, hour in (stamped, stamped[::-1])
    )

    while names := roles.usual("time", free)[:1]:
        free.remove(names[0])
        names = stamped if is_pair and names[0] in stamped else names
        times = _read(sample, names, parser)
        if times is not None and (_gaps(times.values, episodes) == 0).mean() > 0.5:
            stalling.append(names)  # such as a recipe's step
        else:
            found["time"] = names
            return no_clocks
    unix = [name for name in free if is_unix_time(sample[name])]
    # Under any other name, timestamps are the clock if the rows are in their order.
    for names in [stamped] * is_pair + [[name] for name in stamped + unix]:
        if (times := _read(sample, names, parser)) is None:  # the whole column may still be unambiguous
            is_clock = sample.select(names + found.get("episode", [])).is_unique().all()
            is_clock &= options.observations is None or bool(options.cut)
        else:
            is_clock = abs(np.sign(_gaps(times.values, episodes)).mean()) > 0.8
        if is_clock:
            found["time"] = names
            return no_clocks
    if stalling:
        found["time"] = stalling[0]
    return no_clocks


def is_unix_time(column: pl.Series) -> bool:
    """By its name and its size."""
    if not re.search(r"time|stamp|epoch|(^|_)(ts|at)$", fold(column.name)) or column.dtype.is_nested():
        return False
    values = column[:9].cast(pl.String).cast(pl.Float64, strict=False)
    return any(
        values.is_between(1e9 * unit, 2.5e9 * unit).fill_null(False).all() for unit in (1, 1e3, 1e6, 1e9)
    )


def _is_stamped(column: pl.Series) -> bool:
    if column.dtype.is_temporal() or not cells.is_text(column):
        return column.dtype.is_temporal()
    return bool(cells.text(column[:20]).str.contains(cells.TIMESTAMP).sum() > min(20, len(column)) / 2)


def _is_time_of_day(column: pl.Series) -> bool:
    return bool(timestamps.as_text(column).str.contains(r"^\d\d?:\d\d").all())


def _read(sample: pl.DataFrame, names: list[str], parser: cells.Parser) -> timestamps.Times | None:
    try:
        return timestamps.read([sample[name] for name in names], parser)
    except StitchError:  # reading the whole column will say why, with the right line
        return None


def _gaps(values: NDArray[Any], episodes: NDArray[Any] | None) -> NDArray[Any]:
    """Between the rows of each episode. Never empty."""
    if episodes is not None:
        order = np.argsort(episodes, kind="stable")
        gaps = np.diff(values[order])[episodes[order][1:] == episodes[order][:-1]]
    else:
        gaps = np.diff(values)
    return gaps if len(gaps) else np.ones(1)


def _behaves_as_clock(times: timestamps.Times, episodes: NDArray[Any] | None, columns: list[str]) -> bool:
    if times.kind != "numbers":
        return True
    values, gaps = times.values, _gaps(times.values, episodes)
    is_count = bool((values % 1 == 0).all() and values.min() >= 0)
    if episodes is None:
        if is_count and any("next" in column.lower() or "new_obs" in column for column in columns):
            return True  # transitions may be shuffled
        gaps = gaps[values[1:] != values.min()] if (values[1:] != values.min()).any() else np.ones(1)
    if clock.regular_gap(gaps) or clock.regular_gap(-gaps):
        return True
    if (
        gaps > 0
    ).mean() > 0.95:  # an uneven clock starts near zero or is Unix time, and a warming tank neither
        return is_count or not 2 < values.min() < 10_000
    if (gaps < 0).mean() > 0.9:
        return bool(values.min() > 10_000)
    # What is left is a clock whose rows are shuffled, in which no time recurs.
    rows = np.column_stack([values.astype(float), np.zeros(len(values)) if episodes is None else episodes])
    if len(np.unique(rows, axis=0)) < 0.99 * len(rows):
        return False
    is_scattered = episodes is not None and (episodes[1:] != episodes[:-1]).mean() > 0.5
    return bool(is_count or is_scattered or clock.regular_gap(np.diff(np.unique(values))))
