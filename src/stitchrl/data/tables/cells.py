"""From cells, as people and programs write them, to numbers, flags, names, times and arrays."""

import re
from dataclasses import dataclass

import numpy as np
import polars as pl

from stitchrl.data.origin import Places
from stitchrl.errors import StitchError

MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "-", "<na>"]
TRUTH = {"true": "1", "false": "0"}
FLAG_WORDS = TRUTH | {"yes": "1", "no": "0", "t": "1", "f": "0", "y": "1", "n": "0"}
LOOKS_NUMERIC = r"(?i)^\W{0,3}\d|^(true|false|-?inf)$"  # also "12 km" and "$3", which must not become names
UNAMBIGUOUS_DATE = r"^(\d{4}[-/.]\d|\d\d?\.\d\d?\.\d{4})"


def text(column: pl.Series) -> pl.Series:
    """Without padding, and null where empty."""
    return column.cast(pl.String).str.strip_chars().replace("", None)


def is_text(column: pl.Series) -> bool:
    return column.dtype in (pl.String, pl.Categorical, pl.Enum)


def holds_arrays(sample: pl.Series) -> bool:
    return sample.dtype.is_nested() or (
        is_text(sample) and text(sample).str.contains(r"^[\[(].*[\s,\]]").any()
    )


def holds_names(sample: pl.Series) -> bool:
    if not is_text(sample) or holds_arrays(sample):
        return False
    present = _present(sample).drop_nulls()
    return sample.dtype != pl.String or (len(present) > 0 and not present.str.contains(LOOKS_NUMERIC).any())


