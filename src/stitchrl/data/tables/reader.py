"""Tables by column name, from files or data frames."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from stitchrl.data.options import Options
from stitchrl.data.origin import Places
from stitchrl.data.readers import arrow, roles
from stitchrl.data.readers.damage import reading
from stitchrl.data.readers.rows import FIELDS, Rows
from stitchrl.data.tables import delimited, frames, json_lines, order, reward, rllib, timing
from stitchrl.data.tables.store import Store
from stitchrl.data.tables.table import Table, of_frame
from stitchrl.errors import StitchError
from stitchrl.spaces import Column, Observations


def read_files(paths: Sequence[Path], options: Options) -> Rows:
    return _read((_open(path, options) for path in paths), options)


def read_frame(frame: Any, options: Options) -> Rows:
    """A pandas or Polars frame. A reward function is given the user's own."""
    with reading("The data frame"):
        frame = frame.collect() if isinstance(frame, pl.LazyFrame) else frame
        table = frames.to_polars(frame)
        if callable(options.reward):
            table = table.with_columns(reward=reward.compute(options.reward, frame, len(frame)))
            options = replace(options, reward="reward")
        return _read([of_frame(table, "the data frame", "data frame")], options)


def _open(path: Path, options: Options) -> Table:
    with reading(path):
        if arrow.recognises(path):
            return of_frame(
                rllib.unpack_cells(arrow.read_frame(path), str(path)), str(path), "Parquet or Arrow"
            )
        return (json_lines if json_lines.recognises(path, options) else delimited).open_table(path, options)


def _read(tables: Iterable[Table], options: Options) -> Rows:
    store = None
    for table in tables:
        with reading(table.name):
            if table.sample.height:
                store = store or Store(table, options)
                store.add(table)
    if store is None or not any(len(places.numbers) for places in store.places):
        raise StitchError(f"{table.name} has a header, but no rows.")
    with reading(store.first.name):
        return _assemble(store)


def _assemble(store: Store) -> Rows:
    plan, sizes = store.plan, [len(places.numbers) for places in store.places]
    fields = {
        FIELDS.get(role, role): store.take(role) for role in plan.roles if role not in ("episode", "time")
    }
    flags = [fields[FIELDS[role]] for role in roles.FLAGS if role in plan.roles]
    keys = order.Keys(
        places=Places.join(store.places),
        files=np.repeat(np.arange(len(sizes), dtype=np.min_scalar_type(len(sizes))), sizes),
        episodes=next(store.take_series("episode"), None),
        times=next((column.to_numpy() for column in store.take_series("time")), None),
        flagged=np.any(flags, axis=0) if flags else np.zeros(sum(sizes), dtype=bool),
        has_next="next_observations" in fields,
        findings=plan.findings,
    )
    index, last = order.arrange(keys)
    other_rows = {"empty": store.empty_rows} if store.empty_rows else {}
    if (copies := timing.check(keys, index, last, fields)).any():
        other_rows["repeated"] = int(copies.sum())
        index, last = np.arange(len(copies))[index][~copies], None if last is None else last[~copies]
    fields = _take(fields, index)
    continuing = keys.episodes is None and last is None and not keys.flagged.any() and not keys.has_next
    if continuing and keys.times is not None and len(gaps := np.diff(keys.times[index])):
        last = np.append(gaps > 1.75 * np.median(gaps), True)
        keys.findings[:] = [finding for finding in keys.findings if finding.kind != "time_gap"]

    uses = roles.describe(plan.roles, store.first.sample.columns)
    if plan.formula:
        inputs = pl.DataFrame(list(store.take_series("inputs")) or {"file": keys.files})[index]
        fields["rewards"] = reward.compute(plan.formula, inputs, inputs.height)
    if isinstance(store.options.reward, str):
        uses |= {name: "in the reward" for name in plan.inputs if uses[name] == "not used"}
    observed, actions = plan.roles["observations"], plan.roles["actions"]
    space = Observations(
        shape=(len(observed),), columns=tuple(Column(name=roles.part_name(n)) for n in observed)
    )
    return Rows(
        places=keys.places[index],
        format=store.first.format,
        **fields,
        last=last,
        space=None if isinstance(fields["observations"], dict) else space,
        categorical=[roles.part_name(name) for name in observed if plan.kinds[name] == "names"],
        action_names=tuple(actions) if len(actions) == 1 and fields["actions"][0].size == 1 else (),
        missing=_take(store.missing, index),
        names={FIELDS.get(role, role): names[0] for role, names in plan.roles.items()},
        columns=uses,
        other_rows=other_rows,
        continuing=continuing,
        reward_expression=plan.formula.text if isinstance(plan.formula, reward.Expression) else None,
        findings=keys.findings,
    )


def _take(arrays: dict[str, Any], index: Any) -> dict[str, Any]:
    return {
        name: _take(part, index) if isinstance(part, dict) else part[index] for name, part in arrays.items()
    }
