"""Deciding what a log's observations and actions are, and putting them in the form that training reads."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.audit.extremes import column_ranges
from stitchrl.data.options import Options
from stitchrl.data.origin import Finding, Places
from stitchrl.data.readers import memory, roles
from stitchrl.data.readers.rows import Rows
from stitchrl.errors import StitchError
from stitchrl.spaces import (
    Actions,
    Column,
    ContinuousActions,
    DiscreteActions,
    Labels,
    Observations,
    named_parts,
)

UNNAMED = "observations"
MOST_GUESSED_ACTIONS = 32
MOST_CATEGORIES = 1000


def as_array(values: Any, what: str) -> NDArray[Any]:
    """An array of numbers or of text, with a row axis."""
    try:
        array = np.asarray(values)
        if array.dtype.kind == "O" and array.ndim:
            array = np.asarray([np.nan if value is None else value for value in array.tolist()])
    except (TypeError, ValueError) as error:
        raise StitchError(f"The {what} do not form an array: their rows must all have one shape.") from error
    if array.ndim == 0 or array.dtype.kind not in "fiubUS" or 0 in array.shape[1:]:
        raise StitchError(
            f"The {what} must be numbers or names, one row for each step, not {array.dtype} {array.shape}."
        )
    return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array


def as_floats(array: NDArray[Any], what: str) -> NDArray[np.float32]:
    if array.dtype.kind == "U":
        raise StitchError(f"The {what} must be numbers, not text such as {str(array.flat[0])!r}.")
    with np.errstate(over="ignore"):  # infinities are reported with their place
        return np.ascontiguousarray(array, dtype=np.float32)


def declared_categories(space: Any, name: str = "") -> dict[str, Labels]:
    """The parts of a Gymnasium observation space that are Discrete."""
    if hasattr(space, "spaces"):
        inner = space.spaces.items() if isinstance(space.spaces, dict) else enumerate(space.spaces)
        found = [declared_categories(part, f"{name}/{key}".lstrip("/")) for key, part in inner]
        return {key: labels for part in found for key, labels in part.items()}
    if type(space).__name__ == "Discrete":
        return {name or UNNAMED: tuple(range(space.start, space.start + space.n))}
    return {}


def encode_observations(rows: Rows, options: Options) -> Observations:
    """Replace the rows' observations and next observations by [N, D] floats or uint8 images."""
    sides = [
        _parts(side, len(rows.rewards))
        for side in (rows.observations, rows.next_observations)
        if side is not None
    ]
    shapes = [{name: array.shape[1:] for name, array in parts.items()} for parts in sides]
    if shapes[0] != shapes[-1]:
        raise StitchError(
            f"The next observations, {shapes[1]}, are not shaped as the observations, {shapes[0]}."
        )
    named = roles.find(
        rows.categorical or options.categorical or (), list(sides[0]), "categorical", rows.places.name
    )
    columns = []
    for name, array in sides[0].items():
        categories = rows.categories.get(name)
        if categories is None and (name in named or array.dtype.kind == "U"):
            categories = tuple(np.unique(np.concatenate([parts[name] for parts in sides])).tolist())
            check_categories(name, len(categories))
        columns.append(Column(name=name, shape=array.shape[1:], categories=categories))

    first = sides[0][columns[0].name]
    is_image = (
        len(columns) == 1 and first.dtype == np.uint8 and first.ndim > 2 and sorted(first.shape[1:])[-2] >= 16
    )
    encoded: list[NDArray[Any]]
    if is_image:
        space = Observations(shape=first.shape[1:], dtype="uint8", columns=tuple(columns))
        encoded = [np.ascontiguousarray(parts[columns[0].name], dtype=np.uint8) for parts in sides]
    else:
        space = Observations(shape=(sum(column.width for column in columns),), columns=tuple(columns))
        if any(column.categories for column in columns):
            memory.Budget(rows.places.name).take(8 * len(first) * space.shape[0] * len(sides))
        encoded = [_flatten(parts, columns) for parts in sides]
    rows.observations, rows.next_observations = encoded[0], encoded[1] if len(sides) > 1 else None
    is_plain = columns == [Column(name=UNNAMED, shape=space.shape)]
    return space.model_copy(update={"columns": ()}) if is_plain else space


