"""Gymnasium's actions as rows of numbers, and which of a policy's columns goes where among them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from numpy.typing import NDArray

from stitchrl.errors import StitchError
from stitchrl.spaces import ActionPart, Actions, Labels, fold


class ActionColumn(NamedTuple):
    """One number of an environment's action."""

    name: str
    low: float
    high: float
    discrete: bool

    def holds(self, value: object) -> bool:
        if not isinstance(value, int | float):
            return False
        return self.low <= value <= self.high and not (self.discrete and value % 1)


def leaves(space: Space[Any], name: str = "") -> dict[str, Space[Any]]:
    """The spaces inside Dicts and Tuples, named as a log's parts are: "arm/0" is the first of the Tuple "arm"."""
    if not isinstance(space, Dict | Tuple):
        return {name: space}
    inner = (leaves(part, f"{name}/{key}".lstrip("/")) for key, part in _parts(space).items())
    return {path: leaf for each in inner for path, leaf in each.items()}


def bounds(leaf: Space[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The least and the greatest action, each in the leaf's shape."""
    match leaf:
        case Box():
            return leaf.low, leaf.high
        case Discrete():
            return np.asarray(leaf.start), np.asarray(leaf.start + leaf.n - 1)
        case MultiDiscrete():
            return leaf.start, leaf.start + leaf.nvec - 1
        case MultiBinary():
            return np.zeros(leaf.shape, dtype=np.int64), np.ones(leaf.shape, dtype=np.int64)
    raise StitchError(f"The environment's actions hold {leaf}, which cannot be learned.")


def columns(space: Space[Any]) -> list[ActionColumn]:
    found = []
    for name, leaf in leaves(space).items():
        low, high = (bound.ravel().tolist() for bound in bounds(leaf))
        discrete = not isinstance(leaf, Box)
        found += [
            ActionColumn(*each, discrete) for each in zip(_names(name, len(low)), low, high, strict=True)
        ]
    return found


def first_action(space: Space[Any]) -> int:
    """The action that the first entry of an environment's mask stands for."""
    return int(space.start) if isinstance(space, Discrete) else 0


def flatten(space: Space[Any], action: Any) -> NDArray[np.float64]:
    """One action -> [columns]. Unlike in Gymnasium's own, a label stays one number."""
    if not isinstance(space, Dict | Tuple):
        return np.asarray(action, dtype=np.float64).reshape(_width(space))
    if len(action) != len(space):
        raise ValueError(f"it has {len(action)} parts")
    return np.concatenate([flatten(part, action[key]) for key, part in _parts(space).items()])


def unflatten(space: Space[Any], rows: NDArray[Any]) -> list[Any]:
    """[B, columns] -> B actions."""
    if not isinstance(space, Dict | Tuple):
        rows = rows if np.issubdtype(space.dtype, np.floating) else rows.round()
        rows = rows.reshape(-1, *space.shape or ()).astype(space.dtype)
        return list(rows) if isinstance(space, Discrete) else list(map(np.asarray, rows))
    parts = _parts(space)
    blocks = np.hsplit(rows, np.cumsum([_width(part) for part in parts.values()])[:-1])
    actions = zip(*map(unflatten, parts.values(), blocks, strict=True), strict=True)
    return [dict(zip(parts, each, strict=True)) if isinstance(space, Dict) else each for each in actions]


class ActionMap:
    """Between a policy's actions and an environment's: by name where both have names, and else by position."""

    def __init__(self, actions: Actions, space: Space[Any]) -> None:
        self.space, self._mixed = space, actions.kind == "mixed"
        self._parts = actions.parts if actions.kind == "mixed" else (ActionPart(name="", space=actions),)
        ours, theirs = [column for part in self._parts for column in _policy_columns(part)], columns(space)
        names, wanted = [name for name, _ in ours], [column.name for column in theirs]
        order = list(range(len(ours)))
        if isinstance(space, Dict | Tuple) or self._mixed:
            if sorted(map(fold, names)) == sorted(map(fold, wanted)):
                places = {fold(name): place for place, name in enumerate(names)}
                order = [places[fold(name)] for name in wanted]
            elif len(ours) > 1 and _are_named(names) and _are_named(wanted):  # a Dict sorts its keys
                raise StitchError(
                    f"The policy's actions are {', '.join(names)}, but the environment's are {', '.join(wanted)}."
                )
        self._order, self._labels = order, [ours[place][1] for place in order]
        if len(ours) != len(theirs) or not all(
            all(map(column.holds, labels)) if labels else not column.discrete
            for column, labels in zip(theirs, self._labels, strict=True)
        ):
            answers = " and ".join(
                f"one of {list(part.space.labels)}"
                if part.space.kind == "discrete"
                else f"{part.space.size} continuous value(s)"
                for part in self._parts
            )
            raise StitchError(
                f"The policy answers with {answers}, but the environment's actions are {space}."
            )

    def to_env(self, answer: NDArray[Any] | Mapping[str, NDArray[Any]]) -> NDArray[np.float64]:
        """What `Agent.act` returns -> [B, columns], for `unflatten`."""
        blocks = [answer[part.name] for part in self._parts] if isinstance(answer, Mapping) else [answer]
        return np.hstack([block.reshape(len(block), -1) for block in blocks], dtype=np.float64)[
            :, self._order
        ]

    def to_policy(self, rows: NDArray[np.float64]) -> Any:
        """The reverse of `to_env`."""
        ends = np.cumsum([len(part.space.label_counts) for part in self._parts])
        blocks = np.hsplit(rows[:, np.argsort(self._order)], ends[:-1])
        named = {part.name: block for part, block in zip(self._parts, blocks, strict=True)}
        return named if self._mixed else blocks[0]

    def knows(self, rows: NDArray[np.float64]) -> NDArray[np.bool_]:
        """[B, columns] -> the same shape, false where a label is not one of the policy's."""
        known = np.ones(rows.shape, dtype=bool)
        for place, labels in enumerate(self._labels):
            if labels:
                known[:, place] = np.isin(rows[:, place], labels)
        return known


def _policy_columns(part: ActionPart) -> list[tuple[str, Labels | None]]:
    if part.space.kind == "discrete":
        return [(part.name, part.space.labels)]
    given = [name.replace("[", "/").replace("]", "") for name in part.space.columns]  # "arm[0]" is "arm/0"
    return [(name, None) for name in given or _names(part.name, part.space.size)]


def _names(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}/{index}".lstrip("/") for index in range(count)]


def _are_named(names: list[str]) -> bool:
    return not all(name.partition("/")[0].isdigit() for name in names)


def _parts(space: Dict | Tuple[Any]) -> dict[Any, Space[Any]]:
    return dict(space.items() if isinstance(space, Dict) else enumerate(space))


def _width(space: Space[Any]) -> int:
    return sum(math.prod(leaf.shape or ()) for leaf in leaves(space).values())
