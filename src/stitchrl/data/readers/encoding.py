"""Deciding what a log's observations are, and putting them in the form that training reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.options import Options
from stitchrl.data.origin import Finding
from stitchrl.data.readers import memory, roles
from stitchrl.data.readers.rows import Rows
from stitchrl.errors import StitchError
from stitchrl.spaces import (
    Column,
    Labels,
    Observations,
    named_parts,
)

UNNAMED = "observations"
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


def declared_categories(space: Any) -> dict[str, Labels]:
    """The parts of a Gymnasium observation space that are Discrete."""
    if space is None:
        return {}
    from gymnasium.spaces import Discrete

    from stitchrl.envs.actions import leaves

    return {
        name or UNNAMED: tuple(range(part.start, part.start + part.n))
        for name, part in leaves(space).items()
        if isinstance(part, Discrete)
    }


def is_image(array: Any) -> bool:
    """Of [N, ...]."""
    return (
        getattr(array, "dtype", None) == np.uint8
        and len(array.shape) > 2
        and sorted(array.shape[1:])[-2] >= 16
    )


def check_images(parts: Any, source: str, options: Options) -> list[Finding]:
    """A policy sees one image or one vector. An image is flattened only if it is chosen beside other parts."""
    images = [name for name in parts if is_image(parts[name])] if isinstance(parts, dict) else []
    if not images or len(parts) == 1:
        return []
    others = ",".join(name for name in parts if name not in images)
    message = (
        f"{source} has the image {images[0]!r} beside other parts, but a policy sees one image or one vector."
    )
    if options.observations is None:
        vector = f"--observations '{others}' or " if others else ""
        raise StitchError(f"{message} Choose with {vector}--observations '{images[0]}'.")
    return [Finding("flattened_image", f"{message} Each pixel is read as a number of its own.")]


def encode_observations(rows: Rows, options: Options, action_columns: Sequence[str] = ()) -> Observations:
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
    known = [*sides[0], *action_columns]
    named = roles.find(rows.categorical or options.categorical or (), known, "categorical", rows.places.name)
    columns = []
    for name, array in sides[0].items():
        categories = rows.categories.get(name)
        if categories is None and (name in named or array.dtype.kind == "U"):
            categories = tuple(np.unique(np.concatenate([parts[name] for parts in sides])).tolist())
            if str(categories[0]).lower().endswith((".jpg", ".jpeg", ".png")):
                raise StitchError(
                    f"{rows.places.name}: {name!r} holds the names of image files, which are not read."
                )
            check_categories(name, len(categories))
        columns.append(Column(name=name, shape=array.shape[1:], categories=categories))

    first = sides[0][columns[0].name]
    encoded: list[NDArray[Any]]
    if len(columns) == 1 and is_image(first):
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
            "Leave it out of --observations."
        )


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
