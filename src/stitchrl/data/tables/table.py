"""What every kind of table is opened as."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stitchrl.data.origin import Finding, Places, Source

SAMPLE_ROWS = 1000
BLOCK_ROWS = 50_000


class RowBlock(NamedTuple):
    frame: pl.DataFrame
    numbers: NDArray[np.int64]  # each row's line or row number


@dataclass
class Table:
    """Rows come in blocks, so that a large file is never in memory as text or as float64."""

    name: str
    format: str
    sample: pl.DataFrame  # the first rows, from which each column's kind is decided
    blocks: Callable[[Collection[str]], Iterator[RowBlock]]  # given the columns that should hold floats
    unit: str = "row"
    decimal: str = "."
    repeated: dict[str, str] = field(default_factory=dict)  # the header's word for columns that share one
    findings: list[Finding] = field(default_factory=list)
    other_rows: Counter[str] = field(default_factory=Counter)
    sources: tuple[Source, ...] = ()  # of a table that was made from several

    def places(self, numbers: NDArray[Any]) -> Places:
        return Places(self.sources or (Source(self.name, self.unit),), numbers)


def of_frame(
    frame: pl.DataFrame, name: str, format: str, numbers: NDArray[Any] | None = None, unit: str = "row"
) -> Table:
    while structs := [column for column, dtype in frame.schema.items() if dtype == pl.Struct]:
        frame = frame.unnest(structs, separator="/")
    names, repeated = tidy_names(frame.columns)
    frame = frame.rename(dict(zip(frame.columns, names, strict=True)))
    rows = np.arange(frame.height) if numbers is None else numbers

    def blocks(_: Collection[str]) -> Iterator[RowBlock]:
        for start in range(0, frame.height, BLOCK_ROWS):
            yield RowBlock(frame.slice(start, BLOCK_ROWS), rows[start : start + BLOCK_ROWS])

    return Table(name, format, frame.head(SAMPLE_ROWS), blocks, unit, repeated=repeated)


def tidy_names(header: list[str]) -> tuple[list[str], dict[str, str]]:
    """A name of its own for each column, and the header's word for those that share one."""
    words = [" ".join(name.split()) or f"Unnamed: {index}" for index, name in enumerate(header)]
    words = [re.sub(r"^(\*|\^.*\$)$", r"(\1)", word) for word in words]  # which Polars takes for patterns
    times, seen, names = Counter(words), Counter[str](), []
    for word in words:
        seen[word] += 1
        names.append(word if seen[word] == 1 else f"{word} #{seen[word]}")
    return names, {name: word for name, word in zip(names, words, strict=True) if times[word] > 1}
