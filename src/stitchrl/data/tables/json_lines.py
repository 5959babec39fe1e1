"""JSON Lines, and a JSON array of records."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from stitchrl.data.options import Options
from stitchrl.data.readers.memory import Budget
from stitchrl.data.tables import rllib
from stitchrl.data.tables.table import Table, of_frame, open_text
from stitchrl.errors import StitchError


def recognises(path: Path, options: Options) -> bool:
    with open_text(path, options.encoding) as file:
        return re.search(r'^\s*(\[\s*)?\{\s*"', file.read(1000), re.MULTILINE) is not None


def open_table(path: Path, options: Options) -> Table:
    Budget(path).take(3 * path.stat().st_size)
    with open_text(path, options.encoding) as file:
        lines = {number: line for number, line in enumerate(file, start=1) if not line.isspace()}
    if next(iter(lines.values())).lstrip().startswith("["):
        return of_frame(_frame(json.loads("".join(lines.values()))), str(path), "JSON")
    if rllib.is_batch(next(_records(lines, path))):
        frame, numbers = rllib.join_batches(zip(lines, _records(lines, path), strict=True), str(path))
        return of_frame(frame, str(path), "RLlib JSON", numbers)
    try:
        frame = pl.read_ndjson("".join(lines.values()).encode(), infer_schema_length=None)
    except pl.exceptions.PolarsError:  # Python's parser takes NaN, and names the line that is at fault
        frame = _frame(list(_records(lines, path)))
    return of_frame(frame, str(path), "JSON Lines", np.fromiter(lines, dtype=np.int64))


def _records(lines: dict[int, str], path: Path) -> Iterator[dict[str, Any]]:
    for number, line in lines.items():
        try:
            yield {**json.loads(line)}
        except (json.JSONDecodeError, TypeError) as error:
            raise StitchError(
                f"{path}, line {number} is not one whole JSON object. The file may be cut short; "
                "JSON Lines has one object on each line."
            ) from error


def _frame(records: list[dict[str, Any]]) -> pl.DataFrame:
    return pl.from_dicts(records, infer_schema_length=None, strict=False)
