"""A reward that is computed from a table's columns."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stitchrl.data.readers import roles
from stitchrl.errors import StitchError, choices
from stitchrl.spaces import fold

type Formula = Callable[[pl.DataFrame], Any]

MOST_TOKENS = 1000
MOST_NESTED = 16
# A string, a quoted name, a number, a word, or an operator. Comments and escapes are left out on purpose:
# with them, Polars could find words where this finds none.
TOKEN = re.compile(
    r"""(?<![\w'])'(?!'')(?:[^'\\]|'')*'|(?<!\w)"[^"\\]+"|`[^`]+`|[\d.]+(?:[eE][-+]?\d+)?|\w+"""
    r"""|(?!--|/\*)[-+*/%<>=!(),:|&^~\[\]]"""
)
QUERY_WORDS = {"select", "with", "table", "values"}  # a query could open other files, through read_csv
OTHER_ROWS = {"over", "avg", "sum", "min", "max", "count", "median", "stddev", "variance", "first", "last"}


class Expression:
    """A SQL expression over a log's columns, parsed once. It can reach nothing else.

    Args:
        text: Such as "-abs(temp - 75) - 0.02 * valve".
        columns: The log's column names.
        source: What messages call the log.
        option: What messages call the expression.
        any_column: Accept names that are not among `columns`.
    """

    def __init__(
        self,
        text: str,
        columns: Sequence[str],
        source: str = "The log",
        option: str = "reward",
        any_column: bool = False,
    ) -> None:
        self.text, self._title = text, f"--{option} {text if len(text) < 200 else text[:200] + '...'!r}"
        self._check_tokens(columns)
        try:
            self._expression = pl.sql_expr(text)
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            raise self._mistake(str(error).partition("\n")[0], columns) from error
        if not self._is_whole():
            raise self._mistake("its last word belongs to nothing", columns)
        names = self._expression.meta.root_names()
        known = [*columns, *(n for n in names if any_column and fold(n) not in map(fold, columns))]
        if any(fold(name) not in map(fold, known) for name in names) and self._unquoted(columns):
            raise self._mistake("it has a name that is no column's", columns)
        self._names = {name: roles.find([name], known, option, source)[0] for name in names}
        self.columns = list(dict.fromkeys(self._names.values()))  # those that it reads, by the log's names

    def __call__(self, table: Mapping[str, Any] | pl.DataFrame) -> NDArray[np.float64]:
        """Columns of numbers or labels, each [N] -> [N]. A constant gives [1]."""
        try:
            frame = pl.DataFrame({name: table[column] for name, column in self._names.items()})
            # Whole numbers are amounts too: 3 / 2 must not depend on how a column was written.
            frame = frame.cast({pl.selectors.integer(): pl.Float64})
            return frame.select(self._expression.cast(pl.Float64)).to_series().to_numpy(writable=True)
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            raise StitchError(f"{self._title} cannot be computed: {str(error).partition('\n')[0]}") from error

    def is_term(self, column: str, table: pl.DataFrame) -> bool:
        """Whether the result is a multiple of that column, plus something that does not depend on it."""
        if not table[column].dtype.is_numeric():
            return False
        moved = [self(table.with_columns(pl.col(column) + shift)) for shift in (-1000.0, 0.0, 1000.0)]
        slopes = np.diff(moved, axis=0)
        slopes = slopes[:, np.isfinite(slopes).all(axis=0)]
        return bool(slopes.size and slopes[0, 0] and np.allclose(slopes, slopes[0, 0], rtol=1e-3, atol=0))

    def _check_tokens(self, columns: Sequence[str]) -> None:
        tokens = [token.lower() for token in TOKEN.findall(self.text[: 100 * MOST_TOKENS])]
        depths = accumulate((token in ("(", "[", "case")) - (token in (")", "]", "end")) for token in tokens)
        if max(len(tokens), len(self.text) / 100) > MOST_TOKENS or max(depths, default=0) > MOST_NESTED:
            raise StitchError(
                f"{self._title} is too long. The limits are {MOST_TOKENS:,} names, numbers and signs, and "
                f"{MOST_NESTED} brackets inside one another. Compute it as a column."
            )
        if stray := TOKEN.sub("", self.text).strip():
            raise self._mistake(f"{stray[0]!r} cannot stand there", columns)
        self.reads_other_rows = any(word in OTHER_ROWS and after == "(" for word, after in pairwise(tokens))
        if QUERY_WORDS & set(tokens) or ("(", "from") in pairwise(tokens):
            raise self._mistake("it may read the log's own columns, but not hold a query", columns)

    def _is_whole(self) -> bool:
        """SQL takes a word after the end as a name for the result, except inside brackets."""
        try:
            pl.sql_expr(f"({self.text})")
        except pl.exceptions.PolarsError:
            return False
        return True

    def _unquoted(self, columns: Sequence[str]) -> list[str]:
        return [
            name
            for name in columns
            if name.casefold() in self.text.casefold()
            and (not name.isidentifier() or name.lower() in QUERY_WORDS)
            and f'"{name}"' not in self.text
        ]

    def _mistake(self, cause: str, columns: Sequence[str]) -> StitchError:
        bare = self._unquoted(columns)
        mend = f'Put double quotes around the name: "{max(bare, key=len)}".' if bare else ""
        return StitchError(
            f'{self._title} is neither a column nor a SQL expression such as -abs("gap (m)" - 30) - '
            f"power(accel, 2): {cause}. {mend or choices(self.text[:200], columns)}"
        )


def names_column(text: str, columns: Sequence[str]) -> bool:
    """Names are compared without their hyphens, but "-cost" and "gain - cost" are sums."""
    if text in columns:
        return True
    folded = set(map(fold, columns))
    is_sum = "-" in text and all(not fold(term) or fold(term) in folded for term in text.split("-"))
    return fold(text) in folded and not is_sum


def compute(formula: Formula, table: Any, rows: int) -> NDArray[np.float64]:
    if isinstance(formula, Expression):
        values = formula(table)
        values = np.repeat(values, rows) if values.size == 1 else values
    else:
        try:
            result = formula(table)
            result = table.select(result) if isinstance(result, pl.Expr) else result
            values = np.asarray(result, dtype=np.float64)
        except Exception as error:
            raise StitchError(
                f"The reward could not be computed from whole columns: {type(error).__name__}: {error}"
            ) from error
    if values.size != rows:
        raise StitchError(
            f"The reward must have one value for each of the {rows:,} rows, not shape {values.shape}."
        )
    return values.ravel()
