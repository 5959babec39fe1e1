"""From cells, as people and programs write them, to numbers, flags, names and arrays."""

import re
from dataclasses import dataclass, field
from typing import Literal

import polars as pl

from stitchrl.data.origin import Places
from stitchrl.errors import StitchError

type Kind = Literal["numbers", "names", "arrays", "times"]

MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "-", "<na>"]
TRUTH = {"true": "1", "false": "0"}
FLAG_WORDS = TRUTH | {"yes": "1", "no": "0", "t": "1", "f": "0", "y": "1", "n": "0"}
# What spreadsheets and historians write in place of a value. A fault is never a label; a status may be one.
FAULTS = (
    r"#(n/a|nv|value!|wert!|ref!|div/0!|num!|name\?|null!)|bad (input|value|data|quality)|i/o timeout"
    r"|comm fail(ure)?|no (good )?data|pt created|scan off|intf shut|calc failed|arc off-line"
)
STATUS = rf"(?i)^({FAULTS}|bad.*|uncertain.*|questionable|err(or)?|invalid|timeout|(over|under) ?range|\?+)$"
TIMESTAMP = r"^\s*(\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?[- ]\w{3}[- ]\d\d)|\d:\d\d"
CURRENCY = r"[$€£¥₹₩₽%]|\b(?:usd|eur|gbp|chf|jpy|cny|inr|cad|aud|brl|sek|nok|dkk|pln)\b"
AMOUNT = r"[-+−]?\d(?:[\d.,'’\s]*\d)?"
BAD_ROWS = "pass --bad-rows drop to drop its episode or --bad-rows split to drop the row"
BAD_QUALITY = "Bad Quality"
FEW = 32  # values that a column of codes may have


def text(column: pl.Series) -> pl.Series:
    """Without padding, and null where empty."""
    cells = pl.first().cast(pl.String).str.strip_chars(" \t\r\n\0\xa0\u202f\u3000")
    return column.to_frame().select(pl.when(cells != "").then(cells)).to_series()


def is_text(column: pl.Series) -> bool:
    return column.dtype in (pl.String, pl.Categorical, pl.Enum)


def faults(column: pl.Series, is_action: bool) -> pl.Series:
    """The labels that stand for no value. "NA" may be a region, and "Bad" a rating."""
    labels, times = column.rename("label").drop_nulls().value_counts()
    labels = labels.cast(pl.String)
    is_fault = labels.str.contains(rf"(?i)^({FAULTS}{'|na|n/a|nan|null|<na>' * is_action})$")
    if not labels.str.contains(r"(?i)good|^(ok|okay|fair|poor|fine|great|excellent|average|neutral)$").any():
        is_fault |= (labels.str.to_lowercase() == "bad") & ((times < times.sum() / 5) | is_action)
    return labels.filter(is_fault)


def is_bad_quality(column: pl.Series) -> pl.Series:
    """In words, or in OPC's codes if its 192 for "good" is among them."""
    words = text(column)
    codes = words.cast(pl.Float64, strict=False)
    return (words.str.contains(STATUS) | ((codes < 192) & (codes == 192).any())).fill_null(False)


def holds_arrays(sample: pl.Series) -> bool:
    """Lists of numbers, which "[A] open" and "(0, 5]" are not."""
    if not is_text(sample):
        return sample.dtype.is_nested()
    cells = text(sample).drop_nulls()
    lists = cells.str.contains(r"(?i)^(\[([-+\d\s.,;e\[\]]|nan|inf)*\]|\(([-+\d\s.;e()]*,)+[-+\d\s.e)]*\))$")
    return lists.sum() > len(cells) / 2