def check_categories(name: str, number: int) -> None:
    if number > MOST_CATEGORIES:
        raise StitchError(
            f"The observation {name!r} has {number:,} different values, too many to be categories. "
            "Choose the observations with --observations."
        )


def guess_discrete(actions: NDArray[Any], findings: list[Finding]) -> bool:
    """Names are discrete, and so is one column of a few integers. Floats never are."""
    if actions.dtype.kind in "Ub":
        return actions[0].size == 1
    if (actions[:100] != actions[:100].round()).any() or (actions != actions.round()).any():
        return False
    if actions[0].size > 1:
        message = (
            "The actions are several columns of whole numbers, and are read as continuous. If they are "
            "choices, join them into one column."
        )
        findings.append(Finding("action_kind", message, "note"))
        return False
    values = np.unique(actions)
    # Signed numbers are an amount, such as a rounded acceleration, unless they are just down, stay and up.
    few = len(values) <= (3 if values[0] < 0 else min(MOST_GUESSED_ACTIONS, max(8, len(actions) // 4)))
    discrete = few and actions.dtype.kind != "f"
    kind, other = ("discrete", "--continuous") if discrete else ("continuous", "--discrete")
    message = (
        f"The actions are {len(values):,} whole numbers from {values[0]:g} to {values[-1]:g}, and are read "
        f"as {kind}. Pass {other} (discrete={not discrete}) if they are not."
    )
    findings.append(Finding("action_kind", message, "note"))
    return discrete


def encode_actions(
    actions: NDArray[Any], discrete: bool, names: tuple[str, ...] = ()
) -> tuple[Actions, NDArray[Any]]:
    """Logged actions -> their space, and [N] indices or [N, A] floats."""
    if not discrete:
        floats = as_floats(actions, "continuous actions").reshape(len(actions), -1)
        low, high = column_ranges(floats)
        return ContinuousActions(low=tuple(low.tolist()), high=tuple(high.tolist()), columns=names), floats
    if actions[0].size != 1:
        raise StitchError(
            f"Discrete actions are one value for each step, but these have shape {actions.shape[1:]}. "
            "Join them into one column, or pass --continuous."
        )
    labels = np.unique(actions)
    indices = np.searchsorted(labels, actions.ravel())
    if labels.dtype.kind != "U":
        # By way of text, so that the float32 nearest to 0.1 is answered as 0.1.
        labels = (
            labels.astype(np.int64) if (labels == labels // 1).all() else labels.astype(str).astype(float)
        )
    return DiscreteActions(labels=tuple(labels.tolist())), indices


def encode_masks(
    masks: NDArray[Any], space: Actions, actions: NDArray[Any], first: int, places: Places
) -> NDArray[np.bool_]:
    """Masks with a column for each action number from `first`, or for each label -> [N, labels]."""
    if not isinstance(space, DiscreteActions):
        raise StitchError("Action masks need discrete actions, but these are continuous. Pass --discrete.")
    masks = space.encode_masks(masks, first)
    if len(forbidden := np.flatnonzero(masks[np.arange(len(masks)), actions] == 0)):
        label = space.labels[actions[forbidden[0]]]
        raise StitchError(
            f"{places(forbidden[0])}: the action {label!r} was taken, but its mask forbids it. A mask is "
            "true for the actions that are allowed in its own row's state. If the masks are only advice, "
            "pass --action-masks ''."
        )
    return masks


def _parts(observations: Any, steps: int) -> dict[str, NDArray[Any]]:
    # A tuple is a Tuple observation's arrays, unless it has an entry for each step, as zip makes it.
    named = named_parts(
        observations, tuples=isinstance(observations, tuple) and len(observations) < steps
    ) or {UNNAMED: observations}
    parts = {name: as_array(values, f"values of {name!r}") for name, values in named.items()}
    if len({len(array) for array in parts.values()}) > 1:
        sizes = ", ".join(f"{name} {len(array):,}" for name, array in parts.items())
        raise StitchError(f"The parts of the observations differ in length: {sizes}.")
    return parts


def _flatten(parts: dict[str, NDArray[Any]], columns: list[Column]) -> NDArray[np.float32]:
    blocks = [column.encode(parts[column.name]) for column in columns]
    return np.ascontiguousarray(blocks[0]) if len(blocks) == 1 else np.concatenate(blocks, axis=1)
