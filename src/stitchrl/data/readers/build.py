"""From a reader's rows to a Dataset. Every format is checked and cut into episodes here, in one way."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.audit import extremes
from stitchrl.data.episodes import boundaries, jumps
from stitchrl.data.episodes.boundaries import Boundaries, Flags, lengths_of
from stitchrl.data.options import Options
from stitchrl.data.origin import Finding, Origin, count
from stitchrl.data.readers import actions, encoding
from stitchrl.data.readers.rows import Rows
from stitchrl.data.steps import Steps
from stitchrl.envs import catalog
from stitchrl.errors import StitchError
from stitchrl.spaces import Observations, Task

FLAGS = ("terminals", "timeouts", "dones")
PER_STEP = ("rewards", *FLAGS, "action_masks", "action_probs")


def build(rows: Rows, options: Options) -> Steps:
    environment = catalog.choose(options.env, rows.environment)
    # An environment that only the file names is never made.
    traits = catalog.traits(environment) if environment and options.env else catalog.Traits()

    _make_arrays(rows)
    rows.categories = encoding.declared_categories(traits.observation_space) | rows.categories
    space = rows.space or encoding.encode_observations(
        rows, options, [*filter(None, rows.actions), *_action_columns(rows)]
    )
    _check_lengths(rows)
    _note_other_observations(rows, space, traits)
    _make_flags(rows)
    finals, has_final = _take_extra_observations(rows)  # one of `finals` for each row that has one
    bad = _bad_rows(rows, space, finals, options)

    cuts = boundaries.find(rows, options.time_limit or traits.time_limit)
    if rows.next_observations is not None:
        finals, has_final = rows.next_observations, np.ones_like(bad)
    _note_unfinished(rows, cuts)
    keep = np.ones_like(bad)
    carried = np.zeros(len(bad), dtype=np.float32)  # rewards of dropped rows, at the row after
    if not has_final.any() and _has_final_rows(rows, cuts, options):
        finals, has_final = _take_final_rows(rows, cuts, keep, carried)
    if bad.any():
        _drop_bad_rows(rows, cuts, keep, bad, options)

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
    return Steps(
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


def _make_arrays(rows: Rows) -> None:
    if rows.dones is None and rows.not_done is not None:
        rows.dones = 1 - rows.not_done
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
                "evaluated there. Check --env and --observations."
            )
            rows.findings.append(Finding("other_observations", message))


def _make_flags(rows: Rows) -> None:
    for field in FLAGS:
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
    last = np.zeros(steps, dtype=bool)
    if len(observations) == steps:
        return observations[:0], last
    for flags in (rows.terminals, rows.timeouts, rows.dones) if rows.last is None else (rows.last,):
        last |= False if flags is None else flags
    last[-1] = True
    ends = np.flatnonzero(last)
    if len(observations) != steps + len(ends):
        raise StitchError(
            f"{rows.places.name} has {len(observations):,} observations for {steps:,} actions and rewards. "
            f"The lengths must be equal, or each of the {count(len(ends), 'episode')} must have one more "
            "observation."
        )
    extra = ends + np.arange(1, len(ends) + 1)
    rows.observations, rows.last = np.delete(observations, extra, axis=0), last
    return observations[extra], last


def _bad_rows(rows: Rows, space: Observations, finals: NDArray[Any], options: Options) -> Flags:
    """The rows with an empty or non-finite value, which are refused unless the user has said what to do."""
    faults = list(_faults(rows, space, finals))
    if options.bad_rows != "refuse" and "extreme_value" not in options.allowed:
        for role, names, values in _float_arrays(rows, space):
            faults += [
                (found.name, found.rows) for found in extremes.find(values, names, role) if found.absurd
            ]
    bad = np.zeros(len(rows.rewards), dtype=bool)
    for _, where in faults:
        bad[where] = True
    if not faults:
        return bad
    name, where = min(faults, key=lambda fault: fault[1][0])
    if options.bad_rows == "refuse":
        others = f" ({count(bad.sum(), 'row')} have such a value)" if bad.sum() > 1 else ""
        raise StitchError(
            f"{rows.places(where[0])}: {name!r} is empty, NaN or infinite{others}. Mend it, or pass "
            "--bad-rows drop to drop its episode or --bad-rows split to drop the row and split the episode "
            "there."
        )
    message = (
        f"An empty, non-finite or absurd value is in {count(bad.sum(), 'row')}, first in {name!r} at "
        f"{rows.places(where[0])}."
    )
    rows.findings.append(Finding("non_finite", message))
    return bad


def _faults(rows: Rows, space: Observations, finals: NDArray[Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Each column that has empty or non-finite values, with their rows."""
    yield from ((name, np.flatnonzero(empty)) for name, empty in rows.missing.items() if empty.any())
    for _, names, values in _float_arrays(rows, space):
        yield from _non_finite(names, values)
    if rows.last is not None and finals.dtype.kind == "f":
        for name, where in _non_finite(space.names, finals):
            yield f"next {name}", np.flatnonzero(rows.last)[where]


def _non_finite(names: list[str], values: NDArray[Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    if not np.isfinite([values.min(initial=0), values.max(initial=0)]).all():
        broken = ~np.isfinite(values).reshape(len(values), -1)
        for index in np.flatnonzero(broken.any(axis=0)):
            yield names[index], np.flatnonzero(broken[:, index])


def _float_arrays(rows: Rows, space: Observations) -> Iterator[tuple[str, list[str], NDArray[Any]]]:
    """The role, the names of the columns and the values."""
    if space.dtype == "float32":
        yield "observations", space.names, rows.observations
        if rows.next_observations is not None:
            yield "observations", [f"next {name}" for name in space.names], rows.next_observations
    for name, part in rows.actions.items():
        if part.dtype.kind == "f":
            shown = name or rows.names.get("actions", "")
            yield "actions", actions.column_names(shown, part), part
    yield "rewards", [rows.names.get("rewards", "rewards")], rows.rewards


def _note_unfinished(rows: Rows, cuts: Boundaries) -> None:
    flags = [flags for field in FLAGS if (flags := getattr(rows, field)) is not None and flags.any()]
    by_flags = rows.last is None and rows.next_observations is None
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
    return rows.last is None and jumps.resets_lie_at(1, jumps.step_sizes(rows.observations), cuts.last)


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


def _drop_bad_rows(rows: Rows, cuts: Boundaries, keep: Flags, bad: Flags, options: Options) -> None:
    bad = bad & keep
    if options.bad_rows == "drop":
        episode = np.append(0, np.cumsum(cuts.last[:-1]))
        bad = np.isin(episode, episode[bad]) & keep
    cuts.last[:-1] |= bad[1:]
    keep &= ~bad
    rows.other_rows["dropped by --bad-rows"] = int(bad.sum())
    if not keep.any():
        raise StitchError(f"--bad-rows {options.bad_rows} leaves no steps. {rows.findings[0].message}")
