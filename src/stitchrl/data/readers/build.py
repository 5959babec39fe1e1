"""From a reader's rows to a Dataset. Every format is checked and cut into episodes here, in one way."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.audit import extremes
from stitchrl.data.episodes import boundaries, jumps, spare_rows
from stitchrl.data.episodes.boundaries import Boundaries, Flags, lengths_of
from stitchrl.data.options import Options
from stitchrl.data.origin import Finding, Origin, count
from stitchrl.data.readers import action_range, actions, encoding
from stitchrl.data.readers.rows import Rows
from stitchrl.data.steps import Steps
from stitchrl.envs import catalog
from stitchrl.errors import StitchError
from stitchrl.spaces import Observations, Task

FLAGS = ("terminals", "timeouts", "dones")
PER_STEP = ("rewards", *FLAGS, "starts", "action_masks", "action_probs")
DROPPED = "dropped by --bad-rows"

type Fault = tuple[str, NDArray[Any]]  # a column, and its bad rows


def build(rows: Rows, options: Options) -> Steps:
    environment = catalog.choose(options.env, rows.environment)
    # An environment that only the file names is never made.
    traits = catalog.traits(environment) if environment and options.env else catalog.Traits()

    _make_arrays(rows)
    rows.findings += encoding.check_images(rows.observations, rows.places.name, options)
    rows.categories = encoding.declared_categories(traits.observation_space) | rows.categories
    space = rows.space or encoding.encode_observations(
        rows, options, [*filter(None, rows.actions), *_action_columns(rows)]
    )
    _check_lengths(rows)
    _note_other_observations(rows, space, traits)
    _make_flags(rows)
    finals, has_final = _take_extra_observations(rows)  # one of `finals` for each row that has one
    if options.terminal is None:
        boundaries.read_limit_as_timeout(rows)
    for reason, find in (
        ("unfilled", partial(spare_rows.unfilled, space=space)),
        ("after a terminal", spare_rows.after_the_end),
    ):
        if (spare := find(rows)).any():
            finals, has_final = finals[~spare[has_final]], has_final[~spare]
            _leave_out(rows, spare, reason)
    keep = np.ones_like(has_final)
    faults = [*_faults(rows, space, finals, has_final), *_absurd(rows, space, keep, options)]
    if faults:
        _report_faults(rows, faults, options)

    cuts = boundaries.find(rows, options.time_limit or traits.time_limit)
    if rows.next_observations is not None:
        finals, has_final = rows.next_observations, np.ones_like(keep)
    _note_unfinished(rows, cuts)
    carried = np.zeros(len(keep), dtype=np.float32)  # rewards of dropped rows, at the row after
    if not has_final.any() and _has_final_rows(rows, cuts, options):
        finals, has_final = _take_final_rows(rows, cuts, keep, carried)
    while faults:  # without its worst values, a column may show others
        _drop_bad_rows(rows, cuts, keep, faults, options)
        faults = _absurd(rows, space, keep, options)

    steps: Any = slice(None) if keep.all() else np.flatnonzero(keep)  # a slice copies nothing
    ends = np.flatnonzero(cuts.last & keep)
    final_observations = np.zeros((len(ends), *space.shape), dtype=space.dtype)
    final_observations[has_final[ends]] = finals[(cuts.last & keep)[has_final]]
    offsets = np.append(0, np.cumsum(lengths_of(cuts.last[steps])))
    places, logged = rows.places[steps], {name: part[steps] for name, part in rows.actions.items()}
    action_space, encoded = actions.encode(logged, actions.decide(logged, rows, options, traits.action_space))
    masks = rows.action_masks
    if masks is not None:
        first = np.min(getattr(traits.action_space, "start", rows.first_action))
        masks = actions.encode_masks(masks[steps], action_space, encoded, first, places)
    data = Steps(
        task=Task(observations=space, actions=action_space, environment=environment),
        observations=rows.observations[steps],
        actions=encoded,
        rewards=rows.rewards[steps],
        offsets=offsets,
        terminated=cuts.terminal[ends],
        final_observations=final_observations,
        has_final=has_final[ends],
        action_masks=masks,
        sequential=cuts.sequential,
        action_probs=None if rows.action_probs is None else rows.action_probs[steps],
        earlier_rewards=carried[steps][offsets[:-1]] if carried.any() else None,
        origin=Origin(
            places, rows.format, rows.columns, rows.other_rows, tuple(rows.findings), options.allowed
        ),
        continuing=rows.continuing,
        reward_expression=rows.reward_expression,
    )
    return action_range.fit(data, traits.action_space, options)


def _make_arrays(rows: Rows) -> None:
    if rows.dones is None and rows.not_done is not None:
        rows.dones = 1 - encoding.as_floats(rows.not_done, "not_done flags")
    logs = rows.action_log_probs
    if rows.action_probs is None and logs is not None and logs.size == len(logs):
        rows.action_probs = np.exp(logs.clip(max=80))
    for field in PER_STEP:
        if (values := getattr(rows, field)) is None:
            continue
        what = f"{field} of {rows.places.name}"
        array = encoding.as_array(values, what)
        if not len(array):
            raise StitchError(f"{rows.places.name} has no steps.")
        if (
            field == "action_probs"
            and array.ndim == 2
            and array.shape == getattr(rows.actions, "shape", None)
        ):
            array = encoding.as_floats(array, what).prod(axis=1)  # a density for each of the action's columns
        if field != "action_masks":
            if array[0].size != 1:
                raise StitchError(f"The {what} must be one value for each step, not shape {array.shape}.")
            array = (
                array.ravel()
                if field in FLAGS and array.dtype == bool
                else encoding.as_floats(array, what).ravel()
            )
        setattr(rows, field, array)
    rows.actions = actions.parts_of(rows)


def _action_columns(rows: Rows) -> list[str]:
    return [label for name, part in rows.actions.items() for label in actions.column_names(name, part)]


def _check_lengths(rows: Rows) -> None:
    fields = [field for field in (*PER_STEP, "last", "next_observations") if getattr(rows, field) is not None]
    if rows.next_observations is not None:
        fields.append("observations")
    arrays = {name or "actions": part for name, part in rows.actions.items()}
    arrays |= {field: getattr(rows, field) for field in fields}
    if len(set(map(len, arrays.values()))) > 1:
        sizes = ", ".join(f"{rows.names.get(name, name)} {len(array):,}" for name, array in arrays.items())
        raise StitchError(f"The arrays of {rows.places.name} must have the same length, but have: {sizes}.")


def _note_other_observations(rows: Rows, space: Observations, traits: catalog.Traits) -> None:
    if type(traits.observation_space).__name__ == "Box" and space.dtype == "float32":
        theirs = int(np.prod(traits.observation_space.shape))
        if space.shape[0] != theirs and (space.shape[0], theirs) != catalog.PADDED_ANT:
            message = (
                f"The log has {space.shape[0]} observations and the environment {theirs}, so a policy cannot be "
                "evaluated there."
            )
            rows.findings.append(Finding("other_observations", message))


def _make_flags(rows: Rows) -> None:
    for field in (*FLAGS, "starts"):
        if (values := getattr(rows, field)) is None or values.dtype == bool:
            continue
        name, empty = rows.names.get(field, field), np.isnan(values)
        if len(odd := np.flatnonzero((values != 0) & (values != 1) & ~empty)):
            raise StitchError(
                f"{rows.places(odd[0])}: {name!r} is {values[odd[0]]:g}, but a flag must be 0 or 1."
            )
        rows.missing[name] = empty
        setattr(rows, field, values == 1)


def _take_extra_observations(rows: Rows) -> tuple[NDArray[Any], Flags]:
    """Move out the last of each episode's T + 1 observations. Returns them, and the rows that they follow."""
    steps, observations = len(rows.rewards), rows.observations
    if len(observations) == steps:
        return observations[:0], np.zeros(steps, dtype=bool)
    last = boundaries.recording_ends(rows)
    if rows.last is None:
        last |= np.any(boundaries.flags_of(rows), axis=0)
    has_final = last if rows.has_final is None else rows.has_final
    ends = np.flatnonzero(has_final)
    if len(observations) != steps + len(ends):
        raise StitchError(
            f"{rows.places.name} has {len(observations):,} observations for {steps:,} actions and rewards. "
            f"The lengths must be equal, or each of the {count(len(ends), 'episode')} must have one more "
            "observation."
        )
    extra = ends + np.arange(1, len(ends) + 1)
    rows.observations, rows.last = np.delete(observations, extra, axis=0), last
    return observations[extra], has_final


