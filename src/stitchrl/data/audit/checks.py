"""The checks that a dataset gets once it is read. Each yields findings."""

from collections.abc import Iterator
from typing import Any
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.audit import extremes
from stitchrl.data.dataset import Dataset
from stitchrl.data.episodes import jumps
from stitchrl.data.origin import Finding, count
from stitchrl.data.readers.rows import last_rows
from stitchrl.spaces import Labels, is_constant


def run(data: Dataset) -> Iterator[Finding]:
    yield from _values(data)
    if isinstance(planned := data.recipe.get("steps"), int) and data.steps < planned:
        message = (
            f"The log has {data.steps:,} of its {planned:,} steps. Repeat its `collect` command to finish it."
        )
        yield Finding("unfinished_log", message)
    for column in data.task.observations.columns:
        yield from _spellings(repr(column.name), column.categories or ())
    for name, labels, codes in action_columns(data):
        if labels and not isinstance(labels[0], str):  # a sentinel among the codes
            logged = np.array(labels, dtype=np.float32)[codes.astype(np.intp)]
            yield from (
                _extreme(data, found) for found in extremes.find(logged, [name or "action"], "actions")
            )
        yield from _spellings(repr(name) if name else "the actions", labels or ())
        if labels and len(labels) == 1:
            message = f"The only logged {name or 'action'} is {labels[0]!r}, so no other is learned."
            yield Finding("one_action", message)
    if data.on_disk:  # the other checks would read every frame
        yield from _copies(data, data.episode_digests[data.lengths >= 5])
    elif data.sequential and data.steps > data.episodes:
        sizes, last = jumps.step_sizes(data.observations), last_rows(data.lengths)
        yield from _jumps(data, sizes, last)
        yield from _repeated_rows(data, np.flatnonzero((sizes == 0) & ~last[:-1]))
        yield from _repeated_episodes(data)


def action_columns(data: Dataset) -> Iterator[tuple[str, Labels | None, NDArray[Any]]]:
    """Each encoded column's name, its labels if it is a choice, and its values [N]."""
    space, columns = data.task.actions, iter(data.actions.reshape(data.steps, -1).T)
    for name, own in [(p.name, p.space) for p in space.parts] if space.kind == "mixed" else [("", space)]:
        if own.kind == "discrete":
            yield name, own.labels, next(columns)
        else:
            names = [name] if own.size == 1 else [f"{name}[{index}]" for index in range(own.size)]
            yield from ((label, None, next(columns)) for label in (names if name else own.names))


def _values(data: Dataset) -> Iterator[Finding]:
    columns = {"rewards": (data.rewards[:, None], ["reward"])}
    if data.observations.ndim == 2:
        columns = {"observations": (data.observations, data.task.observations.names), **columns}
    if amounts := {index: name for index, (name, labels, _) in enumerate(action_columns(data)) if not labels}:
        values = data.actions[:, list(amounts)] if data.task.actions.kind == "mixed" else data.actions
        columns["actions"] = (values, list(amounts.values()))
    for role, (values, names) in columns.items():
        low, high = extremes.column_ranges(values)
        for index in np.flatnonzero(~(np.isfinite(low) & np.isfinite(high))):
            place = data.source.places(np.isfinite(values[:, index]).argmin())
            yield Finding("non_finite", f"{place}: {names[index]!r} is NaN or infinite.", "error")
        for found in extremes.find(values, names, role, last_rows(data.lengths)):
            yield _extreme(data, found)
        if role == "observations":
            yield from _final_values(data, low, high)
            yield from _coarse_columns(low, high, names)
        constant = [repr(names[index]) for index in np.flatnonzero(is_constant(low, high))]
        if constant and role != "rewards":
            listed = ", ".join(constant[:5]) + (f" and {len(constant) - 5} more" if len(constant) > 5 else "")
            effect = "ignore them" if role == "observations" else "answer with those values"
            yield Finding(
                "constant_column", f"Some {role} never change, so the policy will {effect}: {listed}."
            )
        elif constant and not (low[0] and data.terminated.any()):  # a step cost counts if episodes end
            message = f"Every reward is {low[0]:g}, so no behaviour is better than another. Check --reward."
            yield Finding("constant_reward", message)
        elif role == "rewards" and data.sequential and data.episodes > 2 and not np.ptp(data.returns):
            message = "Every episode has the same return, so the log does not show which behaviour is better."
            yield Finding("constant_return", message)


def _extreme(data: Dataset, found: extremes.Extreme) -> Finding:
    others = f" ({count(len(found.rows), 'row')} are that far out)" if len(found.rows) > 1 else ""
    message = (
        f"{data.source.places(found.rows[0])}: {found.name!r} is {found.value:.6g}, but its usual "
        f"values are {found.usual[0]:.4g} to {found.usual[1]:.4g}{others}."
    )
    if found.absurd:
        message += (
            " It would set the column's scale. Mend it, or pass --bad-rows drop to drop "
            "its episode or --bad-rows split to drop the row."
        )
    return Finding("extreme_value", message, "error" if found.absurd else "warning")


