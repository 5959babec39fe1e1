"""Times, from numbers or from timestamps in any spelling that can be read in one way only."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple

import polars as pl
from dateutil import parser as dateutil
from numpy.typing import NDArray

from stitchrl.data.tables import cells
from stitchrl.errors import StitchError

# Timestamps count microseconds from 1970, in UTC if they have an offset.
SECOND, MINUTE, HOUR, DAY = 10**6, 60 * 10**6, 3600 * 10**6, 86_400 * 10**6
UNITS = {"ms": 1000, "s": SECOND, "m": MINUTE, "min": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY}
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
CLOCK = r"(\d):(\d\d)(?::(\d\d(?:[.,]\d+)?))?"
COMPACT = r"^20[0-4]\d[01]\d[0-3]\d(\d{4}|\d{6})?$"  # 20240310, perhaps with 0615 or 061500
MIDNIGHT = r"[ T]0?0:00(:00(\.0+)?)?$"
YEAR_LAST = r"(?:^|\s)(\d\d?)([-/.])(\d\d?)[-/.](\d{4}|\d\d)(?:$|\D)"


class Times(NamedTuple):
    values: NDArray[Any]  # [N]
    kind: Literal["numbers", "timestamps", "times of day"]

    def interval(self, text: str, option: str) -> Any:
        """Such as "5m", in the units of `values`."""
        found = re.fullmatch(rf"(\d{{1,9}}(?:\.\d+)?) ?({'|'.join(UNITS)})?", text.strip())
        if not found or float(found[1]) < 1e-3:
            raise StitchError(f"--{option} must be an interval such as 30s, 5m, 8h or 1d, not {text!r}.")
        if self.kind != "numbers":
            if not found[2]:
                raise StitchError(f"--{option} {text} needs a unit, one of {', '.join(UNITS)}.")
            return round(float(found[1]) * UNITS[found[2]])
        if not found[2]:
            return float(found[1])
        for tick in (SECOND, 1000, 1, 1e-3):  # Unix time, in any of its usual units
            if 5e8 < float(self.values[0]) * tick / SECOND < 5e9:
                return float(found[1]) * UNITS[found[2]] / tick
        raise StitchError(f"The times are plain numbers, so --{option} takes a number in their own unit.")


def read(columns: list[pl.Series], parser: cells.Parser) -> Times:
    """One whole column, or a date and a time of day."""
    column = columns[0]
    if len(columns) > 1:
        date, hour = sorted(columns, key=lambda part: not is_date(part))
        parts = [as_text(date).str.replace(MIDNIGHT, ""), as_text(hour)]
        column = pl.select(pl.concat_str(parts, separator=" ").alias(", ".join(c.name for c in columns)))[
            :, 0
        ]
    if column.dtype.is_nested():
        parser.refuse(column, column.is_not_null(), "but a time must be one value. Choose another --time")
    is_text = cells.is_text(column)
    if is_text and (parser.time_format or parser.try_numbers(column[:100]).is_null().all()):
        values = _parse(cells.text(column), parser)
    else:
        values = column if column.dtype.is_temporal() else parser.try_numbers(column)
    if values.dtype.is_integer() and values[:9].cast(pl.String).str.contains(COMPACT).all():
        digits = values.cast(pl.String).str.pad_end(14, "0")
        stamps = digits.str.to_datetime("%Y%m%d%H%M%S", strict=False)
        values = values if stamps.has_nulls() else stamps
    if values.dtype == pl.Time:
        values = (values.to_physical() // 1000).cast(pl.Datetime("us"))
    is_stamp = values.dtype.is_temporal()
    if values.dtype == pl.Duration:
        values = values.dt.total_microseconds()
    elif is_stamp:
        values = values.dt.epoch("us")
    mend = "another" if parser.time_format else "a"
    parser.refuse(
        column,
        values.cast(pl.Float64).is_finite().fill_null(False).not_(),
        f"but a time must be a number or a timestamp. Mend it, give {mend} --time-format such as "
        "'%d/%m/%Y %H:%M', or pass --time '' to keep the rows' order",
    )
    array = values.cast(pl.Int64 if values.dtype.is_integer() else pl.Float64).to_numpy()
    if not is_stamp:
        return Times(array, "numbers")
    # Excel puts a time of day on the last day of 1899.
    undated = array.max() // DAY == array.min() // DAY <= 0
    return Times(array % DAY, "times of day") if undated else Times(array, "timestamps")


def on_the_wall(column: pl.Series) -> pl.Series:
    """Without its offsets or zone."""
    if cells.is_text(column):
        return cells.text(column).str.replace(r"(:\d\d(?:\.\d+)?)\s?(UTC|GMT)?[-+]\d\d?(:?\d\d)?$", "${1}")
    return column.dt.replace_time_zone(None) if column.dtype == pl.Datetime else column


def as_text(column: pl.Series) -> pl.Series:
    """Without the day in 1899 that Excel gives a time of day."""
    if column.dtype == pl.Datetime and column.dt.year().le(1904).all():
        column = column.dt.time()
    return cells.text(column)


def is_date(column: pl.Series) -> bool:
    """Whether it has no time of day, or always midnight."""
    return not as_text(column[:1000]).str.replace(MIDNIGHT, "").str.contains(":").any()


def _parse(texts: pl.Series, parser: cells.Parser) -> pl.Series:
    """Null where a cell is no timestamp."""
    if parser.time_format or re.match(r"\d{4}-\d\d-\d\d", texts[0] or ""):
        try:
            return texts.str.to_datetime(parser.time_format, time_zone="UTC", strict=not parser.time_format)
        except pl.exceptions.PolarsError:
            if parser.time_format:
                return pl.Series([None] * len(texts), dtype=pl.Datetime)
    # dateutil takes 50 µs for a cell, so it reads each hour once, and the minutes and seconds are added.
    hours = texts.str.replace(CLOCK, "${1}:00").str.replace(r"(UTC|GMT)\s?([-+])", "${2}")
    distinct = hours.drop_nulls().unique(maintain_order=True)
    day_first, stamps = _is_day_first(distinct, texts, parser), {}
    for text in distinct:
        if (stamp := _timestamp(text, day_first)) is None:
            break
        stamps[text] = stamp
    _, minutes, seconds = texts.str.extract_groups(CLOCK).struct.unnest().fill_null("0")
    within = minutes.cast(pl.Float64, strict=False) * MINUTE
    within += seconds.str.replace(",", ".").cast(pl.Float64, strict=False) * SECOND
    starts = hours.replace_strict(stamps, default=None, return_dtype=pl.Int64)
    return (starts + within.round().cast(pl.Int64)).cast(pl.Datetime("us"))


def _timestamp(text: str, day_first: bool) -> int | None:
    # dateutil makes a date of "7" or "May", and fills in a missing year.
    is_clock = re.fullmatch(r"(?i)\d\d?:00\s?([ap]m)?", text)
    try:
        stamp = dateutil.parse(
            text,
            default=EPOCH,
            dayfirst=day_first and bool(re.search(YEAR_LAST, text)),
            tzinfos=lambda _, offset: (
                offset or 0
            ),  # a zone's name is ambiguous, so its clock is taken as it is
        )
        return (stamp - EPOCH) // timedelta(microseconds=1) if is_clock or stamp.year != 1970 else None
    except ValueError, ArithmeticError:
        return None


def _is_day_first(distinct: pl.Series, texts: pl.Series, parser: cells.Parser) -> bool:
    """01/02/2024 is told by a day above 12 elsewhere in the column. With dots, the day is always first."""
    dates = distinct.str.extract_groups(YEAR_LAST).struct.unnest().drop_nulls()
    if dates.is_empty() or (dates[:, 1] == ".").all():
        return True
    first, second, year = (dates[:, index].cast(pl.Int64, strict=False) for index in (0, 2, 3))
    day_first, month_first = (first > 12).any(), (second > 12).any()
    year_first = day_first and (year < 32).all() and year.n_unique() >= first.n_unique()  # as in 24/03/10
    if day_first == month_first or year_first:
        parser.refuse(
            texts,
            texts.str.contains(YEAR_LAST),
            "in which the day cannot be told from the month. Give a --time-format such as '%d/%m/%Y %H:%M'",
        )
    return bool(day_first)


def words(microseconds: float) -> str:
    """Such as "5m"."""
    unit = next((unit for unit in ("d", "h", "m", "s") if microseconds >= UNITS[unit]), "ms")
    return f"{microseconds / UNITS[unit]:.3g}{unit}"
