"""The ways in which tools arrange a log's arrays, each brought to one of two: flat, or a dict for each episode."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.options import Options
from stitchrl.data.origin import Finding
from stitchrl.data.readers import roles, stored
from stitchrl.data.readers.encoding import MOST_CATEGORIES, as_array
from stitchrl.data.readers.rows import last_rows
from stitchrl.data.readers.stored import Arrays, StoredArray
from stitchrl.errors import StitchError
from stitchrl.spaces import Labels, named_parts

EPISODE_INDICES = ("indices", "episode_ends", "episode_starts")
EPISODE_LENGTHS = ("episode_lengths", "traj_lengths", "ep_lengths")


@dataclass
class ArrayLayout:
    pieces: list[Arrays]  # the episodes, or one that is the whole log
    by_episode: bool = False
    tool: str = ""
    outside: list[str] = field(default_factory=list)  # the arrays that belong to no piece
    discrete: bool | None = None
    categories: dict[str, Labels] = field(default_factory=dict)
    other_rows: dict[str, int] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


def arrange(content: Any, source: str, options: Options) -> ArrayLayout:
    if (
        isinstance(content, list) and content and all(map(_is_list_of_dicts, content))
    ):  # of each episode's steps
        return _by_episode([stored.flatten(named_parts(list(steps)) or {}, source) for steps in content])
    if _is_list_of_dicts(content):
        episodes = [stored.flatten(episode, source) for episode in content]
        if not _is_one_step(episodes[0], options):
            return _by_episode(episodes)
        content = {name: [step.get(name) for step in episodes] for name in episodes[0]}
    if not isinstance(content, Mapping):
        raise StitchError(
            f"{source} holds a {type(content).__name__} whose parts have no names. Save a dict of arrays, such as "
            "observations, actions and rewards, or a list of such dicts, one for each episode."
        )
    if getattr(content, "class_name", "").endswith("Buffer"):
        return _stable_baselines_buffer(content, source)
    is_wrapped = not named("actions", stored.flatten(content, source), options)
    content = {
        name: value.read() if _is_packed(value) and (is_wrapped or _has_role(name)) else value
        for name, value in content.items()
    }
    lists = [name for name, value in content.items() if _is_list_of_dicts(value)]
    arrays = stored.flatten(content, source)
    if named("actions", arrays, options):
        return _flat(arrays, source, options)
    if len(lists) == 1 and is_wrapped:
        layout = arrange(content[lists[0]], source, options)
        layout.outside += [str(name) for name in content if name != lists[0]]
        return layout
    return _groups(arrays, source, options) or ArrayLayout([arrays])


def named(role: str, names: Iterable[str], options: Options) -> list[str]:
    """The arrays that would have this role."""
    if not isinstance(wanted := getattr(options, role, None), str | list | tuple):
        return roles.usual(role, list(names))
    with suppress(StitchError):
        return roles.find(wanted, list(names), role, "")
    return []


def natural(name: object) -> list[Any]:
    """Orders "run-2" before "run-10"."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d{1,99})", str(name)))]


def _is_list_of_dicts(value: Any) -> bool:
    return (
        isinstance(value, list | tuple) and bool(value) and all(isinstance(item, Mapping) for item in value)
    )


def _is_packed(value: Any) -> bool:
    return isinstance(value, StoredArray) and bool(value.dtype.hasobject or value.dtype.names)


def _has_role(name: object) -> bool:
    return any(roles.usual(role, [str(name)]) for role in roles.USUAL)


def _is_one_step(record: Arrays, options: Options) -> bool:
    actions, seen, rewards = (named(role, record, options) for role in ("actions", "observations", "reward"))
    if not (actions and seen):
        return False
    is_single = [stored.length(record[name]) is None for name in (actions[0], *rewards)]
    return is_single[0] or (bool(rewards) and all(is_single[1:]) and np.ndim(record[seen[0]]) == 1)


def _by_episode(episodes: list[Arrays]) -> ArrayLayout:
    if not {"obs", "acts", "terminal"} <= set(episodes[0]):
        return ArrayLayout(episodes, by_episode=True)
    for episode in episodes:  # imitation sets its flag at a time limit too
        episode["done"] = episode.pop("terminal", False)
    return ArrayLayout(episodes, by_episode=True, tool="imitation")