def _coarse_columns(low: NDArray[Any], high: NDArray[Any], names: list[str]) -> Iterator[Finding]:
    resolution = np.spacing(np.maximum(-low, high))
    for index in np.flatnonzero((high - low < 100 * resolution) & ~is_constant(low, high))[:3]:
        message = (
            f"{names[index]!r} varies by only {high[index] - low[index]:.3g} around {low[index]:.6g}, where "
            f"float32 rounds to steps of {resolution[index]:.3g}. Subtract an offset to keep its detail."
        )
        yield Finding("coarse_column", message)


def _final_values(data: Dataset, low: NDArray[Any], high: NDArray[Any]) -> Iterator[Finding]:
    """Final observations do not set the scaling, but an absurd one would still poison the values."""
    reach = 1000 * np.maximum(-low, high, dtype=np.float64).clip(min=1)
    far = ~(np.abs(data.final_observations) <= reach) & np.isfinite(reach)
    if far.any():
        episode, index = np.argwhere(far)[0]
        place, name = data.source.places(data.offsets[episode + 1] - 1), data.task.observations.names[index]
        message = (
            f"{place}: the next value of {name!r} is {data.final_observations[episode, index]:.6g}, far "
            "beyond all others."
        )
        yield Finding("extreme_value", message, "error")


def _spellings(name: str, labels: Labels) -> Iterator[Finding]:
    seen: dict[str, str] = {}
    for label in (label for label in labels if isinstance(label, str)):
        if (other := seen.setdefault(normalize("NFKC", label).casefold().rstrip("."), label)) != label:
            message = f"{other!r} and {label!r} in {name} would count as different values. Spell them alike."
            yield Finding("similar_labels", message, "error")
            return


def _jumps(data: Dataset, sizes: NDArray[np.float32], last: NDArray[np.bool_]) -> Iterator[Finding]:
    places, ends, inside = data.source.places, np.flatnonzero(last[:-1]), ~last[:-1]
    for shift in () if data.has_final.all() else (-1, 1, -2, 2):
        if jumps.resets_lie_at(shift, sizes, last):
            where = f"{count(abs(shift), 'row')} {'before' if shift < 0 else 'after'}"
            message = (
                f"The observations jump {where} the episodes' ends, not at them (see {places(ends[0])}). "
                "Move each flag to the row of its episode's last action."
            )
            yield Finding("flags_out_of_step", message, "error")
            return
    leaps = np.flatnonzero(inside & (sizes > max(10, np.median(sizes[ends]) / 4 if len(ends) else 0)))
    # Where large steps are a smooth tail of the ordinary ones, they are the task's own.
    if len(leaps) > (inside & (sizes > 4)).sum() / 2:
        message = (
            f"The observations jump as in a reset, but no episode ends, at {count(len(leaps), 'row')}, "
            f"first at {places(leaps[0] + 1)}. Look for missing flags, or name the episodes' column with "
            "--episode."
        )
        yield Finding("unflagged_jump", message)


def _repeated_rows(data: Dataset, still: NDArray[np.intp]) -> Iterator[Finding]:
    """A state may stand still, but hardly with the same real-valued action and reward, in a few rows only."""
    has_time = "time" in data.source.columns.values()  # then its reader has already looked
    if all(data.task.actions.label_counts) or len(still) > data.steps / 10 or has_time:
        return
    for column in (data.rewards, data.actions, data.observations):
        still = still[(column[still] == column[still + 1]).all(axis=tuple(range(1, column.ndim)))]
    if len(still):
        place = data.source.places(still[0] + 1)
        yield Finding(
            "repeated_row", f"{place} repeats the row before it ({count(len(still), 'row')} in all)."
        )


def _repeated_episodes(data: Dataset) -> Iterator[Finding]:
    long = np.flatnonzero(data.lengths >= 5)
    first, last = data.observations[data.offsets[long]], data.observations[data.offsets[long + 1] - 1]
    if (first == first.round()).all():  # in a grid, whole episodes do recur
        return
    actions = np.add.reduceat(data.actions, data.offsets[:-1])[long]
    marks = np.column_stack([first, last, actions, data.lengths[long], data.returns[long]])
    yield from _copies(data, marks)


def _copies(data: Dataset, marks: NDArray[Any]) -> Iterator[Finding]:
    if copies := len(marks) - len({row.tobytes() for row in marks}):
        message = (
            f"There are copies of other episodes ({copies:,} of {data.episodes:,}). Was a log added twice?"
        )
        yield Finding("repeated_episodes", message)
