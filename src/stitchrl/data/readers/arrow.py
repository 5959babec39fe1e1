"""Parquet and Arrow files, as tables and as Minari's episodes."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import polars as pl
from numpy.typing import NDArray

from stitchrl.data.memory import Budget


def recognises(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(6).startswith((b"PAR1", b"ARROW1"))


def read_frame(path: Path, budget: Budget | None = None) -> pl.DataFrame:
    table = _scan(path)
    (budget or Budget(path)).take(8 * len(table.collect_schema()) * table.select(pl.len()).collect().item())
    return table.collect()


def minari_reader(folder: Path) -> Callable[[int, tuple[str | int, ...]], Any]:
    budget = Budget(folder)

    @cache
    def frame(episode: int) -> pl.DataFrame:
        return pl.concat([read_frame(part, budget) for part in _parts(folder / str(episode))])

    def read(episode: int, key: tuple[str | int, ...]) -> Any:
        values = frame(episode).to_struct()
        for name in map(str, key):
            if key[0] == "infos" and name not in values.struct.fields:
                return None
            values = values.struct.field(name)
        # The last row is only there for the final observation.
        return _to_numpy(values if key[0] == "observations" else values[:-1])

    return read


class LazyColumn:
    """A column of a Minari episode, of which only the slices that are asked for are read."""

    def __init__(self, table: pl.LazyFrame, rows: int) -> None:
        self.table, self.rows = table, rows

    @staticmethod
    def find(folder: Path, name: str) -> "LazyColumn | None":
        table = pl.concat([_scan(part) for part in _parts(folder)])
        outer, _, inner = name.partition("/")
        kind = table.collect_schema().get(outer)
        if kind is None or (inner and not (isinstance(kind, pl.Struct) and inner in kind.to_schema())):
            return None
        rows = table.select(pl.len()).collect().item() - (outer not in ("observations", "infos"))
        return LazyColumn(table.select(pl.col(outer).struct.field(inner) if inner else outer), rows)

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, end, _ = rows.indices(self.rows)
        return _to_numpy(self.table.slice(start, end - start).collect().to_series())


def _scan(path: Path) -> pl.LazyFrame:
    with path.open("rb") as file:
        scan = pl.scan_parquet if file.read(4) == b"PAR1" else pl.scan_ipc
    return scan(path, glob=False, hive_partitioning=False)


def _parts(folder: Path) -> list[Path]:
    return sorted(folder.glob("part-*"), key=lambda part: (len(part.name), part.name))


def _to_numpy(values: pl.Series) -> NDArray[Any]:
    return (values.list.to_array(len(values[0])) if values.dtype == pl.List else values).to_numpy()
