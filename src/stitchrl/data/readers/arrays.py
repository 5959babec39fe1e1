"""Flat named arrays, in HDF5 or .npz: D4RL, d3rlpy 1.x and the like."""

import math
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stitchrl.data import memory, roles
from stitchrl.data.encoding import as_array
from stitchrl.data.options import Options
from stitchrl.data.origin import Places
from stitchrl.data.rows import Rows
from stitchrl.errors import StitchError

FIELDS = {"reward": "rewards", "terminal": "terminals", "timeout": "timeouts", "done": "dones"}


def read_npz(path: Path, options: Options) -> Rows:
    with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as file:

        def size(name: str) -> int:
            with archive.open(f"{name}.npy") as member:
                old = np.lib.format.read_magic(member) == (1, 0)
                read_header = (
                    np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
                )
                shape, _, dtype = read_header(member)
            if dtype.hasobject:
                raise StitchError(
                    f"{path}: {name!r} is pickled, and opening it could run code. Save it as numbers."
                )
            return math.prod(shape) * dtype.itemsize

        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        return read_named(names, file.__getitem__, size, str(path), "NumPy archive", options)


def read_named(
    names: Sequence[str],
    read: Callable[[str], Any],
    size: Callable[[str], int],
    source: str,
    format: str,
    options: Options,
) -> Rows:
    """Read only the arrays that have a role, once they are known to fit in memory."""
    found = roles.assign(names, options, source)
    found.pop("time", None)
    for role in ("observations", "actions", "reward"):
        roles.need(found, role, names, source)
    memory.reserve(sum(size(name) for used in found.values() for name in used), source)

    fields: dict[str, Any] = {}
    for role, used in found.items():
        arrays = {
            name.split("/", 1)[-1]: as_array(read(name), f"values of {name!r} in {source}") for name in used
        }
        if role.endswith("observations") and (len(used) > 1 or "/" in used[0]):
            fields[role] = arrays
        else:
            fields[FIELDS.get(role, role)] = (
                np.column_stack([*arrays.values()]) if len(used) > 1 else arrays.popitem()[1]
            )
    if isinstance(fields.get("next_observations"), dict) and isinstance(fields["observations"], dict):
        if fields["next_observations"].keys() != fields["observations"].keys():
            fields["next_observations"] = dict(
                zip(fields["observations"], fields["next_observations"].values(), strict=True)
            )
    if (log_probs := fields.pop("action_log_probs", None)) is not None:
        fields.setdefault("action_probs", np.exp(log_probs.clip(max=80)))
    if (episode := fields.pop("episode", None)) is not None:
        fields["last"] = np.append(
            (episode[1:] != episode[:-1]).reshape(len(episode) - 1, -1).any(axis=1), True
        )
    return Rows(
        places=Places.count(source, len(fields["rewards"])),
        format=format,
        names={FIELDS.get(role, role): used[0] for role, used in found.items()},
        columns=roles.describe(found, names),
        **fields,
    )
