"""What every kind of table is opened as."""

import gzip
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stitchrl.errors import StitchError

SAMPLE_ROWS = 1000
BLOCK_SIZE = 1 << 21  # characters


class Block(NamedTuple):
    frame: pl.DataFrame
    numbers: NDArray[np.int64]  # each row's line or row number


@dataclass
class Table:
    """Rows come in blocks, so that a large file is never in memory as text or as float64."""

    name: str
    format: str
    sample: pl.DataFrame  # the first rows, from which each column's kind is decided
    blocks: Callable[[Collection[str]], Iterator[Block]]  # given the columns that should hold floats
    unit: str = "row"
    decimal: str = "."


def of_frame(frame: pl.DataFrame, name: str, format: str, lines: NDArray[Any] | None = None) -> Table:
    while structs := [column for column, dtype in frame.schema.items() if dtype == pl.Struct]:
        frame = frame.unnest(structs, separator="/")
    frame = frame.rename(dict(zip(frame.columns, tidy_names(frame.columns, name), strict=True)))
    numbers = np.arange(frame.height) if lines is None else lines

    def blocks(_: Collection[str]) -> Iterator[Block]:
        for start in range(0, frame.height, 50_000):
            yield Block(frame.slice(start, 50_000), numbers[start : start + 50_000])

    return Table(name, format, frame.head(SAMPLE_ROWS), blocks, "row" if lines is None else "line")


def tidy_names(header: list[str], source: str) -> list[str]:
    names = [" ".join(name.split()) or f"Unnamed: {index}" for index, name in enumerate(header)]
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise StitchError(f"{source} has more than one column named {repeated[0]!r}. Rename one.")
    return names


def open_text(path: Path, encoding: str) -> IO[str]:
    with path.open("rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    return opener(path, "rt", encoding="utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding)
