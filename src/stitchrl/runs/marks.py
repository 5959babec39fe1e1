"""Knowing a policy's training episodes again by their content, in a log that has grown or is read in another way.

A mark is a hash of some consecutive observations and actions. Rewards play no part, since users redefine them.
"""

import base64
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.dataset import Dataset
from stitchrl.policy.translation import action_columns

WINDOW, SPACING = 16, 64  # steps in a mark, and from one mark of an episode to its next
BYTES = 5

type Hashes = NDArray[np.uint64]


def marks_of(data: Dataset, trained: NDArray[np.bool_]) -> str:
    """Of the steps that are `trained` on [N]."""
    marks, _ = _marks(data, data.observations)
    times = np.arange(data.steps) - np.repeat(data.offsets[:-1], data.lengths)
    kept = np.unique(marks[trained & (times % SPACING == 0)]).astype("<u8")
    return base64.b64encode(kept.view(np.uint8).reshape(-1, 8)[:, :BYTES].tobytes()).decode()


def marked_steps(stored: str, data: Dataset, observations: NDArray[Any]) -> NDArray[np.bool_]:
    """Which steps [N] lie at or shortly after a mark. `observations` are as the marks' policy sees them."""
    packed = np.frombuffer(base64.b64decode(stored), np.uint8).reshape(-1, BYTES)
    known = np.pad(packed, [(0, 0), (0, 8 - BYTES)]).view("<u8")[:, 0]
    marks, unique = _marks(data, observations)
    found = np.isin(marks, known)
    # Where episodes repeat by chance, as in a table of a few states, only the whole training log is evidence.
    if found.sum() < 0.9 * len(known):
        found &= unique
    steps = np.arange(data.steps)
    latest = np.maximum.accumulate(np.where(found, steps, -SPACING))
    return (steps - latest < SPACING) & (latest >= np.repeat(data.offsets[:-1], data.lengths))


def _marks(data: Dataset, observations: NDArray[Any]) -> tuple[Hashes, NDArray[np.bool_]]:
    """The mark that starts at each step, and whether no other has its content. Repeats are numbered."""
    steps = np.zeros(data.steps, np.uint64)
    for column in observations.T:
        steps = _mixed(steps + _bits(column))
    for (_, labels), column in zip(
        action_columns(data.task.actions), data.actions.reshape(data.steps, -1).T, strict=True
    ):
        names = np.array([zlib.crc32(str(label).encode()) for label in labels], np.uint64)
        steps += _mixed(names[column.astype(np.int64)] if labels else _bits(column))  # in any order

    left = np.repeat(data.offsets[1:], data.lengths) - np.arange(data.steps)
    windows = np.zeros_like(steps)
    for ahead in range(WINDOW):
        windows = _mixed(windows + np.roll(steps, -ahead) * (left > ahead))
    order = windows.argsort(kind="stable")
    _, firsts, counts = np.unique(windows[order], return_index=True, return_counts=True)
    repeats, unique = np.empty_like(steps), np.empty(data.steps, bool)
    repeats[order], unique[order] = (
        np.arange(data.steps) - np.repeat(firsts, counts),
        np.repeat(counts == 1, counts),
    )
    return _mixed(windows + repeats) >> np.uint64(64 - 8 * BYTES), unique


def _bits(values: NDArray[Any]) -> Hashes:
    return (values.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.uint64)  # -0 becomes 0


def _mixed(values: Hashes) -> Hashes:
    """Odd multipliers and shifts, so that every bit moves every other. Stored marks depend on these numbers."""
    values = (values ^ (values >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
    return (values ^ (values >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
