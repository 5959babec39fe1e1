"""Frames that stay on disk while their episodes are chosen and joined."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.readers.memory import Budget

LARGE = 1 << 28  # bytes. Asking how much memory is free takes longer than gathering a batch


@dataclass(frozen=True, eq=False, repr=False)
class Frames:
    """Episodes of several memory maps, which read as one [N, *shape] array when they are indexed by row."""

    maps: tuple[NDArray[np.uint8], ...]
    homes: NDArray[np.int64]  # [E]: the map that holds each episode
    starts: NDArray[np.int64]  # [E]: its first row there
    offsets: NDArray[np.int64]  # [E + 1]: its rows here

    dtype = np.dtype(np.uint8)

    @staticmethod
    def of(frames: NDArray[Any] | Frames, offsets: NDArray[np.int64]) -> Frames:
        if isinstance(frames, Frames):
            return frames
        return Frames(
            (np.asarray(frames),), np.zeros(len(offsets) - 1, dtype=np.int64), offsets[:-1], offsets
        )

    @staticmethod
    def join(parts: Sequence[Frames]) -> Frames:
        earlier = np.cumsum([0, *(len(part.maps) for part in parts[:-1])])
        return Frames(
            tuple(array for part in parts for array in part.maps),
            np.concatenate([part.homes + maps for part, maps in zip(parts, earlier, strict=True)]),
            np.concatenate([part.starts for part in parts]),
            np.append(0, np.cumsum(np.concatenate([np.diff(part.offsets) for part in parts]))),
        )

    def select(self, episodes: NDArray[Any]) -> Frames:
        offsets = np.append(0, np.cumsum(np.diff(self.offsets)[episodes]))
        return Frames(self.maps, self.homes[episodes], self.starts[episodes], offsets)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.maps[0].shape[1:])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def __repr__(self) -> str:
        return f"Frames(shape={self.shape}, on disk)"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self[:], dtype=dtype, copy=copy or None)

    def __getitem__(self, index: Any) -> NDArray[np.uint8]:
        """A row, a slice, or an array of rows [...] -> [..., *shape]."""
        if isinstance(index, slice):
            rows = np.arange(*index.indices(len(self)))
        elif isinstance(index, tuple) or (rows := np.asarray(index)).dtype.kind not in "iu":
            raise IndexError(
                "Frames on disk take a row, a slice or an array of rows. Index the result further."
            )
        if rows.size and not -len(self) <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"A row lies outside the {len(self):,} frames.")
        flat = rows.ravel().astype(np.int64) % len(self)
        episodes = np.searchsorted(self.offsets, flat, side="right") - 1
        homes, places = self.homes[episodes], flat - self.offsets[episodes] + self.starts[episodes]
        if isinstance(index, slice) and index.step is None and rows.size and episodes[0] == episodes[-1]:
            return self.maps[homes[0]][places[0] : places[-1] + 1]  # reads nothing yet
        if (size := rows.size * self.maps[0][0].size) > LARGE:
            Budget("This selection of frames").take(size)
        if len(self.maps) == 1:
            return self.maps[0].take(places.reshape(rows.shape), axis=0)
        frames = np.empty((rows.size, *self.shape[1:]), dtype=np.uint8)
        for home in np.unique(homes):
            frames[homes == home] = self.maps[home][places[homes == home]]
        return frames.reshape(*rows.shape, *self.shape[1:])


def pieces(array: NDArray[Any] | Frames) -> Iterator[NDArray[Any]]:
    """An array's rows in order, as contiguous pieces of a few megabytes."""
    rows = 1 + (1 << 22) // max(1, math.prod(array.shape[1:]))
    return (np.ascontiguousarray(array[start : start + rows]) for start in range(0, len(array), rows))


def digests(frames: NDArray[Any] | Frames, offsets: NDArray[np.int64]) -> NDArray[np.uint8]:
    """The SHA-256 of each episode's frames, [E, 32]."""
    episodes = (np.ascontiguousarray(frames[offsets[e] : offsets[e + 1]]) for e in range(len(offsets) - 1))
    return np.array([list(hashlib.sha256(episode.data).digest()) for episode in episodes], dtype=np.uint8)
