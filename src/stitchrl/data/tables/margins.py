"""Rows that are no steps: empty ones, repeated headers, totals and footnotes."""

import re

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stitchrl.data.origin import Finding
from stitchrl.data.tables import cells
from stitchrl.data.tables.table import RowBlock, Table

TOTALS = re.compile(r"(?i)((grand )?totals?|sum|summe|gesamt|average|mean|min(imum)?|max(imum)?):?")
MOST_FOOTNOTES = 10


def trim(block: RowBlock, table: Table) -> RowBlock:
    """Without such rows, which are counted in the table."""
    for reason, find in (("empty", _empty), ("of headers", _headers), ("of totals or notes", _footnotes)):
        if block.frame.height and (spare := find(block.frame)).any():
            table.other_rows[reason] += int(spare.sum())
            if reason != "empty":
                message = f"{table.places(block.numbers)(spare.argmax())} is a row {reason}, not a step."
                table.findings.append(Finding("other_rows", message, "note"))
            block = RowBlock(block.frame.filter(~spare), block.numbers[~spare])
    return block


def _empty(frame: pl.DataFrame) -> NDArray[np.bool_]:
    empty = np.ones(frame.height, dtype=bool)
    for column in sorted(frame, key=lambda column: column.dtype == pl.String):  # numbers tell the fastest
        empty &= (cells.text(column) if column.dtype == pl.String else column).is_null().to_numpy()
        if not empty.any():
            break
    return empty


def _headers(frame: pl.DataFrame) -> NDArray[np.bool_]:
    """As where files were joined end to end."""
    if set(frame.dtypes) != {pl.String}:
        return np.zeros(1, dtype=bool)
    named = [name for name in frame.columns if not name.startswith("Unnamed: ")][-2:]
    return np.all([cells.text(frame[name]).eq_missing(name).to_numpy() for name in named], axis=0)


def _footnotes(frame: pl.DataFrame) -> NDArray[np.bool_]:
    """The last rows, if they start with a word that no other row does, and are totals or have nothing else."""
    spare, first = np.zeros(frame.height, dtype=bool), frame[:, 0]
    if first.dtype != pl.String or frame.width < 3:
        return spare
    for row in range(frame.height - 1, max(1, frame.height - 1 - MOST_FOOTNOTES), -1):
        word, *rest = ("" if cell is None else str(cell).strip() for cell in frame.row(row))
        is_note = not any(rest) and re.search(r"[^\W\d]{3}|`", word) and not re.match(r"[\d\s:./+-]{8}", word)
        if not (is_note or TOTALS.fullmatch(word)) or (first == first[row]).sum() > 1:
            break
        spare[row] = True
    return spare
