"""The files of a frame store: a header, and one raw little-endian file for each column."""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue, PositiveInt

from stitchrl.data.origin import Finding
from stitchrl.data.steps import EXTRAS, PER_STEP, Steps
from stitchrl.data.storage.frames import pieces
from stitchrl.data.storage.saved import is_vacant
from stitchrl.errors import StitchError
from stitchrl.files import atomic, remove_leftovers
from stitchrl.spaces import Record, Task

FORMAT_VERSION = 2
HEADER = "frames.json"

OPTIONAL = ("action_masks", *EXTRAS, "earlier_rewards")


class FrameStoreHeader(Record):
    format_version: int = FORMAT_VERSION
    task: Task
    steps: PositiveInt
    episodes: PositiveInt
    optional: list[str]  # the columns that this store has, of those that a store may lack
    sequential: bool
    recipe: dict[str, JsonValue]
    converted_from: str | None
    other_rows: dict[str, int]
    findings: list[Finding]
    continuing: bool = False
    reward_expression: str | None = None


def recognises(path: Path) -> bool:
    return (path / HEADER).is_file() and any(path.glob("*.bin"))  # the name alone may be a user's table


def write(
    path: Path,
    parts: Iterable[Steps],
    *,
    recipe: dict[str, JsonValue] | None = None,
    converted_from: str | None = None,
) -> None:
    """Write datasets of one task end to end, holding one at a time. The folder appears once it is whole."""
    if not is_vacant(path):
        raise StitchError(f"{path} exists, and a frame store replaces nothing. Choose another path.")
    remove_leftovers(path)
    with atomic(path) as partial:
        partial.mkdir()
        _fill(partial, parts, recipe or {}, converted_from)


def layout(task: Task, optional: list[str]) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Each file's type, and the shape of its rows."""
    frame, actions = task.observations.shape, task.actions.size
    files = {
        "observations": ("u1", frame),
        "actions": ("<i8", ()) if task.actions.kind == "discrete" else ("<f4", (actions,)),
        "rewards": ("<f4", ()),
        "action_masks": ("u1", (math.ceil(actions / 8),)),  # a bit for each action
        **{name: (extra.dtype, ()) for name, extra in EXTRAS.items()},
        "lengths": ("<i8", ()),
        "terminated": ("?", ()),
        "final_observations": ("u1", frame),
        "has_final": ("?", ()),
        "earlier_rewards": ("<f4", ()),
        "frame_digests": ("u1", (32,)),
    }
    return {name: kind for name, kind in files.items() if name in optional or name not in OPTIONAL}


def _fill(
    folder: Path, parts: Iterable[Steps], recipe: dict[str, JsonValue], converted_from: str | None
) -> None:
    outline: dict[str, Any] | None = None
    steps, episodes, other_rows, findings = 0, 0, Counter[str](), dict[Finding, None]()
    with ExitStack() as stack:
        files: dict[str, BinaryIO] = {}
        for part in parts:
            own = {
                name: getattr(part, name)
                for name in ("task", "sequential", "continuing", "reward_expression")
            }
            own["optional"] = [name for name in OPTIONAL if getattr(part, name) is not None]
            if part.task.observations.dtype != "uint8" or own != (outline := outline or own):
                raise StitchError(
                    "A frame store's parts must be image logs with one task and the same columns."
                )
            for name, (dtype, row) in layout(part.task, own["optional"]).items():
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
    header = FrameStoreHeader(
        **outline,
        steps=steps,
        episodes=episodes,
        recipe=recipe,
        converted_from=converted_from,
        other_rows=+other_rows,
        findings=list(findings),
    )
    (folder / HEADER).write_text(header.model_dump_json(indent=2) + "\n", encoding="utf-8")


def _column(part: Steps, name: str) -> NDArray[Any]:
    if name == "frame_digests":
        return part.episode_digests
    return np.packbits(getattr(part, name), axis=1) if name == "action_masks" else getattr(part, name)
