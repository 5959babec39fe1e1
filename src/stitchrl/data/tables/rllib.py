"""RLlib's logs, which are tables once their batches are joined and their cells unpacked."""

import base64
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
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


def is_batch(record: dict[str, Any]) -> bool:
    return record.get("type") in ("SampleBatch", "MultiAgentBatch")


def join_batches(
    batches: Iterable[tuple[int, dict[str, Any]]], source: str
) -> tuple[pl.DataFrame, NDArray[np.int64]]:
    """One row for each step, and the line that it came from."""
    frames, lines, sizes, policies, budget = [], [], [], set(), Budget(source)
    pieces: dict[str, list[Any]] = {}  # of the latest batches with the same columns, which become one frame
    for line, record in batches:
        for policy, batch in record.get("policy_batches", {"default_policy": record}).items():
            policies.add(policy)
            columns = {
                name: cell if type(cell) is list else _unpack(cell, source, budget)
                for name, cell in batch.items()
                if name != "infos" and (type(cell) is list or _is_packed(cell))
            }
            if len(lengths := set(map(len, columns.values()))) != 1:
                raise StitchError(
                    f"{source}, line {line}: the batch's columns differ in length, or it has none."
                )
            if columns.keys() != pieces.keys() or len(lines) % 4096 == 0:
                frames += [_frame(pieces)] if pieces else []
                pieces = {name: [] for name in columns}
            for name, cell in columns.items():
                pieces[name].append(cell)
            lines.append(line)
            sizes.append(lengths.pop())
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
    budget = Budget(source)
    return frame.with_columns(
        _series(column.name, [_unpack(cell, source, budget) for cell in column])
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


def _unpack(cell: Any, source: str, budget: Budget) -> Any:
    if not _is_packed(cell):
        return cell
    lz4, data = require("lz4.frame", "rllib"), base64.b64decode(cell)
    budget.take(lz4.get_frame_info(data)["content_size"])
    return pickles.loads(lz4.decompress(data), source)


def _frame(pieces: dict[str, list[Any]]) -> pl.DataFrame:
    return pl.DataFrame(
        [
            _series(name, np.concatenate(cells) if isinstance(cells[0], np.ndarray) else list(chain(*cells)))
            for name, cells in pieces.items()
        ]
    )


def _series(name: str, cells: Any) -> pl.Series:
    return pl.Series(
        name, cells if len(cells) and isinstance(cells[0], dict) else np.asarray(cells), strict=False
    )
