"""CSV and its relatives. Polars parses; this finds the separator and the decimal mark."""

import csv
import io
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import islice

import numpy as np
import polars as pl

from stitchrl.data.options import Options
from stitchrl.data.tables import header
from stitchrl.data.tables.header import TextRow
from stitchrl.data.tables.table import SAMPLE_ROWS, RowBlock, Table
from stitchrl.data.tables.text import TextFile
from stitchrl.errors import StitchError

BLOCK_SIZE = 1 << 22  # characters
SEPARATORS = "\t;|,"  # the comma loses a tie, because it also appears in numbers


def open_table(file: TextFile, options: Options) -> Table:
    with file.open() as lines:
        head = list(islice(iter(lambda: lines.readline(BLOCK_SIZE), ""), SAMPLE_ROWS))
        if sum(line.count("\0") for line in head[:10]) > 10:
            raise UnicodeError
    separator = max(SEPARATORS, key=lambda separator: _agreement(head[:200], separator, file.name))
    if not (top := header.find(list(_records(head, separator, file.name)), file.name, "line")):
        raise StitchError(
            f"{file.name} is not a log in a known format. As a table it would need a header, and columns "
            "that are separated by commas, semicolons, tabs or bars."
        )
    names = top.names

    def blocks(floats: Collection[str]) -> Iterator[RowBlock]:
        with file.open() as source:
            line = 1 + len([source.readline() for _ in range(top.end)])
            while text := source.read(BLOCK_SIZE):
                text += source.readline()
                if '"' in text and text.count('"') % 2:  # the block ends inside a quoted cell
                    text += source.read()
                data = (text if text.endswith("\n") else text + "\n").encode()
                lines = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
                frame = _parse(data, names, floats if table.decimal == "." else (), separator)
                if frame is not None and frame.height == lines:
                    yield RowBlock(frame, np.arange(line, line + lines))
                else:
                    records = list(_records(io.StringIO(text), separator, file.name, line))
                    yield _parse_slowly(records, names, file.name)
                line += lines

    # The last line of a full head may end inside a quoted cell.
    sample = _parse_slowly(top.body[: -1 if len(head) == SAMPLE_ROWS else None], names, file.name).frame
    table = Table(file.name, "CSV", sample, blocks, "line")
    table.decimal = options.decimal or decimal_mark(table, [record.line for record in top.body], separator)
    return top.annotate(table)


def decimal_mark(table: Table, lines: list[int], separator: str = "") -> str:
    """Refuses a table whose only marks could also group thousands."""
    texts = table.sample.select(pl.col(pl.String).str.strip_chars())
    if texts.is_empty():
        return "."
    cells = pl.concat(texts.get_columns())  # [columns * rows]
    for mark, other in ((",", "."), (".", ",")):
        marked = cells.str.contains(
            rf"^[-+−]?\p{{Sc}}?[\d\s{other}]*[{mark}]\d+([eE][-+]?\d+)?\s?[\p{{Sc}}%]?$"
        )
        unsure = cells.str.contains(rf"^[-+−]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$")
        if (marked & ~unsure).any():
            return mark
        # Three decimals are common. They are in doubt beside semicolons, or beside a plain 893.
        if unsure.any():
            column, row = divmod(unsure.arg_true()[0], texts.height)
            if mark == "," or separator == ";" or texts[:, column].str.contains(r"^\d{3}$").any():
                raise StitchError(
                    f"{table.name}, {table.unit} {lines[row]}: {texts.columns[column]!r} is "
                    f"{texts[row, column]!r}, where {mark!r} could be a decimal mark or group thousands. Pass "
                    f"--decimal {mark} for the first or --decimal {other} for the second."
                )
    return "."


def _records(lines: Iterable[str], separator: str, source: str, first: int = 1) -> Iterator[TextRow]:
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), first
    try:
        for cells in reader:
            yield TextRow(start, first + reader.line_num - 1, cells)
            start = first + reader.line_num
    except csv.Error as error:
        raise StitchError(
            f"{source}, line {start}: a quote is never closed, or a cell has more than "
            f"{csv.field_size_limit():,} characters. Save cells of that size as Parquet."
        ) from error


def _agreement(lines: list[str], separator: str, source: str) -> int:
    """How many of the lines it cuts into the same number of cells."""
    try:
        sizes = Counter(len(record.cells) for record in _records(lines, separator, source))
    except StitchError:  # the wrong separator makes one cell of a long line
        return -1
    return max((times for size, times in sizes.items() if size > 1), default=0)


def _parse(data: bytes, names: list[str], floats: Collection[str], separator: str) -> pl.DataFrame | None:
    """Numbers are parsed at once if they are all plain. Otherwise they stay text, for `cells` to clean."""
    schema = {name: pl.Float64 if name in floats else pl.String for name in names}
    if b'"' in data and f'{separator} "'.encode() in data:  # Polars takes a padded quote for text
        return None
    try:
        return pl.read_csv(data, has_header=False, separator=separator, schema=schema)
    except pl.exceptions.PolarsError:
        return _parse(data, names, (), separator) if floats else None


def _parse_slowly(records: list[TextRow], names: list[str], source: str) -> RowBlock:
    """For rows that are ragged or span lines, where the line numbers have to be followed one by one."""
    for record in records:
        if len(record.cells) > len(names) and record.width > len(names):
            raise StitchError(
                f"{source}, line {record.line}: there are {record.width} cells, but the header has "
                f"{len(names)}. Put quotes around a cell that contains the separator."
            )
    rows = [(record.cells + [""] * len(names))[: len(names)] for record in records]
    frame = pl.DataFrame(rows, schema=dict.fromkeys(names, pl.String), orient="row")
    return RowBlock(frame, np.array([record.line for record in records], dtype=np.int64))
