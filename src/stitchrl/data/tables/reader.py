"""Tables by column name, from files or data frames."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stitchrl.data.options import Options
from stitchrl.data.origin import Finding
from stitchrl.data.readers import roles
from stitchrl.data.readers.damage import reading
from stitchrl.data.readers.rows import FIELDS, Rows
from stitchrl.data.tables import (
    files,
    frames,
    giveaways,
    historian,
    order,
    record,
    reward,
    timestamps,
    timing,
)
from stitchrl.data.tables.clock import Flags
from stitchrl.data.tables.store import Store
from stitchrl.data.tables.table import Table, of_frame
from stitchrl.errors import StitchError
from stitchrl.spaces import Column, Observations

type Fields = dict[str, Any]  # of `Rows`: an array, or named arrays


def read_files(paths: Sequence[Path], options: Options) -> Rows:
    return _read([table for path in paths for table in files.open_tables(path, options)], options)


def read_frame(frame: Any, options: Options) -> Rows:
    """A pandas or Polars frame. A reward function is given the user's own, unless its rows are to change."""
    options.refuse(["sheet"], "a data frame")
    with reading("The data frame"):
        frame = frame.collect() if isinstance(frame, pl.LazyFrame) else frame
        table = of_frame(converted := frames.to_polars(frame), "the data frame", "data frame")
        if callable(options.reward) and not historian.reshapes(table, options):
            converted = converted.with_columns(reward=reward.compute(options.reward, frame, len(frame)))
            table, options = of_frame(converted, table.name, table.format), replace(options, reward="reward")
        return _read([table], options)


def _read(opened: Sequence[Table], options: Options) -> Rows:
    if not (filled := [table for table in opened if table.sample.height]):
        raise StitchError(f"{opened[0].name} has a header, but no rows.")
    with reading(filled[0].name):
        store = Store(*historian.prepare(filled, options))
        if not len(store.files):
            raise StitchError(f"{filled[0].name} has a header, but no rows.")
        if empty := [table.name for table in opened if not table.sample.height]:
            store.findings.append(
                Finding("skipped_files", f"No rows are in {', '.join(empty[:20])}.", "note")
            )
        return _assemble(store)


def _assemble(store: Store) -> Rows:
    plan = store.plan
    fields = {
        FIELDS.get(role, role): store.take(role) for role in plan.roles if role not in ("episode", "time")
    }
    index, last, continuing = _find_episodes(store, fields)
    fields, missing = _take(fields, index), _take(store.missing, index)
    inputs = pl.DataFrame(list(store.take_series("inputs")) or {"file": store.files})[index]
    if plan.formula:
        fields["rewards"] = reward.compute(plan.formula, inputs, inputs.height)
    if isinstance(plan.formula, reward.Expression):  # a comparison would hide a cell that is no number
        for column in inputs.select(pl.selectors.float().is_nan().fill_null(False)):
            if column.any():
                missing[column.name] = column.to_numpy() | missing.get(column.name, False)
    if not plan.chosen:
        _leave_out_giveaways(store, fields, missing, inputs, last)
    _note_sparse_columns(store, fields, missing)

    uses = roles.describe(plan.roles, store.columns)
    if isinstance(plan.formula, reward.Expression):
        uses |= {name: "in the reward" for name in plan.inputs if uses[name] == "not used"}
    observed, actions = plan.roles["observations"], plan.roles["actions"]
    space = Observations(
        shape=(len(observed),), columns=tuple(Column(name=roles.part_name(n)) for n in observed)
    )
    return Rows(
        places=store.parser.places[index],
        format=store.first.format,
        **fields,
        last=last,
        space=None if isinstance(fields["observations"], dict) else space,
        categorical=[roles.part_name(name) for name in observed if plan.kinds[name] == "names"],
        action_names=tuple(actions) if len(actions) == 1 and fields["actions"][0].size == 1 else (),
        missing=missing,
        names={FIELDS.get(role, role): names[0] for role, names in plan.roles.items()},
        columns=uses,
        other_rows=dict(+store.other_rows),
        continuing=continuing,
        reward_expression=plan.formula.text if isinstance(plan.formula, reward.Expression) else None,
        findings=store.findings,
    )


def _find_episodes(store: Store, fields: Fields) -> tuple[Any, Flags | None, bool]:
    """An index that orders the rows, whether each then ends an episode, and whether they are one record."""
    options, rows = store.options, len(store.files)
    keys = order.Keys(
        places=store.parser.places,
        files=store.files,
        episodes=next(store.take_series("episode"), None),
        clock=None,
        flagged=_flagged(fields, rows),
        has_next="next_observations" in fields,
        findings=store.findings,
    )
    if _is_one_step(keys, fields, store.plan.roles["observations"], options):
        fields |= {"terminals": np.ones(rows, dtype=bool)}
        return slice(None), np.ones(rows, dtype=bool), False
    if columns := list(store.take_series("time")):
        keys.clock = timestamps.read(columns, store.parser)
    index, last = order.arrange(keys)
    if options.cut and columns and not options.time_format:
        keys.clock = timestamps.read(list(map(timestamps.on_the_wall, columns)), store.parser)
    last, continuing = record.cut(keys, index, last, options)
    if (copies := timing.check(keys, index, last, fields)).any():
        store.other_rows["repeated"] = int(copies.sum())
        index, last = np.arange(rows)[index][~copies], None if last is None else last[~copies]
    return index, last, continuing