def _leave_out(rows: Rows, spare: Flags, reason: str) -> None:
    """Of rows that end their recordings."""
    if rows.last is not None:
        rows.last = rows.last | np.roll(spare, -1)
    for field in (*PER_STEP, "observations", "next_observations", "last", "places"):
        if (values := getattr(rows, field)) is not None:
            setattr(rows, field, values[~spare])
    rows.actions, rows.missing = (
        {name: part[~spare] for name, part in own.items()} for own in (rows.actions, rows.missing)
    )
    rows.other_rows[reason] = rows.other_rows.get(reason, 0) + int(spare.sum())


def _absurd(rows: Rows, space: Observations, keep: Flags, options: Options) -> list[Fault]:
    """Under "refuse" they are left to the audit, so that `inspect` can show the log."""
    if options.bad_rows == "refuse" or "extreme_value" in options.allowed:
        return []
    kept, index = np.flatnonzero(keep), slice(None) if keep.all() else keep
    ended = np.any([boundaries.recording_ends(rows), *boundaries.flags_of(rows)], axis=0)[index]
    return [
        (found.name, kept[found.rows])
        for role, names, values in _number_arrays(rows, space)
        for found in extremes.find(values[index].astype(np.float32, copy=False), names, role, ended)
        if found.absurd
    ]


