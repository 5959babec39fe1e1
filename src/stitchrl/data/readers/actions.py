"""Deciding which of a log's actions are choices and which are amounts, and encoding them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.audit.extremes import column_ranges
from stitchrl.data.options import Options
from stitchrl.data.origin import Finding, Places
from stitchrl.data.readers.encoding import MOST_CATEGORIES, as_array, as_floats
from stitchrl.data.readers.rows import Rows
from stitchrl.data.steps import Steps
from stitchrl.errors import StitchError
from stitchrl.spaces import (
    ActionPart,
    Actions,
    ContinuousActions,
    DiscreteActions,
    MixedActions,
    fold,
    named_parts,
)

UNNAMED = ""
MOST_GUESSED_LABELS = 32

type Parts = dict[str, NDArray[Any]]  # each [N, *shape]
type Kinds = dict[str, bool | list[bool]]  # whether a part is discrete, or each of its columns


def parts_of(rows: Rows) -> Parts:
    """The actions by name. An array without names is one part."""
    given, source = rows.actions, rows.places.name
    if isinstance(given, tuple) and len(given) == len(rows.rewards):  # an entry for each step, as from zip
        given = list(given)
    is_series = hasattr(given, "dtype")  # whose index does not name parts
    if is_series or not (named := named_parts(given, tuples=True)):
        array, names = as_array(given, f"actions of {source}"), rows.action_names
        columns = array.reshape(len(array), -1).T if len(names) > 1 else [array]
        named = dict(zip(names or [UNNAMED], columns, strict=True))
    parts = {
        name: as_array(values, f"values of {name or 'actions'!r} in {source}")
        for name, values in named.items()
    }
    return {name: as_floats(part, name) if part.dtype.kind == "f" else part for name, part in parts.items()}


def column_names(name: str, part: NDArray[Any]) -> list[str]:
    name = name or "actions"
    return [name] if part[0].size == 1 else [f"{name}[{index}]" for index in range(part[0].size)]


def decide(parts: Parts, rows: Rows, options: Options, space: Any) -> Kinds:
    """As the user says, else the Gymnasium action `space`, else the log, else by the look of the values."""
    if options.discrete is None and space is not None:
        limits = limits_of(parts, space, rows.places.name)
        return {name: [discrete for _, _, discrete in own] for name, own in limits.items()}
    if (told := rows.discrete if options.discrete is None else options.discrete) is not None:
        return dict(told) if isinstance(told, Mapping) else dict.fromkeys(parts, told)
    wanted = options.categorical or ()
    codes = {fold(name) for name in (wanted.split(",") if isinstance(wanted, str) else wanted)}
    return {
        name: [
            bool(codes & {fold(name), fold(label)})
            or _guess(label, column, len(parts) == 1, part[0].size == 1, rows.findings)
            for label, column in zip(column_names(name, part), _columns(part), strict=True)
        ]
        for name, part in parts.items()
    }


def encode(parts: Parts, kinds: Kinds) -> tuple[Actions, NDArray[Any]]:
    """Logged actions -> their space, and [N] indices or [N, A] floats."""
    pieces = [piece for name, part in parts.items() for piece in _separate(name, part, kinds[name])]
    if not any(discrete for _, _, discrete in pieces):
        names = [label for name, part in parts.items() for label in column_names(name, part)]
        blocks = [as_floats(part, "continuous actions").reshape(len(part), -1) for part in parts.values()]
        floats = np.hstack(blocks) if len(blocks) > 1 else blocks[0]
        return _amounts(floats, () if list(parts) == [UNNAMED] else tuple(names)), floats
    if len(pieces) == 1:
        return _choices(pieces[0][1])
    spaces, blocks = [], []
    for name, part, discrete in pieces:
        if not discrete:
            blocks.append(as_floats(part, f"values of {name!r}").reshape(len(part), -1))
            spaces.append(ActionPart(name=name, space=_amounts(blocks[-1]), shape=part.shape[1:]))
            continue
        space, indices = _choices(part)
        if space.size > MOST_CATEGORIES:
            raise StitchError(
                f"The action {name!r} has {space.size:,} different values, and a choice may have "
                f"{MOST_CATEGORIES:,}. Round it, or let it be read as an amount."
            )
        spaces.append(ActionPart(name=name, space=space))
        blocks.append(indices.astype(np.float32)[:, None])
    return MixedActions(parts=tuple(spaces)), np.hstack(blocks)


def logged(data: Steps) -> Parts:
    """A dataset's actions as its log had them."""
    space = data.task.actions
    if space.kind == "mixed":
        return space.decode(data.actions)
    if space.kind == "continuous" and space.columns:
        return dict(zip(space.columns, np.hsplit(data.actions, space.size), strict=True))
    return {UNNAMED: space.decode(data.actions)}


def refit(datasets: Sequence[Steps]) -> tuple[Actions, NDArray[Any]]:
    """The datasets' actions end to end, in a space of just those."""
    first, named = datasets[0].task.actions, [logged(data) for data in datasets]
    folded = [{fold(name): values for name, values in own.items()} for own in named]
    parts = {
        name: np.concatenate(
            [own[fold(name)] if len(own) > 1 else next(iter(own.values())) for own in folded]
        )
        for name in named[0]
    }
    kinds = {part.name: part.space.kind for part in first.parts} if first.kind == "mixed" else {}
    return encode(parts, {name: kinds.get(name, first.kind) == "discrete" for name in parts})