def _is_one_step(keys: order.Keys, fields: Fields, observed: list[str], options: Options) -> bool:
    """Whether each row is a decision of its own, with nothing after it."""
    if options.one_step is not None:
        return options.one_step
    if keys.flagged.any() or keys.has_next or options.env or options.time_limit or options.cut:
        return False
    if keys.episodes is not None:
        if keys.files[-1] or len(keys.episodes) < 2 or keys.episodes.n_unique() < len(keys.episodes):
            return False
        why = "Each episode has one row"
    else:
        if len(keys.files) < 100:
            return False
        parts = _named(fields["observations"], observed).values()
        columns = [column[: giveaways.HEAD] for part in parts for column in part.reshape(len(part), -1).T[:9]]
        varying = [column for column in columns[:20] if (column != column[0]).any()]
        persistences = [abs(giveaways.persistence(column)) for column in varying]
        has_propensities = "action_probs" in fields or "action_log_probs" in fields
        if not varying or (np.median(persistences) if has_propensities else max(persistences)) > 0.2:
            return False
        if not has_propensities:
            message = "No row's observations resemble the next's. If each is a decision of its own, pass --one-step."
            keys.findings.append(Finding("unrelated_rows", message))
            return False
        why = "The rows have propensities and do not resemble their neighbours"
    message = (
        f"{why}, so each is read as one decision with nothing after it. Pass --no-one-step if more follows."
    )
    keys.findings.append(Finding("one_step", message, "note"))
    return True


def _leave_out_giveaways(
    store: Store, fields: Fields, missing: dict[str, Flags], inputs: pl.DataFrame, last: Flags | None
) -> None:
    plan, values = store.plan, fields["observations"]
    names, formula = plan.roles["observations"], plan.formula
    columns, actions = _named(values, names), _named(fields["actions"], plan.roles["actions"])
    ended = _flagged(fields, len(fields["rewards"])) | (False if last is None else last)
    ended[-1] = True
    log = giveaways.Log(
        columns={name: c for name, c in columns.items() if c.ndim == 1 and name not in plan.declared},
        empty=missing,
        actions={name: column for name, column in actions.items() if column.ndim == 1},
        rewards=fields["rewards"],
        last=ended,
        inputs=formula.columns if isinstance(formula, reward.Expression) else [],
        is_term=lambda name: isinstance(formula, reward.Expression) and formula.is_term(name, inputs[:1000]),
    )
    out, findings = giveaways.judge(log)
    if len(out) == len(names):
        raise StitchError(f"{store.first.name} has no column left to observe. {findings[0].message}")
    store.findings += findings
    if out:
        kept = [index for index, name in enumerate(names) if name not in out]
        plan.roles["observations"] = [names[index] for index in kept]
        fields["observations"] = (
            {roles.part_name(name): columns[name] for name in plan.roles["observations"]}
            if isinstance(values, dict)
            else values.take(kept, axis=1)
        )
        for name in set(out) - set(log.inputs):
            missing.pop(name, None)


def _note_sparse_columns(store: Store, fields: Fields, missing: dict[str, Flags]) -> None:
    """A historian leaves a cell empty until its value changes. Dropping those rows would drop the log."""
    if "time" not in store.plan.roles or store.options.resample or len(store.files) < 10:
        return
    shares = {name: empty.mean() for name, empty in missing.items()}
    for role in ("observations", "actions"):
        for name, column in _named(fields[role], store.plan.roles[role]).items():
            if column.dtype.kind == "f":
                shares[name] = np.isnan(column[:: 1 + len(column) // 997]).mean()
    if shares and 0.5 < shares[name := max(shares, key=shares.__getitem__)] < 1:
        message = (
            f"{store.first.name}: {name!r} is empty in {shares[name]:.0%} of the rows. If the columns are "
            "sampled at different times, put them on one grid with --resample, such as --resample 5m."
        )
        if store.options.bad_rows == "refuse":
            raise StitchError(f"{message} Otherwise mend it, or leave it out of the --observations.")
        store.findings.append(Finding("sparse_column", message))


def _flagged(fields: Fields, rows: int) -> Flags:
    flags = [fields[FIELDS[role]] for role in roles.FLAGS if FIELDS[role] in fields]
    flags += [np.append(fields["starts"][1:], False)] if "starts" in fields else []
    return np.any(flags, axis=0) if flags else np.zeros(rows, dtype=bool)


def _named(values: Any, names: list[str]) -> dict[str, NDArray[Any]]:
    """What `Store.take` gave, by column."""
    if isinstance(values, dict):
        return dict(zip(names, values.values(), strict=True))
    is_matrix = values.shape[1:] == (len(names),)
    return dict(zip(names, values.T if is_matrix else [values], strict=True))


def _take(arrays: dict[str, Any], index: Any) -> dict[str, Any]:
    return {
        name: _take(part, index) if isinstance(part, dict) else part[index] for name, part in arrays.items()
    }
