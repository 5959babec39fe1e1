"""RLlib's logs, which are tables once their batches are joined and their cells unpacked."""

import binascii
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stitchrl.data.options import Options
from stitchrl.data.readers import pickles
from stitchrl.data.readers.memory import Budget
from stitchrl.errors import StitchError, require

PACKED = b"BCJNG"  # how an LZ4 frame begins in base64
AGENTS = ("agent_id", "agent_index")


class Unpacker:
    """A packed cell is a pickle in LZ4 in base64. Arrays of one shape differ only in their numbers' bytes."""

    def __init__(self, source: str) -> None:
        self._source, self._budget = source, Budget(source)
        self._outlines: dict[int, tuple[bytes, bytes, NDArray[Any]]] = {}  # by the pickle's size

    def __call__(self, cell: str | bytes) -> Any:
        packed = binascii.a2b_base64(cell)
        self._budget.take(self._lz4.get_frame_info(packed)["content_size"])
        data = self._lz4.decompress(packed)
        if (known := self._outlines.get(len(data))) and data.startswith(known[0]) and data.endswith(known[1]):
            return np.ndarray(known[2].shape, known[2].dtype, data, len(known[0]))
        value = pickles.loads(data, self._source)
        if isinstance(value, np.ndarray) and value.flags.c_contiguous and value.dtype.kind in "fiu":
            numbers = value.tobytes()
            if 0 < (start := data.find(numbers)) == data.rfind(numbers):
                self._outlines[len(data)] = data[:start], data[start + len(numbers) :], value
        return value

    @cached_property
    def _lz4(self) -> Any:
        return require("lz4.frame", "rllib")


def is_batch(record: dict[str, Any]) -> bool:
    return record.get("type") in ("SampleBatch", "MultiAgentBatch")


def join_batches(
    batches: Iterable[tuple[int, dict[str, Any]]], source: str
) -> tuple[pl.DataFrame, NDArray[np.int64]]:
    """One row for each step, and the line that it came from."""
    frames, lines, sizes, policies, unpack = [], [], [], set(), Unpacker(source)
    pieces: dict[str, list[Any]] = {}  # the steps, or unpacked arrays, of the latest batches
    layout, steps = None, 0
    for line, record in batches:
        for policy, batch in record.get("policy_batches", {"default_policy": record}).items():
            policies.add(policy)
            batch.pop("infos", None)
            # Batches with the same columns become one frame, since each frame costs as much as 100 steps.
            if (own := (*batch, *map(type, batch.values()))) != layout or steps > 10_000:
                frames += [_frame(pieces)] if pieces else []
                pieces = {name: [] for name, cell in batch.items() if type(cell) is list or _is_packed(cell)}
                layout, steps = own, 0
            lengths = set()
            for name, piece in pieces.items():
                cell = batch[name]
                if type(cell) is list:
                    piece += cell
                else:
                    piece.append(cell := np.asarray(unpack(cell)))
                lengths.add(len(cell))
            if len(lengths) != 1:
                raise StitchError(
                    f"{source}, line {line}: the batch's columns differ in length, or it has none."
                )
            lines.append(line)
            sizes.append(lengths.pop())
            steps += sizes[-1]
    _check_one_policy(policies, source)
    return pl.concat([*frames, _frame(pieces)], how="diagonal_relaxed"), np.repeat(lines, sizes)


def unpack_cells(frame: pl.DataFrame, source: str) -> pl.DataFrame:
    """The new stack's Parquet files pack each cell on its own."""
    if frame.dtypes == [pl.Binary]:
        raise StitchError(
            f"{source} holds RLlib's episode objects. TextRow with output_write_episodes=False, for a row "
            "for each step."
        )
    if "eps_id" not in frame or frame.is_empty():
        return frame
    if "module_id" in frame:
        _check_one_policy(set(frame["module_id"]), source)
    unpack = Unpacker(source)
    return frame.with_columns(
        _series(column.name, [unpack(cell) if _is_packed(cell) else cell for cell in column])
        for column in frame
        if _is_packed(column[0])
    )


def with_agents(options: Options, sample: pl.DataFrame) -> Options:
    """Agents that share an episode each have a trajectory of their own."""
    agents = [name for name in AGENTS if name in sample and not sample[name].has_nulls()]
    if "eps_id" in sample and agents and options.episode is None:
        return replace(options, episode=["eps_id", agents[0]])
    return options


def _check_one_policy(policies: set[Any], source: str) -> None:
    if len(policies) > 1:
        raise StitchError(
            f"{source} mixes the policies {sorted(map(str, policies))}. Write one log for each."
        )


def _is_packed(cell: Any) -> bool:
    return isinstance(cell, str | bytes) and cell[: len(PACKED)] in (PACKED, PACKED.decode())


def _frame(pieces: dict[str, list[Any]]) -> pl.DataFrame:
    return pl.DataFrame(
        [
            _series(name, np.concatenate(cells) if cells and isinstance(cells[0], np.ndarray) else cells)
            for name, cells in pieces.items()
        ]
    )


def _series(name: str, cells: Any) -> pl.Series:
    return pl.Series(
        name, cells if len(cells) and isinstance(cells[0], dict) else np.asarray(cells), strict=False
    )
