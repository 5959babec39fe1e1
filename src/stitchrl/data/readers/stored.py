"""Arrays by name, which are read from their file only if they have a role."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stitchrl.data.readers.pickles import MOST_NESTED
from stitchrl.errors import StitchError
from stitchrl.spaces import named_parts

type Arrays = dict[str, Any]  # arrays, `StoredArray`s, lists and single values, by paths such as "obs/goal"


@dataclass(frozen=True)
class StoredArray:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[], Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read(value: Any) -> Any:
    return value.read() if isinstance(value, StoredArray) else value


def length(value: Any) -> int | None:
    """None for a single value."""
    if hasattr(value, "shape"):
        return value.shape[0] if len(value.shape) else None
    return len(value) if hasattr(value, "__len__") and not isinstance(value, str | bytes) else None


def with_rows(arrays: Arrays) -> list[str]:
    return [name for name, value in arrays.items() if length(value) is not None]


def flatten(content: Mapping[Any, Any], source: str, depth: int = 0) -> Arrays:
    if depth > MOST_NESTED:
        raise StitchError(f"The dicts of {source} are nested over {MOST_NESTED} deep.")
    flat: Arrays = {}
    for name, value in content.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}/{key}": part for key, part in flatten(value, source, depth + 1).items()}
        elif isinstance(value, np.ndarray | StoredArray) or not length(value):
            flat[str(name)] = value
        else:  # a data frame, a tuple of arrays or a list of dicts has named parts
            flat |= named_parts({name: value}) or {}
    return flat
