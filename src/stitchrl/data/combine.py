"""Taking episodes out of a dataset, and joining datasets."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data import likeness
from stitchrl.data.origin import Finding, Origin, Places
from stitchrl.data.readers import actions as logged_actions
from stitchrl.data.steps import EXTRAS, PER_EPISODE, PER_STEP, Steps
from stitchrl.data.storage.frames import Frames
from stitchrl.errors import DifferentTasks, StitchError
from stitchrl.spaces import Actions, DiscreteActions, Observations, Task, fold


def select[D: Steps](data: D, episodes: NDArray[Any]) -> D:
    """The given episodes, under the same task."""
    lengths = data.lengths[episodes]
    offsets = np.append(0, np.cumsum(lengths))
    steps = np.arange(offsets[-1]) + np.repeat(data.offsets[episodes] - offsets[:-1], lengths)
    arrays: dict[str, Any] = {}
    for name in (*PER_STEP, *PER_EPISODE):
        if name == "observations" and data.on_disk:
            arrays[name] = Frames.of(data.observations, data.offsets).select(episodes)
        elif name == "action_masks" and (row := _only_mask(data)) is not None:
            arrays[name] = np.broadcast_to(row, (len(steps), row.size))
        elif (array := getattr(data, name)) is not None:
            arrays[name] = array[steps if name in PER_STEP else episodes]
    # How the log was read is no longer true of a part of it, but its faults must still stop training.
    errors = tuple(finding for finding in data.source.findings if finding.severity == "error")
    origin = replace(data.source, places=data.source.places[steps], other_rows={}, findings=errors)
    return replace(data, **arrays, offsets=offsets, origin=origin, recipe={})


def random_episodes(data: Steps, fraction: float, seed: int = 0) -> NDArray[np.bool_]:
    """A mask [E] with that `fraction` of them, but at least one, and not all."""
    if not 0 < fraction < 1 or data.episodes < 2:
        raise StitchError(
            f"Splitting needs a fraction between 0 and 1 and at least 2 episodes, not {fraction} and "
            f"{data.episodes}."
        )
    size = min(max(round(fraction * data.episodes), 1), data.episodes - 1)
    return np.random.default_rng(seed).permutation(data.episodes).argsort() < size


def join[D: Steps](parts: Sequence[D]) -> D:
    """All the episodes, with the actions and categories that any of them has."""
    if not parts:
        raise StitchError("There are no datasets to join.")
    doubts = [finding for part in parts[1:] for finding in check_same_task(parts[0], part)]
    environments = [part.task.environment for part in parts if part.task.environment]
    if others := [
        other
        for other in environments
        if (other.id, other.kwargs) != (environments[0].id, environments[0].kwargs)
    ]:
        raise DifferentTasks(
            f"Logs of different environments cannot be joined: {environments[0].id} "
            f"{environments[0].kwargs} and {others[0].id} {others[0].kwargs}. If they are one task, name it "
            "with --env."
        )

    space = _all_categories([part.task.observations for part in parts])
    on_disk = any(part.on_disk for part in parts)
    observations: Any = (
        Frames.join([Frames.of(part.observations, part.offsets) for part in parts])
        if on_disk
        else np.concatenate([_widen(part.observations, part, space) for part in parts])
    )
    action_space, actions = _join_actions(parts, keep_labels=on_disk or parts[0].task.is_atari)
    masks = _join_masks(parts, action_space) if isinstance(action_space, DiscreteActions) else None
    earlier = _concatenate(parts, "earlier_rewards", zero_if_absent=True)
    expressions = {part.reward_expression for part in parts}
    return type(parts[0])(
        task=Task(observations=space, actions=action_space, environment=next(iter(environments), None)),
        observations=observations,
        actions=actions,
        rewards=np.concatenate([part.rewards for part in parts]),
        offsets=np.append(0, np.cumsum(np.concatenate([part.lengths for part in parts]))),
        terminated=np.concatenate([part.terminated for part in parts]),
        final_observations=np.concatenate([_widen(part.final_observations, part, space) for part in parts]),
        has_final=np.concatenate([part.has_final for part in parts]),
        action_masks=masks,
        sequential=all(part.sequential for part in parts),
        earlier_rewards=earlier if earlier is not None and earlier.any() else None,
        origin=_join_origins([part.source for part in parts], doubts[:3]),
        frame_digests=np.concatenate([part.episode_digests for part in parts]) if on_disk else None,
        continuing=all(part.continuing for part in parts),
        reward_expression=expressions.pop() if len(expressions) == 1 else None,
        **{name: _concatenate(parts, name, extra.zero_if_absent) for name, extra in EXTRAS.items()},
    )


def _concatenate(parts: Sequence[Steps], name: str, zero_if_absent: bool) -> Any:
    """A column that some of the logs may lack."""
    columns = [getattr(part, name) for part in parts]
    present = [column for column in columns if column is not None]
    if not present or (len(present) < len(parts) and not zero_if_absent):
        return None
    sizes = [part.steps if name in PER_STEP else part.episodes for part in parts]
    return np.concatenate(
        [
            np.zeros(size, present[0].dtype) if own is None else own
            for own, size in zip(columns, sizes, strict=True)
        ]
    )


def check_same_task(this: Steps, that: Steps) -> list[Finding]:
    def outline(task: Task) -> tuple[str, str]:
        seen = task.observations
        columns = sorted(
            f"{fold(column.name)}{list(column.shape) or ''}{_kind_of_labels(column.categories)}"
            for column in seen.columns
        )
        return ", ".join(columns) or f"{seen.dtype} {seen.shape}", _outline(task.actions)

    for what, one, other in zip(
        ("observations", "actions"), outline(this.task), outline(that.task), strict=True
    ):
        if one != other:
            raise DifferentTasks(
                f"Logs of different tasks cannot be joined. The {what} of {this.source.places.name} are "
                f"{one}, but those of {that.source.places.name} are {other}."
            )
    if (doubt := likeness.doubt(this, that)) == "none":
        return []
    message = (
        f"{this.source.places.name} and {that.source.places.name} have equal sizes, but their states move so "
        "differently that they look like two tasks."
    )
    if doubt == "grave" and "different_tasks" not in this.source.allowed | that.source.allowed:
        raise DifferentTasks(
            f"{message} If they are one, name it with --env, or pass --allow different_tasks."
        )
    return [Finding("different_tasks", f"{message} They are joined as one.")]


def _outline(actions: Actions) -> str:
    if actions.kind == "mixed":
        return ", ".join(sorted(f"{fold(part.name)}: {_outline(part.space)}" for part in actions.parts))
    if actions.kind == "discrete":
        return f"discrete{_kind_of_labels(actions.labels)}"
    names = ", ".join(sorted(map(fold, actions.columns))) if actions.size > 1 else ""
    return f"continuous ({names or actions.size})"


def _kind_of_labels(labels: Sequence[object] | None) -> str:
    return "" if labels is None else " (names)" if isinstance(labels[0], str) else " (numbers)"


def _all_categories(spaces: list[Observations]) -> Observations:
    everyones = [column for space in spaces for column in space.columns]
    columns = []
    for column in spaces[0].columns:
        labels = {
            label
            for other in everyones
            if fold(other.name) == fold(column.name)
            for label in other.categories or ()
        }
        columns.append(column.model_copy(update={"categories": tuple(sorted(labels)) or None}))
    if not any(column.categories for column in columns):
        return spaces[0]
    return Observations(shape=(sum(column.width for column in columns),), columns=tuple(columns))


def _widen(observations: NDArray[Any], part: Steps, space: Observations) -> NDArray[Any]:
    """A part's observations, with their columns in the order of the joined space."""
    own = part.task.observations
    if own == space or space.dtype == "uint8":
        return observations
    spelling = {fold(column.name): column.name for column in space.columns}
    columns = tuple(column.model_copy(update={"name": spelling[fold(column.name)]}) for column in own.columns)
    position = {name: index for index, name in enumerate(space.names)}
    wide = np.zeros((len(observations), *space.shape), dtype=np.float32)
    wide[:, [position[name] for name in own.model_copy(update={"columns": columns}).names]] = observations
    return wide


