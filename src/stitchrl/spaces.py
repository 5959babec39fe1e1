"""What a task's observations and actions look like. A dataset has one `Task`, and its policies keep it."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, JsonValue

from stitchrl.errors import StitchError, choices

Labels = tuple[int, ...] | tuple[float, ...] | tuple[str, ...]


class Record(BaseModel):
    """A frozen value that is stored as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Column(Record):
    """A named part of an observation: a table's column, or an entry of a Dict or Tuple."""

    name: str
    shape: tuple[int, ...] = ()
    categories: Labels | None = None

    @property
    def width(self) -> int:
        return math.prod(self.shape) * len(self.categories or (0,))

    def encode(self, values: Any) -> NDArray[np.float32]:
        """[B, *shape] -> [B, width], with categories one-hot."""
        what = f"Column {self.name!r}"
        array = numbers(values, what) if self.categories is None else np.asarray(values)
        if array.shape == self.shape:  # one value, without a batch axis
            array = array[None]
        if math.prod(array.shape[1:]) != math.prod(self.shape):
            raise StitchError(f"{what} must have shape {_batch(self.shape)}, not {array.shape}.")
        if self.categories is not None:
            array = _indices(array, self.categories, what)[..., None] == np.arange(len(self.categories))
        return array.reshape(len(array), self.width).astype(np.float32, copy=False)


class Observations(Record):
    shape: tuple[int, ...]  # as encoded: (D,), or an image's
    dtype: Literal["float32", "uint8"] = "float32"  # uint8 is for images
    columns: tuple[Column, ...] = ()  # the parts in their order; none for a plain vector or image

    @property
    def names(self) -> list[str]:
        """A name for each of the D encoded numbers."""
        names = []
        for column in self.columns or [Column(name="observations", shape=self.shape)]:
            for index in range(math.prod(column.shape)):
                name = f"{column.name}[{index}]" if column.shape else column.name
                names += [f"{name}={label}" for label in column.categories or ()] or [name]
        return names

    def encode(self, observations: Any) -> NDArray[Any]:
        """A batch in the user's form -> [B, *shape], checked to be finite."""
        if self.columns and not self._is_encoded(observations):
            observations = self._join(observations)
        array = numbers(observations, "Observations")
        if array.shape[1:] != self.shape:
            raise StitchError(f"Observations must have shape {_batch(self.shape)}, not {array.shape}.")
        if self.dtype == "uint8":
            if not ((array >= 0) & (array <= 255) & (array == array.round())).all():
                raise StitchError("Images must hold whole numbers from 0 to 255.")
            return array.astype(np.uint8)
        if not np.isfinite(array).all():
            row, index = np.argwhere(~np.isfinite(array))[0, :2]
            raise StitchError(f"Observation {row} of the batch is NaN or infinite in {self.names[index]!r}.")
        return array

    def _is_encoded(self, batch: Any) -> bool:
        if (
            isinstance(batch, list) and batch and isinstance(batch[0], np.ndarray)
        ):  # one from each environment
            batch = batch[0][None]
        return isinstance(batch, np.ndarray) and batch.shape[1:] == self.shape and batch.dtype.kind in "fiub"

    def _join(self, batch: Any) -> NDArray[np.float32]:
        names = [column.name for column in self.columns]
        parts = named_parts(batch, tuples=names[0].partition("/")[0] == "0")
        if parts is None and len(names) == 1 and np.shape(batch)[1:] != self.shape:
            parts = {names[0]: batch}
        if parts is None:
            table = np.asarray(batch, dtype=object)
            if table.shape[1:] == self.shape and not any(column.categories for column in self.columns):
                return numbers(table, "Observations")
            if table.shape[1:] != (len(names),):
                raise StitchError(
                    f"Observations must have shape {_batch((len(names),))}, not {table.shape}, "
                    f"or be named columns: {', '.join(names)}."
                )
            parts = dict(zip(names, table.T.tolist(), strict=True))
        blocks = [column.encode(_pick(parts, column.name)) for column in self.columns]
        return _side_by_side(blocks).reshape(-1, *self.shape)


