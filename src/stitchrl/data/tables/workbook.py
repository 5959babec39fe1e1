"""Excel and OpenDocument workbooks."""

import logging

import fastexcel
import numpy as np

from stitchrl.data.options import Options
from stitchrl.data.origin import Finding
from stitchrl.data.tables import delimited, header
from stitchrl.data.tables.table import SAMPLE_ROWS, Table, of_frame
from stitchrl.errors import StitchError, choices
from stitchrl.spaces import fold

logging.getLogger("fastexcel").addHandler(logging.NullHandler())  # or it reports each empty column


def open_tables(content: bytes, name: str, options: Options) -> list[Table]:
    """The sheet that the user names. Otherwise the one with the most cells, and all with its columns."""
    book = fastexcel.read_excel(content)
    sheets = [
        sheet for sheet in book.sheet_names if options.sheet is None or fold(sheet) == fold(options.sheet)
    ]
    if options.sheet is not None and not sheets:
        raise StitchError(
            f"{name} has no sheet {options.sheet!r}. {choices(options.sheet, book.sheet_names)}"
        )
    titles = {sheet: name if len(book.sheet_names) == 1 else f"{name}, sheet {sheet!r}" for sheet in sheets}
    found, sizes, mistakes = {}, {}, []
    for sheet in sheets:
        head = book.load_sheet(sheet, header_row=None, skip_rows=0, n_rows=SAMPLE_ROWS, dtypes="string")
        rows = enumerate(head.to_polars().fill_null("").iter_rows(), start=1) if head.width else ()
        try:
            if top := header.find([header.TextRow(n, n, list(row)) for n, row in rows], titles[sheet], "row"):
                found[sheet], sizes[sheet] = top, head.total_height * head.width
        except StitchError as error:  # a cover sheet must not stop the others
            mistakes.append(error)
    if not found:
        raise (
            mistakes[0] if mistakes else StitchError(f"{name} has no sheet with a header above its columns.")
        )
    wanted = set(found[max(sizes, key=sizes.__getitem__)].names)
    used = {sheet: top for sheet, top in found.items() if set(top.names) == wanted}
    tables = [_read(book, sheet, titles[sheet], top, options) for sheet, top in used.items()]
    if unused := [sheet for sheet in sheets if sheet not in used]:
        message = f"These sheets of {name} are not read: {', '.join(unused)}. Choose another with --sheet."
        tables[0].findings.append(Finding("skipped_sheets", message))
    return tables


def _read(
    book: fastexcel.ExcelReader, sheet: str, title: str, top: header.TableHead, options: Options
) -> Table:
    frame = book.load_sheet(sheet, header_row=None, skip_rows=top.end, schema_sample_rows=None).to_polars()
    frame = frame.rename(dict(zip(frame.columns, top.names, strict=False)))
    numbers = top.end + 1 + np.arange(frame.height)
    table = of_frame(frame, title, "Excel", numbers)
    table.decimal = options.decimal or delimited.decimal_mark(
        table, numbers[:SAMPLE_ROWS].tolist()
    )  # of text
    return top.annotate(table)