def _report_faults(rows: Rows, faults: list[Fault], options: Options) -> None:
    """Rows with an empty or non-finite value are refused, unless the user has said what to do."""
    bad = len(np.unique(np.concatenate([where for _, where in faults])))
    name, where = min(faults, key=lambda fault: fault[1][0])
    if options.bad_rows == "refuse":
        others = f" ({count(bad, 'row')} have such a value)" if bad > 1 else ""
        raise StitchError(
            f"{rows.places(where[0])}: {name!r} is empty, NaN or infinite{others}. Mend it, or pass "
            "--bad-rows drop to drop its episode or --bad-rows split to drop the row and split the episode "
            "there."
        )
    message = (
        f"An empty, non-finite or absurd value is in {count(bad, 'row')}, first in {name!r} at "
        f"{rows.places(where[0])}."
    )
    rows.findings.append(Finding("non_finite", message))


def _faults(rows: Rows, space: Observations, finals: NDArray[Any], has_final: Flags) -> Iterator[Fault]:
    """Each column that has empty or non-finite values, with their rows."""
    yield from ((name, np.flatnonzero(empty)) for name, empty in rows.missing.items() if empty.any())
    for _, names, values in _number_arrays(rows, space):
        yield from _non_finite(names, values)
    if finals.dtype.kind == "f":
        for name, where in _non_finite(space.names, finals):
            yield f"next {name}", np.flatnonzero(has_final)[where]


def _non_finite(names: list[str], values: NDArray[Any]) -> Iterator[Fault]:
    if not np.isfinite([values.min(initial=0), values.max(initial=0)]).all():
        broken = ~np.isfinite(values).reshape(len(values), -1)
        for index in np.flatnonzero(broken.any(axis=0)):
            yield names[index], np.flatnonzero(broken[:, index])


