"""DQN Replay: snapshots of Dopamine's ring buffer, as gzipped .npy files.

A shard is written when the ring's cursor reaches its last row. That row is therefore a lap old: it is the step
between the previous shard's rows and this one's.
"""

import gzip
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.atari import episode, shared_actions
from stitchrl.data.dataset import Dataset
from stitchrl.data.options import Options
from stitchrl.data.origin import Finding
from stitchrl.data.readers.damage import reading
from stitchrl.data.readers.numpy_files import npy_header
from stitchrl.data.storage import convert
from stitchrl.envs.atari import FRAME, MAX_STEPS
from stitchrl.errors import StitchError

NAME = re.compile(r"(?:\$store\$_\w+|add_count|invalid_range)_ckpt\.(\d+)\.gz")
STEMS = ("$store$_observation", "$store$_action", "$store$_reward", "$store$_terminal", "add_count")
PADDING = 3  # blank rows before each game

CLIPPED = Finding(
    "clipped_rewards",
    "DQN Replay's rewards are clipped to [-1, 1], so its returns are not game scores.",
    "note",
)
PARTIAL = Finding(
    "partial_games", "Some games begin or end outside the given shards. Their pieces are episodes.", "note"
)


class BufferRows(NamedTuple):
    frames: NDArray[np.uint8]
    actions: NDArray[Any]
    rewards: NDArray[Any]
    terminals: NDArray[Any]


def run_of(path: Path) -> Path | None:
    """The run that a file belongs to, if it is a part of a shard."""
    return path.parent if NAME.fullmatch(path.name) else None


def load(folder: Path, paths: Sequence[Path], options: Options) -> Dataset:
    game = convert.choose_game(folder, folder.absolute().parts[:-4:-1], options)  # Game/run/replay_logs
    numbers = sorted({int(match[1]) for path in paths if (match := NAME.fullmatch(path.name))})
    shards = [[folder / f"{stem}_ckpt.{number}.gz" for stem in STEMS] for number in numbers]
    files = [file for shard in shards for file in shard]
    if missing := [file for file in files if not file.is_file()]:
        raise StitchError(f"{missing[0]} is missing. A shard needs its {', '.join(STEMS)} files.")
    return convert.converted(folder, "DQN Replay", game, files, _games(game, shards))


def _games(game: str, shards: list[list[Path]]) -> Iterator[Dataset]:
    """A game that spans two shards comes after the second's others, as the step that links it is read last."""
    tail: list[BufferRows] = []  # the previous shard's unfinished game
    before: tuple[int, list[NDArray[Any]]] | None = None
    for frames_file, *small_files in shards:
        *columns, count = map(_read_array, small_files)
        with reading(frames_file), gzip.open(frames_file) as file:
            added, capacity = int(count), _read_header(file, columns)
            fresh = added % capacity or min(added, capacity)  # the rows before the cursor
            follows = before is not None and _follows(*before, added, columns)
            ends = sorted({*(np.flatnonzero(columns[2][:fresh]) + 1).tolist(), fresh} - {0})
            pieces = (_read_steps(file, columns, *rows) for rows in zip([0, *ends], ends, strict=False))
            head = next(pieces, None)
            if not follows:
                yield from _cut(game, tail)
                yield from _cut(game, [head] if head and head.terminals[-1] else [])
            last = None
            for piece in pieces:
                if piece.terminals[-1]:
                    yield from _cut(game, [piece])
                else:
                    last = piece
            file.seek((capacity - fresh - follows) * FRAME[0] * FRAME[1], 1)
            linked = [*tail, _read_steps(file, columns, capacity - 1, capacity)] if follows else []
            if file.read(1):  # reaching the end also checks gzip's CRC
                raise ValueError("it holds more frames than it declares")
            if head is None or not head.terminals[-1]:  # no game ends in this shard
                tail = [*linked, head] if head else linked
            else:
                yield from _cut(game, [*linked, head] if follows else [])
                tail = [last] if last else []
        before = added, columns
    yield from _cut(game, tail)


def _follows(added_before: int, before: list[NDArray[Any]], added: int, now: list[NDArray[Any]]) -> bool:
    """Whether a shard was written within a lap of the one before it."""
    capacity = len(now[0])
    if len(before[0]) != capacity or (added_before + 1) % capacity:
        return False
    if added >= capacity:
        return added == added_before + capacity
    # A run's last shard counts from its own start. Past its cursor, it still holds the previous lap.
    return added < capacity - 1 and all(
        np.array_equal(old[added:-1], new[added:-1]) for old, new in zip(before, now, strict=True)
    )


def _cut(game: str, pieces: list[BufferRows]) -> Iterator[Dataset]:
    """Consecutive rows -> their games, without the padding."""
    if not pieces:
        return
    rows = pieces[0] if len(pieces) == 1 else BufferRows(*map(np.concatenate, zip(*pieces, strict=True)))
    ends = np.flatnonzero(rows.terminals[:-1]) + 1
    for frames, actions, rewards, terminals in zip(*(np.split(column, ends) for column in rows), strict=True):
        used = frames[:PADDING].any(axis=(1, 2)) | (rewards[:PADDING] != 0) | (terminals[:PADDING] != 0)
        blank = int(np.append(used | (actions[:PADDING] != 0), True).argmax())
        if steps := len(frames) - blank:
            terminated = bool(terminals[-1]) and steps < MAX_STEPS  # the time limit is stored as a terminal
            data = episode(
                game, frames[blank:], shared_actions(game, actions[blank:]), rewards[blank:], terminated
            )
            data = data.noted([CLIPPED] if blank and terminals[-1] else [CLIPPED, PARTIAL])
            yield replace(data, origin=replace(data.source, other_rows={"padding": blank}))


def _read_array(path: Path) -> NDArray[Any]:
    with reading(path), gzip.open(path) as file:
        array = np.lib.format.read_array(file, allow_pickle=False)
        if file.read(1) or array.dtype.kind not in "iufb":
            raise ValueError("it is not one array of numbers")
        return array


def _read_header(file: gzip.GzipFile, columns: list[NDArray[Any]]) -> int:
    """-> the ring's capacity."""
    shape, by_column, dtype = npy_header(file)
    if shape[1:] != FRAME or dtype != np.uint8 or by_column:
        raise ValueError(f"its frames are {dtype} {shape[1:]}, not uint8 {FRAME}")
    if any(column.shape != shape[:1] for column in columns):
        shapes = ", ".join(str(column.shape) for column in columns)
        raise ValueError(f"it has {shape[0]:,} frames, but the actions, rewards and terminals are {shapes}")
    return shape[0]


def _read_steps(file: gzip.GzipFile, columns: list[NDArray[Any]], start: int, end: int) -> BufferRows:
    if end - start > MAX_STEPS + PADDING:
        raise ValueError(
            f"no game ends in rows {start:,} to {end:,}, though none lasts over {MAX_STEPS:,} steps"
        )
    size = (end - start) * FRAME[0] * FRAME[1]
    if len(data := file.read(size)) < size:
        raise ValueError("it holds fewer frames than it declares")
    return BufferRows(
        np.frombuffer(data, np.uint8).reshape(-1, *FRAME), *(column[start:end] for column in columns)
    )