def _groups(arrays: Arrays, source: str, options: Options) -> ArrayLayout | None:
    """A group for each episode, as robomimic's "data/demo_0", or one around the whole log."""
    for depth in (1, 2, 3):
        groups: dict[str, Arrays] = defaultdict(dict)
        for name, value in arrays.items():
            if len(parts := name.split("/", depth)) > depth:
                groups["/".join(parts[:depth])][parts[depth]] = value
        contents = {tuple(group) for group in groups.values()}
        with_actions = {names for names in contents if named("actions", names, options)}
        if chosen := sorted((name for name in groups if tuple(groups[name]) in with_actions), key=natural):
            if len(chosen) > 1 or chosen[0][-1:].isdigit():
                layout = _by_episode([groups[name] for name in chosen])
                layout.tool = "robomimic" if chosen[0].startswith("data/demo_") else layout.tool
            else:
                layout = _flat(groups[chosen[0]], source, options)
            inside = {f"{group}/{name}" for group in chosen for name in groups[group]}
            layout.outside += [name for name in arrays if name not in inside]
            return layout
    return None


def _flat(arrays: Arrays, source: str, options: Options) -> ArrayLayout:
    names = stored.with_rows(arrays)
    actions, seen = named("actions", names, options), named("observations", names, options)
    if not (actions and seen):
        return ArrayLayout([arrays])
    size = stored.length(arrays[actions[0]]) or 0
    cells = arrays[actions[0]]
    if isinstance(cells, list) and len({*map(stored.length, cells)} - {None}) > 1:  # a cell is an episode
        own = [name for name in names if stored.length(arrays[name]) == size and not _is_packed(arrays[name])]
        columns = {name: stored.read(arrays[name]) for name in own}
        layout = _by_episode([{name: columns[name][index] for name in own} for index in range(size)])
        layout.outside = [name for name in arrays if name not in own]
        return layout
    layout = ArrayLayout([arrays])
    if {"pos", "full"} <= set(arrays) - set(names):
        _unroll_ring(layout, size)
    guides = [name for role in ("reward", *roles.FLAGS) for name in named(role, names, options)]
    shape, seen_shape = (_shape(arrays[name]) for name in ((guides or actions)[0], seen[0]))
    if (
        guides
        and len(shape) > 1
        and shape[1] > 1
        and len(seen_shape) > 2
        and _shape(cells)[1:2] == shape[1:2]
    ):
        return _lanes(layout, shape[:2], _time_axis(arrays, shape, seen[0], source, options))
    if not (options.episode or named("episode", names, options)):
        _mark_episodes(layout, size)
    return layout


def _shape(value: Any) -> tuple[int, ...]:
    """Of a list, as its first cells have it."""
    if hasattr(value, "shape"):
        return tuple(value.shape)
    return (len(value), *_shape(value[0])) if isinstance(value, list | tuple) and value else ()


def _mark_episodes(layout: ArrayLayout, steps: int) -> None:
    """From a short array of the places at which episodes meet, or of their lengths."""
    arrays = layout.pieces[0]
    if {"obs", "episode_starts", "episode_returns"} <= set(arrays) and not roles.usual("done", list(arrays)):
        layout.tool = (
            "Stable-Baselines"  # which records whole episodes, and each start is the `done` before it
        )
        arrays["dones"] = np.append(np.ravel(stored.read(arrays["episode_starts"]))[1:], True)
    for name in (*EPISODE_INDICES, *EPISODE_LENGTHS):
        if len(_shape(arrays.get(name))) != 1 or _shape(arrays[name])[0] >= steps:
            continue
        marks = np.asarray(stored.read(arrays[name]))
        if (marks.size and marks.dtype.kind not in "iu") or (name == "indices" and "acts" not in arrays):
            continue
        marks = np.cumsum(marks) if name in EPISODE_LENGTHS else marks
        ends = np.append(marks[(marks != 0) & (marks != steps)], steps).astype(np.int64)
        lengths = np.diff(ends, prepend=0)
        if lengths.min() < 1 or (name not in ("indices", "episode_starts") and steps not in marks):
            continue
        for flag in (flag for role in roles.FLAGS for flag in roles.usual(role, list(arrays))):
            if _shape(arrays[flag]) == lengths.shape:
                flags = np.repeat(stored.read(arrays.pop(flag)), lengths) * last_rows(lengths)
                arrays["done" if name == "indices" else flag] = flags
        arrays[name], layout.tool = last_rows(lengths), "imitation" if name == "indices" else layout.tool
        arrays[f"episode ({name})"] = np.cumsum(np.roll(arrays.pop(name), 1))
        return


def _unroll_ring(layout: ArrayLayout, capacity: int) -> None:
    """The rows that were written, the oldest first."""
    arrays = layout.pieces[0]
    cursor, full = int(stored.read(arrays["pos"])), bool(stored.read(arrays["full"]))
    stale = bool(full and arrays.get("optimize_memory_usage"))  # that row holds the newest next observation
    order = np.roll(np.arange(capacity), -cursor)[stale:] if full else slice(cursor)
    for name, value in arrays.items():
        if stored.length(value) == capacity and hasattr(value, "shape") and not _is_packed(value):
            arrays[name] = stored.read(value)[order]
    if unused := int(stale) if full else capacity - cursor:
        layout.other_rows["unfilled"] = unused


