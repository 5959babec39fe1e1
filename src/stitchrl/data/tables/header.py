"""Finding the header among a text table's or a sheet's first rows."""

import re
from collections import Counter
from dataclasses import dataclass
from statistics import mode
from typing import NamedTuple

from stitchrl.data.origin import Finding
from stitchrl.data.tables import cells
from stitchrl.data.tables.table import Table, tidy_names
from stitchrl.errors import StitchError

NUMBER = re.compile(r"\s*[-+−]?[\d.,]*\d([eE][-+]?\d+)?\s*")
MOST_UNIT_ROWS = 3


class TextRow(NamedTuple):
    line: int  # its first
    end: int  # its last
    cells: list[str]

    @property
    def width(self) -> int:
        """Without the empty cells at the end."""
        return next((size for size in range(len(self.cells), 0, -1) if self.cells[size - 1].strip()), 0)

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


@dataclass
class TableHead:
    names: list[str]
    repeated: dict[str, str]
    end: int  # the last line above the values
    units: list[TextRow]
    body: list[TextRow]

    def annotate(self, table: Table) -> Table:
        table.repeated = self.repeated
        if self.units:
            table.other_rows["of units"] = len(self.units)
            place = f"{table.name}, {table.unit} {self.units[0].line}"
            table.findings.append(Finding("units_row", f"{place} holds units, not a step.", "note"))
        return table


def find(records: list[TextRow], source: str, unit: str) -> TableHead | None:
    """Titles and comments above it are skipped, and rows of units below it. None if there is no table."""
    records = [record for record in records if record.width]
    widths = [record.width for record in records]
    if not records or (width := mode(reversed(widths))) < 2:
        return None
    # One name may be missing, as above the index that pandas writes.
    index = next(
        index
        for index, record in enumerate(records)
        if widths[index] >= width
        and (index == len(records) - 1 or record.filled >= min(width - 1, records[index + 1].filled))
    )
    usual = mode(len(record.cells) for record in reversed(records))
    while index + 2 < len(records) and _is_above(records[index], records[index + 1], usual):
        index += 1
    header, body = records[index], records[index + 1 :]
    if sum(bool(NUMBER.fullmatch(cell)) for cell in header.cells) > header.filled - 2:
        mend = " If commas are also the decimal mark, save the table with semicolons between the cells."
        raise StitchError(
            f"{source}, {unit} {header.line}: there are {width} values, but no header above with a name for "
            f"each. Add one.{mend if unit == 'line' else ''}"
        )
    header.cells[0] = header.cells[0].removeprefix("# ")  # as numpy.savetxt writes it
    units = 0
    while units < min(MOST_UNIT_ROWS, len(body)) and _holds_units(body[units], body[units + 1 : 50]):
        units += 1
    return TableHead(*tidy_names(header.cells), records[index + units].end, body[:units], body[units:])


def _is_above(row: TextRow, below: TextRow, usual: int) -> bool:
    """A comment, or a title with more cells than the table has, above a row that may be the header."""
    is_comment = re.match(r"#\w", row.cells[0]) is not None
    is_title = len(row.cells) > len(below.cells) == usual and below.filled == usual
    has_values = any(NUMBER.fullmatch(cell) or re.search(cells.TIMESTAMP, cell) for cell in below.cells)
    return (is_comment or is_title) and not has_values


def _holds_units(record: TextRow, below: list[TextRow]) -> bool:
    """It has no number, time or status text, and has words where the rows below have numbers."""
    own = [cell.strip() for cell in record.cells]
    if any(NUMBER.fullmatch(c) or re.search(cells.TIMESTAMP, c) or re.search(cells.STATUS, c) for c in own):
        return False
    measured = Counter(
        index
        for row in below
        for index, cell in enumerate(row.cells)
        if NUMBER.fullmatch(cell) or re.search(cells.TIMESTAMP, cell)
    )
    words = [index for index, cell in enumerate(own) if cell.lower() not in cells.MISSING]
    return any(measured[index] > len(below) / 2 for index in words) if words else "-" in own