@dataclass
class Parser:
    """Parses the columns of one block. A cell that it cannot read is an error that names its place."""

    places: Places
    decimal: str = "."
    grouped: bool = False  # the user named the decimal mark, so the other one groups thousands
    time_format: str | None = None
    lenient: bool = False  # text in a column of numbers becomes an empty cell
    currencies: dict[str, str] = field(default_factory=dict)  # of each column, in earlier blocks too

    def kind(self, column: pl.Series) -> Kind:
        """Text is names unless it is mostly numbers, whatever stands in for those that are missing."""
        if column.dtype.is_temporal():
            return "times"
        if column.dtype == pl.String and not column.cast(pl.Float64, strict=False).has_nulls():
            return "numbers"
        if holds_arrays(column[:1000]):
            return "arrays"
        if not is_text(column):
            return "numbers"
        cells, times = column.rename("cell").value_counts()
        cells, times = pl.DataFrame([present(cells), times]).drop_nulls()
        is_number = self.try_numbers(cells.rename(column.name)).is_not_null()
        is_word = ~is_number & ~cells.str.contains(STATUS)
        words = cells.filter(is_word)
        if not len(words):
            return "numbers" if is_number.any() else "names"
        if words.str.contains(TIMESTAMP).sum() > len(cells) / 2:
            # Such as the hours of three shifts.
            return "times" if words.str.contains(r"\d{4}|\d:\d\d:").any() or len(words) > FEW else "names"
        units = words.str.replace(AMOUNT, "#")
        is_amount = units[0].startswith("#") or words.str.contains(r"\d[.,]\d\d").sum() > FEW / 2
        if units.n_unique() == 1 and is_amount and not is_number.any():
            return "numbers"  # "12 km" is refused as a number, and never taken for a name
        if words.str.contains(f"{CURRENCY}|^[-+(]?{AMOUNT}[-)]?$").all() and words.str.contains(r"\d").all():
            return "numbers"  # in several currencies, or with other marks
        is_rare = times.filter(is_word).sum() < times.sum() / 5
        return "numbers" if is_number.sum() > len(words) or (is_number.any() and is_rare) else "names"

    def try_numbers(self, column: pl.Series, words: dict[str, str] = TRUTH) -> pl.Series:
        """Int64 if all are written as integers, else Float64. Null where a cell is not a number."""
        if not is_text(column):
            is_whole = column.dtype.is_integer() or column.dtype == pl.Boolean
            if (
                is_whole
                and (whole := column.cast(pl.Int64, strict=False)).null_count() == column.null_count()
            ):
                return whole
            return column.cast(pl.Float64)
        cells = column.cast(pl.String)
        if not (integers := cells.cast(pl.Int64, strict=False)).has_nulls():
            return integers
        if self.decimal != ".":
            return self._clean(cells, words)
        floats = cells.cast(pl.Float64, strict=False)
        if not floats.has_nulls():
            return floats
        if integers.null_count() == floats.null_count():
            return self._clean(cells, words)
        odd = floats.is_null().arg_true()
        return floats.scatter(odd, self._clean(cells[odd], words).cast(pl.Float64))

    def all_numbers(self, column: pl.Series) -> bool:
        return is_text(column) and self.try_numbers(column).null_count() == present(column).null_count()

    def mostly_numbers(self, column: pl.Series) -> bool:
        """Whether all are numbers, or else status text."""
        return self.all_numbers(column.filter(~text(column).str.contains(STATUS)))

    def numbers(self, column: pl.Series) -> pl.Series:
        if column.dtype.is_nested():
            return self.arrays(column, (1,)).reshape((-1,))
        values = self.try_numbers(column)
        if not (values.has_nulls() and is_text(column)):
            return values
        cells = present(column)
        if not (unread := values.is_null() & cells.is_not_null()).any():
            return values
        # A number in another form is no bad cell: dropping those would drop one end of the column.
        mend = "Mend it" if self.grouped else "Mend it, or pass --decimal"
        reason = f"which is not a number with {self.decimal!r} as its decimal mark. {mend}"
        self.refuse(column, unread & cells.str.contains(f"^[-+(]?{AMOUNT}[-)]?$"), reason)
        labels = "If the column holds labels, pass --categorical, or leave it out of the --observations"
        amounts = unread & cells.str.contains(r"\d")
        if amounts.sum() > len(cells) / 2 or (amounts & cells.str.contains(CURRENCY)).any():
            reason = f"which is not a plain number. Put its unit or currency in the header. {labels}"
            self.refuse(column, amounts, reason)
        if not self.lenient:
            self.refuse(column, unread, f"which is not a number. Mend it, or {BAD_ROWS}. {labels}")
        return values

    def flags(self, column: pl.Series) -> pl.Series:
        values = self.try_numbers(column, FLAG_WORDS)
        unread = values.is_null() & present(column).is_not_null() if values.has_nulls() else False
        values = values.cast(pl.Float64).fill_nan(None)
        self.refuse(
            column, ((values != 0) & (values != 1)) | unread, "but a flag must be 0 or 1, or true or false"
        )
        return values == 1

    def ids(self, column: pl.Series, what: str = "episode") -> pl.Series:
        values = (column.fill_nan(None) if column.dtype.is_float() else column).cast(pl.String)
        distinct = values.unique()
        tidy = text(distinct).str.normalize("NFC").str.replace_all(r"\s+", " ")
        if tidy.has_nulls():
            self.refuse(column, text(values).is_null(), f"but each row must name its {what}")
        return values if tidy.equals(distinct) else values.replace(distinct, tidy)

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
            self.refuse(
                column, cells.list.eval(pl.element().is_null()).list.any(), "which is not a list of numbers"
            )
        if cells.dtype == pl.List:
            shape = shape or _shape(cells.drop_nulls()[:1].to_list())[1:] or (1,)
            self.refuse(
                column, cells.list.len() != shape[0], f"but the column's lists have {shape[0]} values"
            )
            try:
                return cells.cast(pl.Array(pl.Float32, shape))
            except pl.exceptions.PolarsError as error:
                raise StitchError(
                    f"{self.places.name}: the lists in {column.name!r} must all be numbers of shape {shape}."
                ) from error
        return cells

    def refuse(self, column: pl.Series, wrong: pl.Series, reason: str) -> None:
        if wrong.any():
            row = wrong.arg_true()[0]
            cell = column[row : row + 1].to_list()[0]
            shown = "empty" if cell in (None, "") else repr(cell)[:80]
            raise StitchError(f"{self.places(row)}: {column.name!r} is {shown}, {reason}.")

    def _clean(self, cells: pl.Series, words: dict[str, str]) -> pl.Series:
        cells = present(cells).str.replace("−", "-", literal=True).replace(words)
        cells = cells.str.replace(r"^\((\S?\d[^()]*)\)$|^(\d[\d.,]*)-$", "-${1}${2}")  # as accountants write
        if len(signs := cells.str.extract(CURRENCY, 0).drop_nulls()):  # a second currency stays unread
            sign = self.currencies.setdefault(cells.name, signs[0])
            cells = cells.str.replace(rf"\s?{re.escape(sign)}\s?", "")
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


def _shape(cell: object) -> tuple[int, ...]:
    return (len(cell), *_shape(cell[0] if cell else None)) if isinstance(cell, list) else ()


def present(column: pl.Series) -> pl.Series:
    """In lower case, and null where a cell says that there is no number."""
    return text(column).str.to_lowercase().replace(MISSING, None)