def _join_actions(parts: Sequence[Steps], keep_labels: bool) -> tuple[Actions, NDArray[Any]]:
    """The space is that of the logged actions, or keeps the unused labels too, as Atari's 18 must."""
    first = parts[0].task.actions
    if isinstance(first, DiscreteActions) and keep_labels:
        labels = [_labels(part) for part in parts]
        space = DiscreteActions(labels=tuple(np.unique(np.concatenate(labels)).tolist()))
        indices = [space.encode(own)[part.actions] for part, own in zip(parts, labels, strict=True)]
        return space, np.concatenate(indices)
    return logged_actions.refit(parts)


def _labels(data: Steps) -> NDArray[Any]:
    return np.asarray(data.task.actions.decode(np.arange(data.task.actions.size)))


def _only_mask(data: Steps) -> NDArray[np.bool_] | None:
    """The row that a frame store's masks repeat, if they take the memory of only one."""
    masks = data.action_masks
    return masks[0] if data.on_disk and masks is not None and masks.strides[0] == 0 else None


def _join_masks(parts: Sequence[Steps], space: DiscreteActions) -> NDArray[np.bool_] | None:
    if all(part.action_masks is None for part in parts):
        return None
    row = _only_mask(parts[0])
    if row is not None and all(
        part.task.actions == space and np.array_equal(_only_mask(part), row) for part in parts
    ):
        return np.broadcast_to(row, (sum(part.steps for part in parts), space.size))
    return np.concatenate([_masks(part, space) for part in parts])


def _masks(part: Steps, space: DiscreteActions) -> NDArray[np.bool_]:
    """A log without masks allowed everything. One with masks says nothing for actions that it never took."""
    if part.action_masks is None:
        return np.ones((part.steps, space.size), dtype=bool)
    labels = _labels(part)
    kept = np.isin(labels, space.labels)
    masks = np.zeros((part.steps, space.size), dtype=bool)
    masks[:, space.encode(labels[kept])] = part.action_masks[:, kept]
    return masks


def _join_origins(origins: list[Origin], findings: list[Finding]) -> Origin:
    return Origin(
        places=Places.join([origin.places for origin in origins]),
        format=", ".join(dict.fromkeys(origin.format for origin in origins)),
        columns={name: use for origin in origins for name, use in origin.columns.items()},
        other_rows=dict(sum((Counter(origin.other_rows) for origin in origins), Counter[str]())),
        findings=(*dict.fromkeys(finding for origin in origins for finding in origin.findings), *findings),
        allowed=frozenset.intersection(*(origin.allowed for origin in origins)),
    )