def _number_arrays(rows: Rows, space: Observations) -> Iterator[tuple[str, list[str], NDArray[Any]]]:
    """The role, the names of the columns and the values."""
    if space.dtype == "float32":
        yield "observations", space.names, rows.observations
        if rows.next_observations is not None:
            yield "observations", [f"next {name}" for name in space.names], rows.next_observations
    for name, part in rows.actions.items():
        if part.dtype.kind in "fiu":
            shown = name or rows.names.get("actions", "")
            yield "actions", actions.column_names(shown, part), part
    yield "rewards", [rows.names.get("rewards", "rewards")], rows.rewards


def _note_unfinished(rows: Rows, cuts: Boundaries) -> None:
    flags = [flags for field in FLAGS if (flags := getattr(rows, field)) is not None and flags.any()]
    by_flags = rows.last is None and rows.starts is None and rows.next_observations is None
    if flags and by_flags and not any(flag[-1] for flag in flags):
        lengths = lengths_of(cuts.last)
        with np.errstate(invalid="ignore"):
            mean = np.nansum(rows.rewards[: -lengths[-1]], dtype=np.float64) / (len(lengths) - 1)
        message = (
            f"The last episode is unfinished, and is kept as truncated. "
            f"The mean return of the {count(len(lengths) - 1, 'episode')} before it is {mean:,.4g}."
        )
        rows.findings.append(Finding("unfinished_episode", message, "note"))


def _has_final_rows(rows: Rows, cuts: Boundaries, options: Options) -> bool:
    if options.final_rows is not None:
        return options.final_rows
    is_marked = rows.last is not None or rows.starts is not None
    return not is_marked and jumps.resets_lie_at(1, jumps.step_sizes(rows.observations), cuts.last)


def _take_final_rows(
    rows: Rows, cuts: Boundaries, keep: Flags, carried: NDArray[np.float32]
) -> tuple[NDArray[Any], Flags]:
    """Turn the row after each flag into a final observation. Its reward still counts in the next return."""
    final = np.flatnonzero(cuts.last[:-1]) + 1
    keep[final] = False
    inner = final[~cuts.last[final]]
    carried[inner + 1] = np.nan_to_num(rows.rewards[inner], posinf=0, neginf=0)
    rows.other_rows["final observations"] = len(final)
    message = (
        "The row after each flag holds the finished episode's final observation, and is read so: "
        f"{count(len(final), 'row')} are not steps, though their rewards count in the next episode's return. "
        "Pass --no-final-rows if they are ordinary steps."
    )
    rows.findings.append(Finding("final_rows", message, "note"))
    final = (
        final[np.isfinite(rows.observations[final]).reshape(len(final), -1).all(axis=1)]
        if len(final)
        else final
    )
    has_final = np.zeros_like(keep)
    has_final[final - 1] = True
    return rows.observations[final], has_final


def _drop_bad_rows(rows: Rows, cuts: Boundaries, keep: Flags, faults: list[Fault], options: Options) -> None:
    bad = np.zeros_like(keep)
    bad[np.concatenate([where for _, where in faults])] = True
    bad &= keep
    if options.bad_rows == "drop":
        episode = np.append(0, np.cumsum(cuts.last[:-1]))
        bad = np.isin(episode, episode[bad]) & keep
    cuts.last[:-1] |= bad[1:]
    keep &= ~bad
    rows.other_rows[DROPPED] = rows.other_rows.get(DROPPED, 0) + int(bad.sum())
    if not keep.any():
        cause = next(finding.message for finding in rows.findings if finding.kind == "non_finite")
        mend = " --bad-rows split keeps the other rows." * (options.bad_rows == "drop")
        raise StitchError(f"Without the bad rows' episodes, no steps are left. {cause}{mend}")
