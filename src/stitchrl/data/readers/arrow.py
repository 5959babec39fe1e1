"""Parquet and Arrow files: as tables, with a row for each episode, and as Minari's episodes."""

import io
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stitchrl.data.options import Options
from stitchrl.data.readers.layouts import named
from stitchrl.data.readers.memory import Budget
from stitchrl.data.readers.stored import StoredArray
from stitchrl.errors import StitchError

PARQUET, STREAM = b"PAR1", b"\xff\xff\xff\xff"
MARKS = (PARQUET, b"ARROW1", STREAM)


def recognises(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(6).startswith(MARKS)


def scan(path: Path, rows: int | None = None) -> pl.LazyFrame:
    with path.open("rb") as file:
        start = file.read(4)
    if start == STREAM:
        Budget(path).take(path.stat().st_size)
        return pl.read_ipc_stream(path, n_rows=rows).lazy()
    table = (pl.scan_parquet if start == PARQUET else pl.scan_ipc)(path, glob=False, hive_partitioning=False)
    try:
        table.collect_schema()
    except pl.exceptions.ComputeError as error:
        if start != PARQUET or "InvalidUtf8" not in str(error):
            raise
        # Some releases of Ray pickle a tensor's shape into Arrow's schema. Parquet's own schema is enough.
        Budget(path).take(2 * path.stat().st_size)
        table = pl.scan_parquet(
            io.BytesIO(b"ARROW:unread".join(path.read_bytes().rsplit(b"ARROW:schema", 1)))
        )
    return table.slice(0, rows)


def read_frame(path: Path, budget: Budget | None = None) -> pl.DataFrame:
    table = scan(path)
    (budget or Budget(path)).take(8 * len(table.collect_schema()) * table.select(pl.len()).collect().item())
    return _without_extensions(table.collect())


def has_episode_rows(path: Path, options: Options) -> bool:
    """Whether a row holds a whole episode, as in imitation's datasets."""
    table = scan(path, rows=100)
    schema = table.collect_schema()
    seen, actions, rewards = (
        named(role, schema, options)[:1] for role in ("observations", "actions", "reward")
    )
    if not (seen and actions and all(schema[name] in (pl.List, pl.Array) for name in actions + rewards)):
        return False
    head = _without_extensions(table.select(*dict.fromkeys(seen + actions + rewards)).collect())
    if rewards:
        return any(cell is not None and len(cell) > 1 for cell in head[rewards[0]])
    is_nested = getattr(head[seen[0]].dtype, "inner", None) in (pl.List, pl.Array)
    return "acts" in schema or (
        is_nested
        and not named("episode", schema, options)
        and len({len(cell) for cell in head[actions[0]]}) > 1
    )


def read_episodes(path: Path) -> list[dict[str, Any]]:
    def cells(column: pl.Series) -> list[Any]:
        if column.dtype == pl.Struct:
            fields = {name: cells(column.struct.field(name)) for name in column.struct.fields}
            return [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]
        return [steps(cell, column.name) if isinstance(cell, pl.Series) else cell for cell in column]

    def steps(cell: pl.Series, name: str) -> Any:
        if cell.dtype == pl.Struct:
            return {field: steps(cell.struct.field(field), field) for field in cell.struct.fields}
        return StoredArray((len(cell),), np.dtype(np.float32), partial(_to_numpy, cell, f"{path}: {name!r}"))

    return cells(read_frame(path).to_struct())


def minari_infos(episode: Path) -> list[str]:
    infos = scan(min(episode.glob("part-*"))).collect_schema().get("infos")
    return [field.name for field in getattr(infos, "fields", ())]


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
        # The last row is only there for the final observation and its infos.
        return _to_numpy(
            values if key[0] in ("observations", "infos") else values[:-1], f"{folder}: {key[0]!r}"
        )

    return read


def _to_numpy(column: pl.Series, what: str) -> NDArray[Any]:
    shape = [len(column)]
    while column.dtype == pl.List and len(column):
        if (sizes := column.list.len()).n_unique() > 1 or not sizes[0]:
            raise StitchError(f"{what} must hold the same number of values at each step.")
        shape.append(sizes[0])
        column = column.explode()
    array = column.to_numpy()
    return array.reshape(*shape, *array.shape[1:])


def _without_extensions(frame: pl.DataFrame) -> pl.DataFrame:
    """Tensor columns, such as Ray's, as plain lists. Their metadata, which may be a pickle, is never opened."""

    def plain(column: pl.Series) -> pl.Series:
        is_extension = isinstance(column.dtype, pl.BaseExtension)
        column = column.ext.storage() if is_extension else column
        if column.dtype != pl.Struct or not column.struct.fields:
            return column
        if is_extension and column.struct.fields == ["data", "shape"]:  # a tensor whose shape may vary
            return column.struct.field("data").alias(column.name)
        return _without_extensions(column.struct.unnest()).to_struct(column.name)

    return frame.with_columns(plain(column) for column in frame if "Extension(" in repr(column.dtype))
