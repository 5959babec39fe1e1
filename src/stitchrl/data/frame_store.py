"""Image logs of any size, which are mapped into memory from a folder."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.dataset import Dataset
from stitchrl.data.origin import Origin, Places
from stitchrl.data.steps import PER_STEP
from stitchrl.data.storage.frame_files import (
    FORMAT_VERSION,
    HEADER,
    FrameStoreHeader,
    layout,
    recognises,
    write,
)
from stitchrl.data.storage.frames import pieces
from stitchrl.envs import catalog
from stitchrl.errors import check_version

__all__ = ["HEADER", "read", "recognises", "write"]


def read(path: Path) -> Dataset:
    """Map the store into memory. No frame is read."""
    fields = json.loads((path / HEADER).read_bytes())
    check_version(path, fields, FORMAT_VERSION)
    header = FrameStoreHeader.model_validate(fields)
    task, columns = header.task, dict[str, Any]()
    for name, (dtype, row) in layout(task, header.optional).items():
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
    for column, labels in zip(actions.reshape(len(actions), -1).T, task.actions.label_counts, strict=True):
        if labels and not 0 <= column.min() <= column.max() < labels:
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
        continuing=header.continuing,
        reward_expression=header.reward_expression,
        origin=Origin(
            Places.count(str(path), header.steps),
            header.converted_from or "frame store",
            other_rows=header.other_rows,
            findings=tuple(header.findings),
        ),
    )


def _unpack_masks(bits: NDArray[np.uint8], actions: int) -> NDArray[np.bool_]:
    """A game's legal actions never change, and then take one row of memory."""
    constant = all((piece[1:] == piece[:-1]).all() and (piece[0] == bits[0]).all() for piece in pieces(bits))
    masks = np.unpackbits(bits[:1] if constant else bits, axis=1, count=actions).view(bool)
    return np.broadcast_to(masks, (len(bits), actions)) if constant else masks
