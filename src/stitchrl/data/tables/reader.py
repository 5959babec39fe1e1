"""Tables by column name, from files or data frames."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stitchrl.data import roles
from stitchrl.data.damage import reading
from stitchrl.data.memory import Budget
from stitchrl.data.options import Options
from stitchrl.data.origin import Places, Source
from stitchrl.data.readers import arrow
from stitchrl.data.rows import FIELDS, Rows
from stitchrl.data.tables import cells, delimited, json_lines, order, plan, reward, rllib, timing
from stitchrl.data.tables.table import Block, Table, of_frame
from stitchrl.errors import StitchError
from stitchrl.spaces import Column, Observations, fold

SIDES = ("observations", "next_observations")
FLAGS = ("terminal", "timeout", "done")


def read_files(paths: Sequence[Path], options: Options) -> Rows:
    return _read((_open(path, options) for path in paths), options)


def read_frame(frame: Any, options: Options) -> Rows:
    """A pandas or Polars frame. A reward function is given the user's own."""
    with reading("The data frame"):
        frame = frame.collect() if isinstance(frame, pl.LazyFrame) else frame
        table = frame if isinstance(frame, pl.DataFrame) else _from_pandas(frame)
        if callable(options.reward):
            table = table.with_columns(reward=reward.compute(options.reward, frame, len(frame)))
            options = replace(options, reward="reward")
        return _read([of_frame(table, "the data frame", "data frame")], options)


def _open(path: Path, options: Options) -> Table:
    with reading(path):
        with path.open("rb") as file:
            if file.read(6).startswith(arrow.MAGIC):
                return of_frame(
                    rllib.unpack_cells(arrow.read_frame(path), str(path)), str(path), "Parquet or Arrow"
                )
        return (json_lines if json_lines.recognises(path, options) else delimited).open_table(path, options)


def _from_pandas(frame: Any) -> pl.DataFrame:
    """Column by column, because Polars' own conversion needs PyArrow."""
    frame = frame.reset_index(
        drop=not any(frame.index.names) or any(name in frame for name in frame.index.names)
    )
    columns = []
    for name, column in frame.items():
        values = column.to_numpy()
        if values.dtype == object:
            values = [
                None if empty else getattr(cell, "tolist", lambda cell=cell: cell)()
                for cell, empty in zip(values, column.isna(), strict=True)
            ]
        columns.append(pl.Series(str(name), values, strict=False))
    return pl.DataFrame(columns)


