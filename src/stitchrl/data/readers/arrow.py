"""Parquet and Arrow files, as tables and as Minari's episodes."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import polars as pl

from stitchrl.data.readers.memory import Budget


def recognises(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(6).startswith((b"PAR1", b"ARROW1"))


def read_frame(path: Path, budget: Budget | None = None) -> pl.DataFrame:
    with path.open("rb") as file:
        scan = pl.scan_parquet if file.read(4) == b"PAR1" else pl.scan_ipc
    table = scan(path, glob=False, hive_partitioning=False)
    (budget or Budget(path)).take(8 * len(table.collect_schema()) * table.select(pl.len()).collect().item())
    return table.collect()


def minari_reader(folder: Path) -> Callable[[int, tuple[str | int, ...]], Any]:
    """A reader keeps the episodes that it has read."""
    budget = Budget(folder)

    @cache
    def frame(episode: int) -> pl.DataFrame:
        parts = sorted((folder / str(episode)).glob("part-*"), key=lambda part: (len(part.name), part.name))
        return pl.concat([read_frame(part, budget) for part in parts])

    def read(episode: int, key: tuple[str | int, ...]) -> Any:
        values = frame(episode).to_struct()
        for name in map(str, key):
            if key[0] == "infos" and name not in values.struct.fields:
                return None
            values = values.struct.field(name)
        if values.dtype == pl.List:
            values = values.list.to_array(len(values[0]))
        # The last row is only there for the final observation and its infos.
        return (values if key[0] in ("observations", "infos") else values[:-1]).to_numpy()

    return read
