"""CSV and its relatives. Polars parses; this finds the header, the separator and the decimal mark."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import numpy as np
import polars as pl

from stitchrl.data.options import Options
from stitchrl.data.tables.table import BLOCK_SIZE, SAMPLE_ROWS, Block, Table, open_text, tidy_names
from stitchrl.errors import StitchError

SEPARATORS = "\t;|,"  # the comma loses a tie, because it also appears in numbers
NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")
COMMA_NUMBER = re.compile(r"\s*[-+−]?[\d. \xa0\u202f]*,\d+([eE][-+]?\d+)?\s*")
THOUSANDS = re.compile(r"\s*[-+−]?[1-9]\d{0,2},\d{3}\s*")


class Record(NamedTuple):
    line: int  # its first
    end: int  # its last
    cells: list[str]


def open_table(path: Path, options: Options) -> Table:
    with open_text(path, options.encoding) as file:
        head = list(islice(iter(lambda: file.readline(BLOCK_SIZE), ""), SAMPLE_ROWS))
    if any("\0" in line for line in head[:10]):
        raise UnicodeError
    separator, header, body = _layout(head, path)
    names = tidy_names(header.cells, str(path))
    decimal = options.decimal or _decimal_mark(body, names, path)

    def blocks(floats: Collection[str]) -> Iterator[Block]:
        with open_text(path, options.encoding) as file:
            line = 1 + len([file.readline() for _ in range(header.end)])
            while text := file.read(BLOCK_SIZE):
                text += file.readline()
                if '"' in text and text.count('"') % 2:  # the block ends inside a quoted cell
                    text += file.read()
                data = (text if text.endswith("\n") else text + "\n").encode()
                lines = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
                frame = _parse(data, names, floats if decimal == "." else (), separator)
                if frame is not None and frame.height == lines:
                    yield Block(frame, np.arange(line, line + lines))
                else:
                    yield _parse_slowly(list(_records(io.StringIO(text), separator, line)), names, path)
                line += lines

    return Table(
        str(path), "CSV", _parse_slowly(body[:-1] or body, names, path).frame, blocks, "line", decimal
    )


def _records(lines: Iterable[str], separator: str, first: int = 1) -> Iterator[Record]:
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), first
    for cells in reader:
        yield Record(start, first + reader.line_num - 1, cells)
        start = first + reader.line_num


def _layout(head: list[str], path: Path) -> tuple[str, Record, list[Record]]:
    """The separator, the header and the records below it. Titles and comments above it are skipped."""
    separator = max(SEPARATORS, key=lambda separator: _agreement(head[:200], separator))
    records = [record for record in _records(head, separator) if _width(record)]
    widths = [_width(record) for record in records]
    if not records or (width := mode(reversed(widths))) < 2:
        raise StitchError(
            f"{path} is not a log in a known format. As a table it would need a header, and columns that are "
            "separated by commas, semicolons, tabs or bars."
        )
    # One name may be missing, as above the index that pandas writes.
    index = next(
        index
        for index, record in enumerate(records)
        if widths[index] >= width
        and (index == len(records) - 1 or _filled(record) >= min(width - 1, _filled(records[index + 1])))
    )
    header = records[index]
    if sum(bool(NUMBER.fullmatch(cell)) for cell in header.cells) > _filled(header) - 2:
        raise StitchError(
            f"{path}, line {header.line}: there are {width} values, but no header above with a name for "
            "each. Add one. If commas are also the decimal mark, save the table with semicolons between "
            "the cells."
        )
    header.cells[0] = header.cells[0].removeprefix("# ")  # as numpy.savetxt writes it
    return separator, header, records[index + 1 :]


def _agreement(lines: list[str], separator: str) -> int:
    """How many of the lines it cuts into the same number of cells."""
    sizes = Counter(len(record.cells) for record in _records(lines, separator) if len(record.cells) > 1)
    return max(sizes.values(), default=0)


def _width(record: Record) -> int:
    """Without the empty cells at the end."""
    return next((size for size in range(len(record.cells), 0, -1) if record.cells[size - 1].strip()), 0)


def _filled(record: Record) -> int:
    return sum(bool(cell.strip()) for cell in record.cells)


def _decimal_mark(body: list[Record], names: list[str], path: Path) -> str:
    commas = [
        (record.line, name, cell)
        for record in body
        for name, cell in zip(names, record.cells, strict=False)
        if "," in cell and COMMA_NUMBER.fullmatch(cell)
    ]
    if commas and all(THOUSANDS.fullmatch(cell) for *_, cell in commas):
        line, name, cell = commas[0]
        raise StitchError(
            f"{path}, line {line}: {name!r} is {cell.strip()!r}, where the comma could be a decimal mark or "
            "group thousands. Pass --decimal , for the first or --decimal . for the second."
        )
    return "," if commas else "."


def _parse(data: bytes, names: list[str], floats: Collection[str], separator: str) -> pl.DataFrame | None:
    """Numbers are parsed at once if they are all plain. Otherwise they stay text, for `cells` to clean."""
    schema = {name: pl.Float64 if name in floats else pl.String for name in names}
    if b'"' in data and f'{separator} "'.encode() in data:  # Polars takes a padded quote for text
        return None
    try:
        return pl.read_csv(data, has_header=False, separator=separator, schema=schema)
    except pl.exceptions.PolarsError:
        return _parse(data, names, (), separator) if floats else None


def _parse_slowly(records: list[Record], names: list[str], path: Path) -> Block:
    """For rows that are ragged or span lines, where the line numbers have to be followed one by one."""
    for record in records:
        if len(record.cells) > len(names) and _width(record) > len(names):
            raise StitchError(
                f"{path}, line {record.line}: there are {_width(record)} cells, but the header has "
                f"{len(names)}. Put quotes around a cell that contains the separator."
            )
    rows = [(record.cells + [""] * len(names))[: len(names)] for record in records]
    frame = pl.DataFrame(rows, schema=dict.fromkeys(names, pl.String), orient="row")
    return Block(frame, np.array([record.line for record in records], dtype=np.int64))