def encode_masks(
    masks: NDArray[Any], space: Actions, actions: NDArray[Any], first: int, places: Places
) -> NDArray[np.bool_]:
    """Masks with a column for each action number from `first`, or for each label -> [N, labels]."""
    if not isinstance(space, DiscreteActions):
        raise StitchError(
            f"Action masks need one column of discrete actions, but these are {space.kind}. Pass "
            f"{'--discrete, or ' * (space.size == 1)}--action-masks '' to ignore the masks."
        )
    masks = space.encode_masks(masks, first)
    if len(forbidden := np.flatnonzero(masks[np.arange(len(masks)), actions] == 0)):
        label = space.labels[actions[forbidden[0]]]
        raise StitchError(
            f"{places(forbidden[0])}: the action {label!r} was taken, but its mask forbids it. A mask is "
            "true for the actions that are allowed in its own row's state. If the masks are only advice, "
            "pass --action-masks ''."
        )
    return masks


def _columns(part: NDArray[Any]) -> NDArray[Any]:
    """[N, ...] -> [columns, N]."""
    return part.reshape(len(part), -1).T


def _separate(
    name: str, part: NDArray[Any], discrete: bool | list[bool]
) -> Iterator[tuple[str, NDArray[Any], bool]]:
    """A vector that holds a choice becomes a part for each column, as a MultiDiscrete does."""
    if not np.any(discrete) or part[0].size == 1:
        yield name, part, bool(np.any(discrete))
        return
    for index, kind in enumerate(np.broadcast_to(discrete, part[0].size).tolist()):
        yield str(index) if name == UNNAMED else f"{name}/{index}", _columns(part)[index], kind


def _amounts(floats: NDArray[np.float32], names: tuple[str, ...] = ()) -> ContinuousActions:
    low, high = column_ranges(floats)
    return ContinuousActions(low=tuple(low.tolist()), high=tuple(high.tolist()), columns=names)


def _choices(values: NDArray[Any]) -> tuple[DiscreteActions, NDArray[np.int64]]:
    labels = np.unique(values)
    indices = np.searchsorted(labels, values.ravel())
    if labels.dtype.kind != "U":
        # By way of text, so that the float32 nearest to 0.1 is answered as 0.1.
        labels = (
            labels.astype(np.int64)
            if ((labels == labels // 1) & (np.abs(labels) < 2**53)).all()
            else labels.astype(str).astype(float)
        )
    return DiscreteActions(labels=tuple(labels.tolist())), indices


def _guess(
    name: str, column: NDArray[Any], only_part: bool, only_column: bool, findings: list[Finding]
) -> bool:
    """Names and a few integers are choices. Whole floats are too if they are one named column of several."""
    if column.dtype.kind in "Ub":
        return True
    if (column[:100] % 1).any() or (column % 1).any():
        return False
    values, alone = np.unique(column), only_part and only_column
    # Signed numbers are an amount, such as a rounded acceleration, unless they are just down, stay and up.
    few = len(values) <= (3 if values[0] < 0 else min(MOST_GUESSED_LABELS, max(8, len(column) // 4)))
    if not alone and (not few or (len(values) == 1 and column.dtype.kind == "f")):
        return False
    discrete = few and (column.dtype.kind != "f" or (only_column and not only_part))
    other = "--continuous (discrete=False)" if discrete else "--discrete (discrete=True)"
    message = (
        f"The {'actions' if alone else f'values of the action {name!r}'} are {len(values):,} whole numbers "
        f"from {values[0]:g} to {values[-1]:g}, and are read as {'discrete' if discrete else 'continuous'}. "
        f"Pass {other if alone or discrete else f'--categorical {name!r}'} if they are not."
    )
    findings.append(Finding("action_kind", message, "note" if alone or discrete else "warning"))
    return discrete


def limits_of(parts: Parts, space: Any, source: str) -> dict[str, list[tuple[float, float, bool]]]:
    """The limits of each part's columns. Parts are matched by name if they can be, and else by position."""
    from stitchrl.envs import actions

    leaves = actions.leaves(space)
    order = parts if set(parts) == set(leaves) else leaves
    limits = [
        (column.low, column.high, column.discrete)
        for name in order
        for column in actions.columns(leaves[name])
    ]
    columns = [column for part in parts.values() for column in _columns(part)]
    if len(limits) != len(columns) or not all(
        column.dtype.kind != "U" and (not discrete or np.isin(column, np.arange(low, high + 1)).all())
        for column, (low, high, discrete) in zip(columns, limits, strict=True)
    ):
        example = ", ".join(str(part[0]) for part in parts.values())
        raise StitchError(
            f"The actions of {source}, such as {example}, do not all fit the environment's, {space}. "
            "Is the log of another simulator?"
        )
    return {name: [limits.pop(0) for _ in range(part[0].size)] for name, part in parts.items()}
