"""Gathering the parsed cells of one or more tables, block by block."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stitchrl.data.options import Options
from stitchrl.data.origin import Finding, Places
from stitchrl.data.readers import roles
from stitchrl.data.readers.damage import reading
from stitchrl.data.readers.memory import Budget
from stitchrl.data.tables import cells, margins, plan
from stitchrl.data.tables.table import Table
from stitchrl.errors import StitchError
from stitchrl.spaces import fold

VECTORS = ("observations", "next_observations", "actions")
FLAGS = (*roles.FLAGS, "starts")


class Store:
    """The first table decides how the columns are read. Later ones must have the same, apart from flags."""

    def __init__(self, tables: Sequence[Table], options: Options) -> None:
        self.first, self.options, self.budget = tables[0], options, Budget(tables[0].name)
        self.findings = list[Finding]()
        self._spelling = {fold(name): name for table in reversed(tables) for name in table.sample.columns}
        own = self.first.sample.columns
        others = [name for table in tables for name in self._names(table).values() if name not in own]
        self.columns = list(dict.fromkeys(own + others))
        flags = [name for name in self.columns[len(own) :] if roles.is_flag(name, options)]
        sample = self.first.sample.with_columns(pl.lit(False).alias(name) for name in flags)
        with reading(self.first.name):
            self.plan = plan.make(replace(self.first, sample=sample), options)
        self.findings += self.plan.findings
        if unused := [name for name in self.columns[len(own) :] if name not in self.plan.columns]:
            message = f"These columns are not in the first file, and are not used: {', '.join(unused)}."
            self.findings.append(Finding("unused_columns", message))

        self.missing: dict[str, NDArray[np.bool_]] = {}
        self._pieces: dict[tuple[str, str], list[pl.Series]] = defaultdict(list)  # by role and column
        # Plain numbers are most of a table. They go into buffers that grow without being copied.
        self._buffers: dict[str, bytearray] = defaultdict(bytearray)  # by role
        self._plain = {
            role: [name for name in self.plan.roles.get(role, []) if self.plan.kinds[name] == "numbers"]
            for role in ("observations", "next_observations")
        }
        self.parser = plan.parser_of(self.first, options)
        places = [self._add(table) for table in tables]
        self.findings += [finding for table in tables for finding in table.findings]
        self.other_rows = sum((table.other_rows for table in tables), Counter[str]())
        sizes = [len(part.numbers) for part in places]
        self.files = np.repeat(np.arange(len(sizes), dtype=np.min_scalar_type(len(sizes))), sizes)
        self.parser.places = Places.join(places)

    def take_series(self, role: str) -> Iterator[pl.Series]:
        for key in [key for key in self._pieces if key[0] == role]:
            pieces = [piece.to_frame(key[1]) for piece in self._pieces.pop(key)]
            column = pl.concat(pieces, how="vertical_relaxed").to_series()
            kinds = self.plan.inputs if role == "inputs" else self.plan.kinds if role in VECTORS else {}
            is_open = kinds.get(key[1]) == "names" and key[1] not in self.plan.declared
            if is_open and self.parser.kind(column) == "numbers":  # its first rows held none
                kinds[key[1]] = "numbers"
                column = self._input(column, self.parser) if role == "inputs" else self.parser.numbers(column)
            yield column.cast(pl.String) if role == "inputs" and column.dtype == pl.Categorical else column

    def take(self, role: str) -> Any:
        """One array, or named arrays: several actions, or observations that are not all plain numbers."""
        names, plain = self.plan.roles[role], self._plain.get(role)
        arrays = {column.name: self._to_numpy(column, role) for column in self.take_series(role)}
        if plain:
            matrix = np.frombuffer(self._buffers.pop(role), np.float32).reshape(-1, len(plain))
            if not arrays:
                return matrix
            arrays |= dict(zip(plain, matrix.T, strict=True))
        ordered = [arrays[name] for name in names]
        if role.endswith("observations"):
            return dict(zip(map(roles.part_name, self.plan.roles["observations"]), ordered, strict=True))
        return dict(zip(names, ordered, strict=True)) if len(names) > 1 else ordered[0]

    def _names(self, table: Table) -> dict[str, str]:
        """Its columns' names as the first table to have them spells them."""
        first = set(self.first.sample.columns)
        return {name: name if name in first else self._spelling[fold(name)] for name in table.sample.columns}

    def _add(self, table: Table) -> Places:
        names, needed = self._names(table), self.plan.columns
        flags = [name for role in FLAGS for name in self.plan.roles.get(role, [])]
        absent = sorted(set(needed) - set(names.values()), key=lambda name: (name in flags, name))
        if absent and absent[0] not in flags:
            raise StitchError(f"{table.name} has no column {absent[0]!r}, which {self.first.name} has.")
        if absent:
            message = f"{table.name} has no column {absent[0]!r}, so that flag is taken as not set there."
            self.findings.append(Finding("absent_flag", message))
        floats = {name for plain in self._plain.values() for name in plain} | {
            *self.plan.roles.get("reward", [])
        }
        floats -= {*self.plan.roles.get("episode", [])}
        numbers = [np.zeros(0, dtype=np.int64)]
        with reading(table.name):
            for block in table.blocks([own for own, name in names.items() if name in floats]):
                frame, lines = margins.trim(block, table)
                if frame.height:
                    self.budget.take(4 * frame.height * len(needed))
                    frame = self._mark_quality(frame.rename(names)).with_columns(
                        pl.lit(False).alias(name) for name in absent
                    )
                    self._parse(
                        frame, replace(self.parser, places=table.places(lines), decimal=table.decimal)
                    )
                    numbers.append(lines)
        return table.places(np.concatenate(numbers))

    def _mark_quality(self, frame: pl.DataFrame) -> pl.DataFrame:
        for name, quality in self.plan.qualities.items():
            if quality in frame and (bad := cells.is_bad_quality(frame[quality])).any():
                frame = frame.with_columns(frame[name].cast(pl.String).set(bad, cells.BAD_QUALITY))
        return frame

    def _parse(self, frame: pl.DataFrame, parser: cells.Parser) -> None:
        for role, names in self.plan.roles.items():
            if role == "episode":
                ids = pl.select(pl.concat_str([parser.ids(frame[name]) for name in names], separator=", "))
                self._pieces[role, names[0]].append(ids.to_series().cast(pl.Categorical))
                continue
            if plain := self._plain.get(role, []):
                columns = [parser.numbers(frame[name]).to_numpy() for name in plain]
                with np.errstate(over="ignore"):  # infinities are reported with their place
                    self._buffers[role] += np.stack(columns, axis=1, dtype=np.float32).data
            for name in names if len(plain) < len(names) else ():
                if name not in plain:
                    self._pieces[role, name].append(self._parse_column(role, frame[name], parser))
        for name in self.plan.inputs:
            self._pieces["inputs", name].append(self._input(frame[name], parser))

    def _input(self, column: pl.Series, parser: cells.Parser) -> pl.Series:
        """Status text becomes NaN, since an expression may give an empty cell a meaning."""
        kind = self.plan.inputs[column.name]
        if not cells.is_text(column) or kind not in ("numbers", "names"):
            return column
        if kind == "names":
            return cells.text(column).cast(pl.Categorical)
        if not (values := parser.numbers(column)).has_nulls():
            return values
        return values.cast(pl.Float64).set(values.is_null() & cells.present(column).is_not_null(), np.nan)

    def _parse_column(self, role: str, column: pl.Series, parser: cells.Parser) -> pl.Series:
        kind = self.plan.kinds[column.name] if role in VECTORS else None
        if kind == "names":
            return cells.text(column).cast(pl.Categorical)
        if kind == "arrays" or role == "action_masks":
            earlier = self._pieces[role, column.name]
            return parser.arrays(column, getattr(earlier[0].dtype, "shape", None) if earlier else None)
        if (
            role == "time"
        ):  # timestamps wait for the whole column, in which one date may tell the order of all
            is_plain = column.dtype == pl.String and not parser.time_format
            if is_plain and not column[:9].cast(pl.Float64, strict=False).has_nulls():
                return column if (values := parser.try_numbers(column)).has_nulls() else values
            return column
        if role in FLAGS:
            return parser.flags(column)
        values = parser.numbers(column)
        return values.cast(pl.Float32) if values.dtype.is_float() else values

    def _to_numpy(self, column: pl.Series, role: str) -> NDArray[Any]:
        """Empty cells are noted in `missing` and filled, so that integers and names stay what they are."""
        if column.dtype == pl.Boolean and column.all():  # a flag that is written only where it is set
            column = column.fill_null(False)
        if column.dtype == pl.Categorical:
            faults = cells.faults(column, is_action=role == "actions")
            if len(faults):
                is_fault = column.is_in(faults.to_list()).fill_null(False)
                if not self.parser.lenient:
                    self.parser.refuse(
                        column, is_fault, f"which stands for no value. Mend it, or {cells.BAD_ROWS}"
                    )
                column = pl.select(pl.when(~is_fault).then(column).alias(column.name)).to_series()
        if column.has_nulls() and not column.dtype.is_float():
            self.missing[column.name] = column.is_null().to_numpy()
            if column.dtype == pl.Boolean:
                column = column.fill_null(False)
            column = column.fill_null(strategy="forward").fill_null(strategy="backward")
        return _labels(column) if column.dtype == pl.Categorical else column.to_numpy(writable=True)


def _labels(column: pl.Series) -> NDArray[Any]:
    """Names, or numbers if all of them are."""
    if column.has_nulls():  # then it has nothing else
        return np.full(len(column), "")
    distinct = column.unique()
    labels = distinct.cast(pl.String).str.normalize("NFC")
    if not (codes := labels.cast(pl.Float64, strict=False)).has_nulls():
        labels = codes.cast(pl.Int64) if ((codes == codes.round()) & (codes.abs() < 2**53)).all() else codes
    positions = column.to_physical().replace_strict(distinct.to_physical(), range(len(labels)))
    return np.array(labels.to_list())[positions.to_numpy()]