@dataclass
class Parser:
    """Parses the columns of one block. A cell that it cannot read is an error that names its place."""

    places: Places
    decimal: str = "."
    grouped: bool = False  # the user named the decimal mark, so the other one groups thousands
    time_format: str | None = None
    lenient: bool = False  # status text in a column of numbers becomes an empty cell

    def try_numbers(self, column: pl.Series, words: dict[str, str] = TRUTH) -> pl.Series:
        """Int64 if all are written as integers, else Float64. Null where a cell is not a number."""
        if not is_text(column):
            return column.cast(
                pl.Int64 if column.dtype.is_integer() or column.dtype == pl.Boolean else pl.Float64
            )
        cells = column.cast(pl.String)
        if not (integers := cells.cast(pl.Int64, strict=False)).has_nulls():
            return integers
        if self.decimal == "." and not (floats := cells.cast(pl.Float64, strict=False)).has_nulls():
            return floats
        cells = _present(cells).str.replace("−", "-", literal=True).replace(words)
        point, other = re.escape(self.decimal), r"\." if self.decimal == "," else ","
        # "1,234" is thousands only on the user's word, but "1,234.5" and "1 234" can be nothing else.
        groups, fraction = rf"^[-+]?[1-9]\d{{0,2}}([\s'’{other}]\d{{3}})+", rf"({point}\d*)"
        grouped = cells.str.contains(f"{groups}{fraction}?$")
        if not self.grouped:
            grouped &= cells.str.contains(point) | ~cells.str.contains(other)
        cells = cells.str.replace_all(rf"[\s'’{other}]", "").zip_with(grouped.fill_null(False), cells)
        cells = cells.str.replace_many([self.decimal, other[-1]], [".", "?"])
        integers, floats = cells.cast(pl.Int64, strict=False), cells.cast(pl.Float64, strict=False)
        return integers if integers.null_count() == floats.null_count() else floats

    def all_numbers(self, column: pl.Series) -> bool:
        return is_text(column) and self.try_numbers(column).null_count() == _present(column).null_count()

    def numbers(self, column: pl.Series) -> pl.Series:
        if column.dtype.is_nested():
            return self.arrays(column, (1,)).reshape((-1,))
        values = self.try_numbers(column)
        if values.has_nulls() and is_text(column):
            unread = values.is_null() & _present(column).is_not_null()
            status = unread & ~text(column).str.contains(r"^\W{0,3}\d")
            if not self.lenient:
                self._refuse(
                    column, status, "which is not a number. Mend it, or pass --bad-rows drop or split"
                )
            self._refuse(
                column,
                unread & ~status,
                f"which is not a number with {self.decimal!r} as its decimal mark. Mend it, pass --decimal, "
                "declare the column --categorical (or the actions --discrete), or choose the --observations",
            )
        return values

    def flags(self, column: pl.Series) -> pl.Series:

        values = self.try_numbers(column, FLAG_WORDS)
        unread = values.is_null() & _present(column).is_not_null() if values.has_nulls() else False
        values = values.cast(pl.Float64).fill_nan(None)
        self._refuse(
            column, ((values != 0) & (values != 1)) | unread, "but a flag must be 0 or 1, or true or false"
        )
        return values == 1

    def ids(self, column: pl.Series) -> pl.Series:
        values = text(column.fill_nan(None) if column.dtype.is_float() else column)
        self._refuse(column, values.is_null(), "but each row must name its episode")
        return values

    def times(self, column: pl.Series) -> pl.Series:
        if is_text(column) and (self.time_format or self.try_numbers(column[:100]).is_null().all()):
            values = _timestamps(text(column), self.time_format)
        else:
            values = column if column.dtype.is_temporal() else self.try_numbers(column)
        if values.dtype in (pl.Date, pl.Datetime):
            values = values.dt.epoch("us")
        self._refuse(
            column,
            values.to_physical().cast(pl.Float64).fill_nan(None).is_null(),
            "but a time must be a number or an unambiguous timestamp. Mend it, give a --time-format such "
            "as '%d/%m/%Y %H:%M', or pass --time '' to keep the rows' order",
        )
        return values.to_physical()

    def arrays(self, column: pl.Series, shape: tuple[int, ...] | None = None) -> pl.Series:
        """Lists, or text such as "[1, 2]" -> an Array column, by default of the first cell's shape."""
        cells = column
        if is_text(column):
            tokens = text(column).str.extract_all(
                r"[^\s,;\[\]()]+" if self.decimal == "." else r"[^\s;\[\]()]+"
            )
            cells = tokens.list.eval(
                pl.element().str.strip_chars(",").str.replace(",", ".").cast(pl.Float64, strict=False)
            )
            self._refuse(
                column, cells.list.eval(pl.element().is_null()).list.any(), "which is not a list of numbers"
            )
        if cells.dtype == pl.List:
            shape = shape or np.shape(cells.drop_nulls()[:1].to_list())[1:] or (1,)
            self._refuse(
                column, cells.list.len() != shape[0], f"but the column's lists have {shape[0]} values"
            )
            return cells.cast(pl.Array(pl.Float32, shape))
        return cells

    def _refuse(self, column: pl.Series, wrong: pl.Series, reason: str) -> None:
        if wrong.any():
            row = wrong.arg_true()[0]
            cell = column[row : row + 1].to_list()[0]
            shown = "empty" if cell in (None, "") else repr(cell)[:80]
            raise StitchError(f"{self.places(row)}: {column.name!r} is {shown}, {reason}.")


def _present(column: pl.Series) -> pl.Series:
    return column.cast(pl.String).str.strip_chars().str.to_lowercase().replace(MISSING, None)


def _timestamps(cells: pl.Series, format: str | None) -> pl.Series:
    """Null where a cell is not one."""
    if format is None:
        if cells.str.contains(r"^\d\d?:\d\d:\d\d").all():
            return cells.str.to_time("%H:%M:%S%.f", strict=False)
        cells = cells.set(~cells.str.contains(UNAMBIGUOUS_DATE).fill_null(False), None)
    try:
        return cells.str.to_datetime(format, time_zone="UTC", strict=False)
    except pl.exceptions.PolarsError:  # no format fits
        return cells.clear(len(cells))
