"""Image logs of any size: a folder with a header and one raw little-endian file for each column."""

import json
import math
import os
import shutil
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue, PositiveInt

from stitchrl.data.dataset import PER_STEP, Dataset
from stitchrl.data.origin import Finding, Origin, Places
from stitchrl.data.storage.frames import pieces
from stitchrl.envs import catalog
from stitchrl.errors import StitchError, check_version
from stitchrl.spaces import Record, Task

FORMAT_VERSION = 1
HEADER = "frames.json"

Optional = Literal["action_masks", "action_probs", "life_lost", "earlier_rewards"]
OPTIONAL: tuple[Optional, ...] = ("action_masks", "action_probs", "life_lost", "earlier_rewards")


class Header(Record):
    format_version: int = FORMAT_VERSION
    task: Task
    steps: PositiveInt
    episodes: PositiveInt
    optional: list[Optional]  # the columns that this store has, of those that a store may lack
    sequential: bool
    recipe: dict[str, JsonValue]
    converted_from: str | None
    other_rows: dict[str, int]
    findings: list[Finding]


def recognises(path: Path) -> bool:
    return (path / HEADER).is_file() and any(path.glob("*.bin"))  # the name alone may be a user's table


def write(
    path: Path,
    parts: Iterable[Dataset],
    *,
    recipe: dict[str, JsonValue] | None = None,
    converted_from: str | None = None,
) -> None:
    """Write datasets of one task end to end, holding one at a time. The folder appears once it is whole."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise StitchError(f"{path} exists, and a frame store replaces nothing. Choose another path.")
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.mkdir(parents=True, exist_ok=True)
        _fill(partial, parts, recipe or {}, converted_from)
        for entry in partial.iterdir():
            with entry.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise StitchError(f"The frame store {path} cannot be written: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def read(path: Path) -> Dataset:
    """Map the store into memory. No frame is read."""
    fields = json.loads((path / HEADER).read_bytes())
    check_version(path, fields, FORMAT_VERSION)
    header = Header.model_validate(fields)
    task, columns = header.task, dict[str, Any]()
    for name, (dtype, row) in _layout(task, header.optional).items():
        file, shape = path / f"{name}.bin", (header.steps if name in PER_STEP else header.episodes, *row)
        if (size := file.stat().st_size) != (expected := math.prod(shape) * np.dtype(dtype).itemsize):
            raise ValueError(f"{file.name} has {size:,} bytes, not {expected:,}")
        if name in PER_STEP or name == "final_observations":
            mapped = np.memmap(file, dtype, "r", shape=shape)
            columns[name] = mapped if name == "observations" else np.asarray(mapped)
        else:
            columns[name] = np.fromfile(file, dtype).reshape(shape)

    lengths, actions = columns.pop("lengths"), columns["actions"]
    if lengths.min() < 1 or lengths.sum() != header.steps:
        raise ValueError("its episodes do not fit its header")
    if task.actions.kind == "discrete" and not 0 <= actions.min() <= actions.max() < task.actions.size:
        raise ValueError("its actions do not fit its header")
    if "action_masks" in columns:
        columns["action_masks"] = _unpack_masks(columns["action_masks"], task.actions.size)
    return Dataset(
        task=task.model_copy(
            update={"environment": task.environment and catalog.without_module(task.environment)}
        ),
        **columns,
        offsets=np.append(0, np.cumsum(lengths)),
        sequential=header.sequential,
        recipe=header.recipe,
        origin=Origin(
            Places.count(str(path), header.steps),
            header.converted_from or "frame store",
            other_rows=header.other_rows,
            findings=tuple(header.findings),
        ),
    )


def _layout(task: Task, optional: list[Optional]) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Each file's type, and the shape of its rows."""
    frame, actions = task.observations.shape, task.actions.size
    layout = {
        "observations": ("u1", frame),
        "actions": ("<i8", ()) if task.actions.kind == "discrete" else ("<f4", (actions,)),
        "rewards": ("<f4", ()),
        "action_masks": ("u1", (math.ceil(actions / 8),)),  # a bit for each action
        "action_probs": ("<f4", ()),
        "life_lost": ("?", ()),
        "lengths": ("<i8", ()),
        "terminated": ("?", ()),
        "final_observations": ("u1", frame),
        "has_final": ("?", ()),
        "earlier_rewards": ("<f4", ()),
        "frame_digests": ("u1", (32,)),
    }
    return {name: kind for name, kind in layout.items() if name in optional or name not in OPTIONAL}


def _fill(
    folder: Path, parts: Iterable[Dataset], recipe: dict[str, JsonValue], converted_from: str | None
) -> None:
    outline: tuple[Task, list[Optional], bool] | None = None
    steps, episodes, other_rows, findings = 0, 0, Counter[str](), dict[Finding, None]()
    with ExitStack() as stack:
        files: dict[str, BinaryIO] = {}
        for part in parts:
            own = (part.task, [name for name in OPTIONAL if getattr(part, name) is not None], part.sequential)
            if part.task.observations.dtype != "uint8" or own != (outline := outline or own):
                raise StitchError(
                    "A frame store's parts must be image logs with one task and the same columns."
                )
            for name, (dtype, row) in _layout(*own[:2]).items():
                if name not in files:
                    files[name] = stack.enter_context((folder / f"{name}.bin").open("wb"))
                column, rows = _column(part, name), part.steps if name in PER_STEP else part.episodes
                if column.shape != (rows, *row):
                    raise StitchError(f"The {name} must have shape {(rows, *row)}, not {column.shape}.")
                for piece in pieces(column):
                    files[name].write(piece.astype(dtype, casting="same_kind", copy=False).data)
            steps, episodes = steps + part.steps, episodes + part.episodes
            other_rows.update(part.source.other_rows)
            findings |= dict.fromkeys(part.source.findings)
    if outline is None:
        raise StitchError("There are no steps to store.")
    header = Header(
        task=outline[0],
        steps=steps,
        episodes=episodes,
        optional=outline[1],
        sequential=outline[2],
        recipe=recipe,
        converted_from=converted_from,
        other_rows=+other_rows,
        findings=list(findings),
    )
    (folder / HEADER).write_text(header.model_dump_json(indent=2) + "\n")


def _column(part: Dataset, name: str) -> NDArray[Any]:
    if name == "frame_digests":
        return part.episode_digests
    return np.packbits(getattr(part, name), axis=1) if name == "action_masks" else getattr(part, name)


def _unpack_masks(bits: NDArray[np.uint8], actions: int) -> NDArray[np.bool_]:
    """A game's legal actions never change, and then take one row of memory."""
    constant = all((piece[1:] == piece[:-1]).all() and (piece[0] == bits[0]).all() for piece in pieces(bits))
    masks = np.unpackbits(bits[:1] if constant else bits, axis=1, count=actions).view(bool)
    return np.broadcast_to(masks, (len(bits), actions)) if constant else masks