class ContinuousActions(Record):
    kind: Literal["continuous"] = "continuous"
    low: tuple[float, ...]  # the least and the greatest logged value of each column
    high: tuple[float, ...]
    columns: tuple[str, ...] = ()  # their names, where the log has them

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def names(self) -> list[str]:
        return list(self.columns) or [f"actions[{index}]" for index in range(self.size)]

    @property
    def label_counts(self) -> tuple[int, ...]:
        """For each encoded column, its number of labels, or 0 where it is continuous."""
        return (0,) * self.size

    @property
    def bounds(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """For each encoded column, the values that scale to -1 and 1. A label's index stays as it is."""
        return self.low, self.high

    def with_bounds(self, low: Sequence[float], high: Sequence[float]) -> Self:
        return self.model_copy(update={"low": tuple(low), "high": tuple(high)})

    def encode(self, actions: Any) -> NDArray[np.float32]:
        """A batch in the user's form -> [B, size]."""
        if self.columns and (parts := named_parts(actions)) is not None:
            actions = _side_by_side([Column(name=name).encode(_pick(parts, name)) for name in self.columns])
        array = numbers(actions, "Actions")
        if array.ndim < 2 and self.size in (1, array.size):
            array = array.reshape(-1, self.size)
        if math.prod(array.shape[1:]) != self.size:
            raise StitchError(f"Actions must have shape {_batch((self.size,))}, not {array.shape}.")
        if not np.isfinite(array).all():
            raise StitchError("An action is NaN or infinite.")
        return array.reshape(-1, self.size)

    def decode(self, actions: NDArray[Any]) -> NDArray[Any]:
        return actions


class DiscreteActions(Record):
    kind: Literal["discrete"] = "discrete"
    labels: Labels  # the logged actions, sorted

    @property
    def size(self) -> int:
        return len(self.labels)

    @property
    def label_counts(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def bounds(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return (-1.0,), (1.0,)

    def with_bounds(self, low: Sequence[float], high: Sequence[float]) -> Self:
        return self

    def encode(self, actions: Any) -> NDArray[np.int64]:
        """Labels [B] -> indices [B]."""
        array = np.asarray(actions)
        if math.prod(array.shape[1:]) != 1:
            raise StitchError(f"Discrete actions must have shape (batch,), not {array.shape}.")
        return _indices(array.ravel(), self.labels, "The action")

    def decode(self, indices: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self.labels)[indices]

    def encode_masks(self, masks: Any, first: int = 0) -> NDArray[np.bool_]:
        """Masks with a column for each label, or for each action number from `first` -> [B, labels]."""
        allowed, labels = flags(masks, "Action masks"), np.asarray(self.labels)
        if allowed.ndim == 2 and allowed.shape[1] == self.size:
            return allowed
        if (
            allowed.ndim == 2
            and labels.dtype.kind == "i"
            and first <= labels[0] <= labels[-1] < first + allowed.shape[1]
        ):
            return np.ascontiguousarray(allowed[:, labels - first])
        raise StitchError(
            f"The action masks have shape {allowed.shape}. They need a row for each observation, and a column "
            f"for each action number or for each of the logged actions {self.labels}."
        )


class ActionPart(Record):
    """A named part of a mixed action: a table's column, or an entry of a Dict, Tuple or MultiDiscrete."""

    name: str
    space: Annotated[ContinuousActions | DiscreteActions, Field(discriminator="kind")]
    shape: tuple[int, ...] = ()  # of one continuous value


class MixedActions(Record):
    """Several parts, of which at least one is discrete. Encoded, a label is its index among float32 columns."""

    kind: Literal["mixed"] = "mixed"
    parts: tuple[ActionPart, ...]

    @property
    def size(self) -> int:
        return len(self.label_counts)

    @property
    def label_counts(self) -> tuple[int, ...]:
        return tuple(count for part in self.parts for count in part.space.label_counts)

    @property
    def bounds(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        lows, highs = zip(*(part.space.bounds for part in self.parts), strict=True)
        return sum(lows, ()), sum(highs, ())

    @property
    def places(self) -> list[slice]:
        """Each part's encoded columns."""
        ends = accumulate((len(part.space.label_counts) for part in self.parts), initial=0)
        return [slice(*pair) for pair in pairwise(ends)]

    def with_bounds(self, low: Sequence[float], high: Sequence[float]) -> Self:
        parts = (
            part.model_copy(update={"space": part.space.with_bounds(low[place], high[place])})
            for part, place in zip(self.parts, self.places, strict=True)
        )
        return self.model_copy(update={"parts": tuple(parts)})

    def encode(self, actions: Any) -> NDArray[np.float32]:
        """The parts by name -> [B, size]."""
        if (given := named_parts(actions, tuples=True)) is None:
            raise StitchError(f"Give the actions by name: {', '.join(part.name for part in self.parts)}.")
        blocks = [part.space.encode(_pick(given, part.name)) for part in self.parts]
        return _side_by_side([block.reshape(len(block), -1).astype(np.float32) for block in blocks])

    def decode(self, actions: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """[B, size] -> each part's labels [B] or numbers [B, *shape], by name."""
        return {
            part.name: part.space.decode(actions[:, place.start].astype(np.int64))
            if part.space.kind == "discrete"
            else actions[:, place].reshape(-1, *part.shape)
            for part, place in zip(self.parts, self.places, strict=True)
        }


type Actions = ContinuousActions | DiscreteActions | MixedActions


class Environment(Record):
    """The Gymnasium environment that a log came from."""

    id: str
    kwargs: dict[str, JsonValue] = {}
    reference_returns: tuple[float, float] | None = None  # the returns that score 0 and 100


class Task(Record):
    observations: Observations
    actions: Annotated[Actions, Field(discriminator="kind")]
    environment: Environment | None = None

    @property
    def is_atari(self) -> bool:
        return self.has_images and self.environment is not None and self.environment.id.startswith("Atari/")

    @property
    def has_images(self) -> bool:
        return self.observations.dtype == "uint8"


def flags(values: Any, what: str) -> NDArray[np.bool_]:
    """Booleans, or 0 and 1. Other numbers may be indices or additive masks, which would be misread."""
    array = values if isinstance(values, np.ndarray) and values.dtype == bool else numbers(values, what)
    if not ((array == 0) | (array == 1)).all():
        raise StitchError(f"{what} must be true or false, or 0 or 1.")
    return array.astype(bool, order="C", copy=False)


def is_constant(low: NDArray[Any], high: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether columns with these extremes never move by more than rounding."""
    return high - low <= np.spacing(np.maximum(-low, high))


def fold(name: str) -> str:
    """The form in which column names are compared: without case, padding or a choice of word separator."""
    words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").replace("-", " ")
    return "_".join(words.split())


def named_parts(batch: Any, tuples: bool = False) -> dict[str, Any] | None:
    """A mapping, data frame or list of records as {name: values}, or None. Nested names are joined by "/"."""
    if hasattr(batch, "_asdict"):  # a named tuple
        batch = batch._asdict()
    if isinstance(batch, list) and batch and not hasattr(batch[0], "columns") and named_parts(batch[0]):
        records = [named_parts(record) or {} for record in batch]
        return {name: [record.get(name) for record in records] for name in records[0]}
    if tuples and isinstance(batch, tuple):
        batch = dict(enumerate(batch))
    if hasattr(batch, "columns"):  # pandas or Polars
        return {str(name): batch[name].to_list() for name in batch.columns}
    if hasattr(batch, "to_dict") and all(isinstance(name, str) for name in batch.index):  # a row from pandas
        batch = batch.to_dict()
    if not isinstance(batch, Mapping):
        return None
    parts: dict[str, Any] = {}
    for name, values in batch.items():
        inner = named_parts(values, tuples=isinstance(values, tuple) and hasattr(values[0], "shape"))
        parts |= {str(name): values} if inner is None else {f"{name}/{key}": inner[key] for key in inner}
    return parts


def _pick(parts: dict[str, Any], name: str) -> Any:
    for key in [name] if name in parts else parts:
        if key == name or fold(key) == fold(name):
            return parts[key]
    raise StitchError(f"The column {name!r} is missing. These were given: {', '.join(parts)}.")


def _side_by_side(blocks: list[NDArray[np.float32]]) -> NDArray[np.float32]:
    if len(sizes := {len(block) for block in blocks}) > 1:
        raise StitchError(f"The columns must have one length, but have {sorted(sizes)} values.")
    return np.concatenate(blocks, axis=1)


def numbers(values: Any, what: str) -> NDArray[np.float32]:
    try:
        with np.errstate(over="ignore"):  # the callers report infinities
            return np.asarray(values, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise StitchError(f"{what} must be an array of numbers: {error}") from error


def _indices(values: NDArray[Any], labels: Labels, what: str) -> NDArray[np.int64]:
    known = np.asarray(labels)
    if known.dtype.kind == "U":
        values = values.astype(str)
    elif values.dtype.kind not in "iub" or known.dtype.kind == "f":
        values, known = numbers(values, what), known.astype(np.float32)
    indices = np.searchsorted(known, values).clip(max=len(known) - 1)
    if (unknown := known[indices] != values).any():
        value = str(values[unknown][0])
        raise StitchError(
            f"{what} has the value {value!r}, which the log has not. {choices(value, map(str, labels))}"
        )
    return indices


def _batch(shape: tuple[int, ...]) -> str:
    return f"({', '.join(['batch', *map(str, shape)])})"