def _time_axis(arrays: Arrays, shape: tuple[int, ...], seen: str, source: str, options: Options) -> int:
    """Of arrays that are [steps, environments, ...] or [episodes, steps, ...]: where the states run on."""
    now = as_array(stored.read(arrays[seen]), f"values of {seen!r} in {source}")
    if now.shape[:2] != shape[:2]:
        return int(now.shape[0] == shape[0])
    after = named("next_observations", arrays, options)
    then = np.asarray(stored.read(arrays[after[0]]))[:200, :200] if after else now[:200, :200]
    now, then = (
        np.nan_to_num(side.reshape(*side.shape[:2], -1)[..., :64] * 1.0) for side in (now[:200, :200], then)
    )
    if len(now) == 1:
        return 1
    scale = now.std(axis=(0, 1)) + 1e-12
    down, across = (np.mean(np.abs(gap) / scale) for gap in (then[:-1] - now[1:], then[:, :-1] - now[:, 1:]))
    if min(down, across) >= 0.7 * max(down, across):
        raise StitchError(
            f"The arrays of {source} begin with the axes {shape[:2]}, and their values do not show which of the "
            "two is time. Reshape them to one row for each step, with each episode's rows together."
        )
    return int(across < down)


def _lanes(layout: ArrayLayout, shape: tuple[int, ...], time_axis: int) -> ArrayLayout:
    """Put parallel environments, or episodes of one length, end to end."""
    arrays, steps, lanes = layout.pieces[0], shape[time_axis], shape[1 - time_axis]
    moved: dict[str, NDArray[Any]] = {}
    for name, value in arrays.items():
        own = _shape(value)
        if len(own) > 1 and own[1 - time_axis] == lanes and own[time_axis] - steps in (0, 1):
            moved[name] = np.moveaxis(np.asarray(stored.read(value)), time_axis, 1)
    layout.outside += [name for name in arrays if name not in moved]
    layout.other_rows = {reason: rows * lanes for reason, rows in layout.other_rows.items()}
    if any(array.shape[1] > steps for array in moved.values()):
        layout.pieces = [{name: array[lane] for name, array in moved.items()} for lane in range(lanes)]
        layout.by_episode = True
        return layout
    flat = {name: array.reshape(lanes * steps, *array.shape[2:]) for name, array in moved.items()}
    starts = (roles.usual("starts", list(flat)) or ["episode_starts"])[0]
    flat[starts] = (np.ravel(flat.get(starts, False)) != 0) | (np.arange(lanes * steps) % steps == 0)
    layout.pieces = [flat]
    return layout


def _stable_baselines_buffer(buffer: Mapping[str, Any], source: str) -> ArrayLayout:
    """As `save_replay_buffer` writes it: a ring of [steps, environments, ...]."""
    space = buffer["action_space"]
    arrays = stored.flatten({k: v for k, v in buffer.items() if not k.endswith(("_space", "_shape"))}, source)
    if not buffer.get("handle_timeout_termination", True):
        del arrays["timeouts"]
    layout = ArrayLayout([arrays], tool="Stable-Baselines3", discrete=space.class_name != "Box")
    if (seen := buffer["observation_space"]).class_name == "Discrete" and seen["n"] <= MOST_CATEGORIES:
        first = int(seen.get("start", 0))
        for name in roles.usual("observations", list(arrays)) + roles.usual(
            "next_observations", list(arrays)
        ):
            arrays[name] = arrays[name][..., 0]
        layout.categories["observations"] = tuple(range(first, first + int(seen["n"])))
    _unroll_ring(layout, len(arrays["rewards"]))
    actions = arrays["actions"]
    if not len(actions):
        raise StitchError(f"{source} is a replay buffer without any steps.")
    if space.class_name == "Box" and "dones" in arrays and np.abs(actions).max() <= 1:
        low, high = np.ravel(space["low"]), np.ravel(space["high"])
        if np.isfinite(high - low).all() and ((low != -1) | (high != 1)).any():
            arrays["actions"] = low + (actions + 1) / 2 * (high - low)
            message = (
                "Stable-Baselines3 stores actions from -1 to 1. They are mapped back to their own range."
            )
            layout.findings.append(Finding("rescaled_actions", message, "note"))
    layout = _lanes(layout, arrays["rewards"].shape[:2], time_axis=0)
    layout.outside = [name for name in layout.outside if stored.length(arrays[name])]
    return layout