class _Store:
    """The parsed cells of all blocks so far."""

    def __init__(self, table: Table, options: Options) -> None:
        self.first, self.options, self.budget = table, options, Budget(table.name)
        parser = self._parser(table, np.arange(table.sample.height))
        self.plan = plan.make(table, options, parser)
        found, kinds = self.plan.roles, self.plan.kinds
        self.plain = [name for name in found["observations"] if kinds[name] == "numbers"]
        self.numeric = [name for name in self.plan.formula_columns if parser.all_numbers(table.sample[name])]
        # Plain observations are most of a table. They go straight into buffers that grow without a copy.
        self.matrices = {side: bytearray() for side in SIDES if side in found}
        self.pieces: dict[tuple[str, str], list[pl.Series]] = defaultdict(list)  # by role and column
        self.places: list[Places] = []
        self.empty_rows = 0

    def add(self, table: Table) -> None:
        found, kinds = self.plan.roles, self.plan.kinds
        spelling = {fold(name): name for name in self.first.sample.columns}
        names = {n: n if n in self.first.sample else spelling.get(fold(n), n) for n in table.sample.columns}
        needed = [name for used in [*found.values(), self.plan.formula_columns] for name in used]
        if missing := [name for name in needed if name not in names.values()]:
            raise StitchError(f"{table.name} has no column {missing[0]!r}, which {self.first.name} has.")
        floats = [name for name in kinds if kinds[name] == "numbers" and [name] != found["actions"]]
        floats = [name for name in floats + found.get("reward", []) if needed.count(name) == 1]
        numbers = [np.zeros(0, dtype=np.int64)]
        for block in table.blocks([own for own, name in names.items() if name in floats]):
            frame, lines = _without_empty_rows(block)
            self.empty_rows += block.frame.height - frame.height
            if frame.height:
                self.budget.take(frame.height * 4 * len(needed))
                self._parse(frame.rename(names), self._parser(table, lines))
                numbers.append(lines)
        self.places.append(Places((Source(table.name, table.unit),), np.concatenate(numbers)))

    def take(self, role: str) -> Iterator[pl.Series]:
        for key in [key for key in self.pieces if key[0] == role]:
            pieces = self.pieces.pop(key)
            yield pl.concat([piece.to_frame(key[1]) for piece in pieces], how="vertical_relaxed").to_series()

    def _parser(self, table: Table, lines: NDArray[Any]) -> cells.Parser:
        places = Places((Source(table.name, table.unit),), lines)
        return cells.Parser(places, table.decimal, self.options.decimal is not None, self.options.time_format)

    def _parse(self, frame: pl.DataFrame, parser: cells.Parser) -> None:
        for role, names in self.plan.roles.items():
            if role == "episode":
                ids = pl.select(pl.concat_str([parser.ids(frame[name]) for name in names], separator=", "))
                self.pieces[role, names[0]].append(ids.to_series().cast(pl.Categorical))
                continue
            plain = []
            for name in names:
                kind = self.plan.kinds.get(name) if role in (*SIDES, "actions") else None
                earlier = self.pieces.get((role, name))
                if kind == "names":
                    values = cells.text(frame[name]).cast(pl.Categorical)
                elif kind == "arrays" or role == "action_masks":
                    values = parser.arrays(frame[name], earlier[0].dtype.shape if earlier else None)  # type: ignore[attr-defined]
                else:
                    parse = (
                        parser.times if role == "time" else parser.flags if role in FLAGS else parser.numbers
                    )
                    values = parse(frame[name])
                if role in SIDES and kind == "numbers":
                    plain.append(values.cast(pl.Float32))
                else:
                    narrow = role != "time" and values.dtype == pl.Float64
                    self.pieces[role, name].append(values.cast(pl.Float32) if narrow else values)
            if plain:
                self.matrices[role] += pl.DataFrame(plain).to_numpy(order="c").data
        for name in self.plan.formula_columns:
            self.pieces["formula", name].append(
                parser.numbers(frame[name]) if name in self.numeric else frame[name]
            )


def _without_empty_rows(block: Block) -> Block:
    if (first := block.frame.to_series()).dtype != pl.String and not first.has_nulls():
        return block
    empty = np.ones(block.frame.height, dtype=bool)
    for column in block.frame:
        empty &= (cells.text(column) if column.dtype == pl.String else column).is_null().to_numpy()
        if not empty.any():
            return block
    return Block(block.frame.filter(~empty), block.numbers[~empty])


def _read(tables: Iterable[Table], options: Options) -> Rows:
    store = None
    for table in tables:
        with reading(table.name):
            if table.sample.height:
                store = store or _Store(table, options)
                store.add(table)
    if store is None or not any(len(places.numbers) for places in store.places):
        raise StitchError(f"{table.name} has a header, but no rows.")
    with reading(store.first.name):
        return _assemble(store)


