"""Gathering the parsed cells of one or more tables, block by block."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stitchrl.data.options import Options
from stitchrl.data.origin import Places, Source
from stitchrl.data.readers import roles
from stitchrl.data.readers.memory import Budget
from stitchrl.data.tables import cells, plan
from stitchrl.data.tables.table import Block, Table
from stitchrl.errors import StitchError
from stitchrl.spaces import fold

VECTORS = ("observations", "next_observations", "actions")


class Store:
    """The first table decides how the columns are read. Later ones must have the same."""

    def __init__(self, first: Table, options: Options) -> None:
        self.first, self.options, self.budget = first, options, Budget(first.name)
        self.plan = plan.make(first, options, self._parser(first, np.arange(first.sample.height)))
        self.places: list[Places] = []  # of each table
        self.empty_rows = 0
        self.missing: dict[str, NDArray[np.bool_]] = {}
        self._pieces: dict[tuple[str, str], list[pl.Series]] = defaultdict(list)  # by role and column
        # Plain numbers are most of a table. They go into buffers that grow without being copied.
        self._buffers: dict[str, bytearray] = defaultdict(bytearray)  # by role

    def add(self, table: Table) -> None:
        spelling = {fold(name): name for name in self.first.sample.columns}
        names = {n: n if n in self.first.sample else spelling.get(fold(n), n) for n in table.sample.columns}
        needed = [name for used in [*self.plan.roles.values(), self.plan.inputs] for name in used]
        if absent := [name for name in needed if name not in names.values()]:
            raise StitchError(f"{table.name} has no column {absent[0]!r}, which {self.first.name} has.")
        floats = [name for role in VECTORS for name in self._plain(role)] + self.plan.roles.get("reward", [])
        numbers = [np.zeros(0, dtype=np.int64)]
        for block in table.blocks([own for own, name in names.items() if name in floats]):
            frame, lines = _without_empty_rows(block)
            self.empty_rows += block.frame.height - frame.height
            if frame.height:
                self.budget.take(4 * frame.height * len(needed))
                self._parse(frame.rename(names), self._parser(table, lines))
                numbers.append(lines)
        self.places.append(Places((Source(table.name, table.unit),), np.concatenate(numbers)))

    def take_series(self, role: str) -> Iterator[pl.Series]:
        for key in [key for key in self._pieces if key[0] == role]:
            pieces = [piece.to_frame(key[1]) for piece in self._pieces.pop(key)]
            yield pl.concat(pieces, how="vertical_relaxed").to_series()

    def take(self, role: str) -> Any:
        """One array, except that observations which are not all plain numbers are named arrays."""
        names, plain = self.plan.roles[role], self._plain(role)
        arrays = {column.name: self._to_numpy(column) for column in self.take_series(role)}
        if plain:
            matrix = np.frombuffer(self._buffers.pop(role), np.float32).reshape(-1, len(plain))
            if not arrays:
                return matrix
            arrays |= dict(zip(plain, matrix.T, strict=True))
        ordered = [arrays[name] for name in names]
        if role.endswith("observations"):
            return dict(zip(map(roles.part_name, self.plan.roles["observations"]), ordered, strict=True))
        return dict(zip(names, ordered, strict=True)) if len(names) > 1 else ordered[0]

    def _plain(self, role: str) -> list[str]:
        names = self.plan.roles.get(role, []) if role.endswith("observations") else []
        return [name for name in names if self.plan.kinds[name] == "numbers"]

    def _parser(self, table: Table, lines: NDArray[Any]) -> cells.Parser:
        places = Places((Source(table.name, table.unit),), lines)
        return cells.Parser(
            places,
            table.decimal,
            self.options.decimal is not None,
            self.options.time_format,
            self.options.bad_rows != "refuse",
        )

    def _parse(self, frame: pl.DataFrame, parser: cells.Parser) -> None:
        for role, names in self.plan.roles.items():
            if role == "episode":
                ids = pl.select(pl.concat_str([parser.ids(frame[name]) for name in names], separator=", "))
                self._pieces[role, names[0]].append(ids.to_series().cast(pl.Categorical))
                continue
            if plain := self._plain(role):
                columns = [parser.numbers(frame[name]).to_numpy() for name in plain]
                with np.errstate(over="ignore"):  # infinities are reported with their place
                    self._buffers[role] += np.stack(columns, axis=1, dtype=np.float32).data
            for name in (name for name in names if name not in plain):
                self._pieces[role, name].append(self._parse_column(role, frame[name], parser))
        for name, is_numeric in self.plan.inputs.items():
            self._pieces["inputs", name].append(parser.numbers(frame[name]) if is_numeric else frame[name])

    def _parse_column(self, role: str, column: pl.Series, parser: cells.Parser) -> pl.Series:
        kind = self.plan.kinds[column.name] if role in VECTORS else None
        if kind == "names":
            return cells.text(column).cast(pl.Categorical)
        if kind == "arrays" or role == "action_masks":
            earlier = self._pieces[role, column.name]
            return parser.arrays(column, getattr(earlier[0].dtype, "shape", None) if earlier else None)
        if role == "time":
            return parser.times(column)
        if role in (*roles.FLAGS, "starts"):
            return parser.flags(column)
        values = parser.numbers(column)
        return values.cast(pl.Float32) if values.dtype.is_float() else values

    def _to_numpy(self, column: pl.Series) -> NDArray[Any]:
        """Empty cells are noted in `missing` and filled, so that integers and names stay what they are."""
        if column.dtype == pl.Boolean and column.all():  # a flag that is written only where it is set
            column = column.fill_null(False)
        if column.has_nulls() and not column.dtype.is_float():
            self.missing[column.name] = column.is_null().to_numpy()
            if column.dtype == pl.Boolean:
                column = column.fill_null(False)
            column = column.fill_null(strategy="forward").fill_null(strategy="backward")
        return _labels(column) if column.dtype == pl.Categorical else column.to_numpy(writable=True)


def _labels(column: pl.Series) -> NDArray[Any]:
    """Names, or numbers if all of them are."""
    distinct = column.unique()
    labels = distinct.cast(pl.String).fill_null("").str.normalize("NFC")
    if not (codes := labels.cast(pl.Float64, strict=False)).has_nulls():
        labels = codes.cast(pl.Int64) if ((codes == codes.round()) & (codes.abs() < 2**53)).all() else codes
    positions = column.to_physical().replace_strict(distinct.to_physical(), range(len(labels)))
    return np.array(labels.to_list())[positions.to_numpy()]


def _without_empty_rows(block: Block) -> Block:
    empty = np.ones(block.frame.height, dtype=bool)
    for column in block.frame:
        empty &= (cells.text(column) if column.dtype == pl.String else column).is_null().to_numpy()
        if not empty.any():
            return block
    return Block(block.frame.filter(~empty), block.numbers[~empty])
