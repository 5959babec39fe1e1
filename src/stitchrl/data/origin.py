"""Where a dataset's steps came from, and what was noticed on the way."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Finding:
    """A note tells how the log was read, a warning deserves a look, and an error stops training."""

    kind: str
    message: str
    severity: Literal["note", "warning", "error"] = "warning"


class Source(NamedTuple):
    name: str
    unit: str = "row"  # "line" in a text file
    start: int = 0  # where its numbers begin among those of all sources


@dataclass(frozen=True)
class Places:
    """The file and the line or row of each of N steps."""

    sources: tuple[Source, ...]
    numbers: NDArray[np.int64]  # [N]

    @classmethod
    def count(cls, name: str, rows: int) -> Self:
        """The rows of an array, numbered from 0 as NumPy does."""
        return cls((Source(name),), np.arange(rows))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        sources, numbers, start = list[Source](), [], 0
        for part in parts:
            sources += [source._replace(start=source.start + start) for source in part.sources]
            numbers.append(part.numbers + start)
            start += max(int(part.numbers.max(initial=0)), part.sources[-1].start) + 1
        return cls(tuple(sources), np.concatenate(numbers))

    @property
    def name(self) -> str:
        others = len(self.sources) - 1
        return self.sources[0].name + (f" and {others:,} more" if others else "")

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, numbers=self.numbers[rows])

    def __call__(self, *rows: int | np.integer[Any]) -> str:
        """Such as "drives.csv, line 18" or "drives.csv, line 18, line 20"."""
        words: list[str] = []
        for number in self.numbers[np.array(rows)]:
            source = next(source for source in reversed(self.sources) if source.start <= number)
            words += [source.name] * (source.name not in words) + [f"{source.unit} {number - source.start}"]
        return ", ".join(words)


@dataclass(frozen=True)
class Origin:
    places: Places
    format: str = "arrays"
    columns: dict[str, str] = field(default_factory=dict)  # how each was read
    other_rows: dict[str, int] = field(default_factory=dict)  # the rows that are not steps, by reason
    findings: tuple[Finding, ...] = ()
    allowed: frozenset[str] = frozenset()  # the kinds of error that the user has accepted


def count(number: int | np.integer[Any], noun: str) -> str:
    """Such as "1 row" and "1,200 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