def _assemble(store: _Store) -> Rows:
    found, places = store.plan.roles, Places.join(store.places)
    files = np.repeat(
        np.arange(len(store.places), dtype=np.int32), [len(part.numbers) for part in store.places]
    )
    store.places.clear()
    missing: dict[str, NDArray[np.bool_]] = {}
    fields = {side: _observations(store, side, len(files), missing) for side in store.matrices}
    for role in ("actions", "reward", *FLAGS, "action_masks", "action_probs", "action_log_probs"):
        if arrays := [_to_numpy(column, missing) for column in store.take(role)]:
            joined = (
                np.column_stack([a.reshape(len(a), -1) for a in arrays]) if len(arrays) > 1 else arrays[0]
            )
            fields[FIELDS.get(role, role)] = joined
    if (log_probs := fields.pop("action_log_probs", None)) is not None:
        fields.setdefault("action_probs", np.exp(log_probs.clip(max=80)))

    flags = [fields[FIELDS[role]] for role in FLAGS if role in found]
    keys = order.Keys(
        places=places,
        files=files,
        episodes=next(store.take("episode"), None),
        times=next((column.to_numpy() for column in store.take("time")), None),
        flagged=np.any(flags, axis=0) if flags else np.zeros(len(files), dtype=bool),
        has_next="next_observations" in found,
        findings=store.plan.findings,
    )
    index, last = order.arrange(keys)
    other_rows = {"empty": store.empty_rows} if store.empty_rows else {}
    if (copies := timing.check(keys, index, last, fields)).any():
        other_rows["repeated"] = int(copies.sum())
        index, last = np.arange(len(files))[index][~copies], None if last is None else last[~copies]
    fields, places = _take(fields, index), places[index]
    if formula := store.plan.formula:
        table = pl.DataFrame(list(store.take("formula")) or {"row": files})[index]
        fields["rewards"] = reward.compute(formula, table, table.height)

    is_plain = isinstance(fields["observations"], np.ndarray)
    columns = tuple(Column(name=roles.part_name(name)) for name in found["observations"])
    uses = roles.describe(found, store.first.sample.columns)
    if isinstance(store.options.reward, str):
        uses |= {name: "in the reward" for name in store.plan.formula_columns if uses[name] == "not used"}
    return Rows(
        places=places,
        format=store.first.format,
        **fields,
        last=last,
        space=Observations(shape=(len(columns),), columns=columns) if is_plain else None,
        categorical=[
            roles.part_name(name) for name in found["observations"] if store.plan.kinds[name] == "names"
        ],
        action_names=tuple(found["actions"]) if fields["actions"][0].size == len(found["actions"]) else (),
        missing=_take(missing, index),
        names={"rewards": "reward"} | {FIELDS.get(role, role): names[0] for role, names in found.items()},
        columns=uses,
        other_rows=other_rows,
        findings=keys.findings,
    )


def _observations(store: _Store, side: str, rows: int, missing: dict[str, NDArray[np.bool_]]) -> Any:
    """[N, D] if all are plain numbers. Otherwise named arrays, for `build` to encode."""
    names = store.plan.roles[side]
    matrix = np.frombuffer(store.matrices[side], np.float32).reshape(rows, len(store.plain))
    store.matrices[side] = bytearray()
    if len(store.plain) == len(names):
        return matrix
    others, plain = {column.name: _to_numpy(column, missing) for column in store.take(side)}, iter(matrix.T)
    return {
        roles.part_name(observed): others[name] if name in others else next(plain)
        for observed, name in zip(store.plan.roles["observations"], names, strict=True)
    }


def _to_numpy(column: pl.Series, missing: dict[str, NDArray[np.bool_]]) -> NDArray[Any]:
    """Empty cells are noted in `missing` and take a neighbour's value, so that integers and names stay so."""
    if column.dtype == pl.Boolean and column.all():  # a flag that is written only where it is set
        column = column.fill_null(False)
    if column.has_nulls() and not column.dtype.is_float():
        missing[column.name] = column.is_null().to_numpy()
        column = column.fill_null(False) if column.dtype == pl.Boolean else column
        column = column.fill_null(strategy="forward").fill_null(strategy="backward")
    if column.dtype != pl.Categorical:
        return column.to_numpy(writable=True)
    distinct = column.unique()
    labels = distinct.cast(pl.String).fill_null("")
    if not (codes := labels.cast(pl.Float64, strict=False)).has_nulls():
        labels = (
            codes.cast(pl.Int64) if (codes == codes.round()).all() and codes.abs().lt(2**53).all() else codes
        )
    positions = column.to_physical().replace_strict(distinct.to_physical(), range(len(labels)))
    return np.array(labels.to_list())[positions.to_numpy()]


def _take(arrays: dict[str, Any], index: Any) -> dict[str, Any]:
    return {
        name: _take(array, index) if isinstance(array, dict) else array[index]
        for name, array in arrays.items()
    }
