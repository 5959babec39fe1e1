"""JSON Lines, and a JSON array of records."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from stitchrl.data.options import Options
from stitchrl.data.readers.memory import Budget
from stitchrl.data.tables import rllib
from stitchrl.data.tables.table import Table, of_frame
from stitchrl.data.tables.text import TextFile
from stitchrl.errors import StitchError

MOST_NESTED = 32
NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"\n'))


def recognises(file: TextFile) -> bool:
    with file.open() as text:
        return re.search(r'^\s*(\[\s*)?\{\s*"', text.read(1000), re.MULTILINE) is not None


def open_table(file: TextFile, options: Options) -> Table:
    budget, pieces, name = Budget(file.name), [], file.name
    with file.open() as source:
        while piece := source.readlines(1 << 22):
            budget.take(3 * sum(map(len, piece)))
            pieces += piece
    _check_nesting("".join(pieces).encode(), name)
    lines = {number: line for number, line in enumerate(pieces, start=1) if not line.isspace()}
    if next(iter(lines.values())).lstrip().startswith("["):
        return of_frame(_frame(_array(pieces, name), name), name, "JSON")
    if rllib.is_batch(next(_records(lines, name))):
        frame, numbers = rllib.join_batches(zip(lines, _records(lines, name), strict=True), name)
        return of_frame(frame, name, "RLlib JSON", numbers, "line")
    try:
        frame = pl.read_ndjson("".join(lines.values()).encode(), infer_schema_length=None)
    except pl.exceptions.PolarsError:  # Python's parser takes NaN, and names the line that is at fault
        frame = _frame(list(_records(lines, name)), name)
    return of_frame(frame, name, "JSON Lines", np.fromiter(lines, dtype=np.int64), "line")


def _check_nesting(data: bytes, source: str) -> None:
    """Parsers recurse, and Polars' overflows its stack."""
    signs = np.frombuffer(
        data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, NOT_STRUCTURE), "S1"
    )
    quoted, line_ends = np.logical_xor.accumulate(signs == b'"'), signs == b"\n"
    if (broken := quoted & line_ends).any():
        raise _broken(source, line_ends[: broken.argmax()].sum() + 1)
    steps = np.isin(signs, [b"[", b"{"]).astype(np.int8) - np.isin(signs, [b"]", b"}"])
    depths = np.cumsum(steps * ~quoted, dtype=np.int32)
    if (deep := depths - np.minimum.accumulate(depths).clip(max=0) > MOST_NESTED).any():
        raise StitchError(
            f"{source}, line {line_ends[: deep.argmax()].sum() + 1}: lists and objects are nested more than "
            f"{MOST_NESTED} deep, which is the limit."
        )


def _array(lines: list[str], source: str) -> list[dict[str, Any]]:
    try:
        return [{**record} for record in json.loads("".join(lines))]
    except (json.JSONDecodeError, TypeError) as error:
        raise StitchError(f"{source} is not one whole JSON array of objects: {error}.") from error


def _records(lines: dict[int, str], source: str) -> Iterator[dict[str, Any]]:
    for number, line in lines.items():
        try:
            yield {**json.loads(line)}
        except (json.JSONDecodeError, TypeError) as error:
            raise _broken(source, number) from error


def _broken(source: str, line: Any) -> StitchError:
    return StitchError(
        f"{source}, line {line} is not one whole JSON object. The file may be cut short; JSON Lines has one "
        "object on each line."
    )


def _frame(records: list[dict[str, Any]], source: str) -> pl.DataFrame:
    try:
        return pl.from_dicts(records, infer_schema_length=None, strict=False)
    except pl.exceptions.PolarsError as error:
        shapes: dict[str, set[str]] = defaultdict(set)
        for name, cell in (item for record in records for item in record.items() if item[1] is not None):
            shapes[name].add(type(cell).__name__ if isinstance(cell, list | dict) else "value")
        name = next((repr(name) for name in shapes if len(shapes[name]) > 1), "a key")
        raise StitchError(
            f"{source}: {name} is not nested in the same way in every record. Give it one form throughout."
        ) from error
