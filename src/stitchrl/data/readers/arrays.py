"""Named arrays, flat or by episode: D4RL's HDF5, .npz, and dicts in memory."""

import math
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from stitchrl.data.options import Options
from stitchrl.data.origin import Places
from stitchrl.data.readers import hdf5, memory, roles
from stitchrl.data.readers.encoding import as_array
from stitchrl.data.readers.rows import FIELDS, Rows, concatenate, last_rows
from stitchrl.errors import StitchError
from stitchrl.spaces import named_parts


def read_hdf5(file: hdf5.File, options: Options) -> Rows:
    names = [name for name in file.arrays() if not name.startswith("metadata/")]
    return _read(names, file.read, lambda name: file[name].nbytes, file.filename, "HDF5", options)


def read_npz(path: Path, options: Options) -> Rows:
    with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as file:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
        headers = {name.removesuffix(".npy"): _npy_header(archive.open(name)) for name in members}
        if not headers:
            raise StitchError(
                f"{path} is a zip archive without NumPy arrays. Save a spreadsheet as CSV; unzip others."
            )

        def size(name: str) -> int:
            shape, _, dtype = headers[name]
            if dtype.hasobject:
                raise StitchError(
                    f"{path}: {name!r} is pickled, and opening it could run code. Save it as numbers."
                )
            return math.prod(shape) * dtype.itemsize

        names = [name for name, (shape, _, dtype) in headers.items() if shape or dtype.hasobject]
        return _read(names, file.__getitem__, size, str(path), "NumPy archive", options)


def _npy_header(member: IO[bytes]) -> tuple[Any, ...]:
    with member:
        if np.lib.format.read_magic(member) == (1, 0):
            return np.lib.format.read_array_header_1_0(member)
        return np.lib.format.read_array_header_2_0(member)


def read_mapping(arrays: Mapping[str, Any], source: str, options: Options) -> Rows:
    flat = _with_rows(arrays)
    return _read(list(flat), flat.__getitem__, lambda _: 0, source, "arrays", options)


def _with_rows(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Without single values, such as an episode's number or total reward."""
    return {
        name: values
        for name, values in (named_parts(arrays) or {}).items()
        if values is not None and not np.isscalar(values)
    }


def read_episodes(episodes: Sequence[Mapping[str, Any]], source: str, options: Options) -> Rows:
    """One dict of arrays for each episode, as the Decision Transformer keeps them."""
    flat = [_with_rows(episode) for episode in episodes]
    if flags := [
        name
        for name, value in episodes[0].items()
        if np.isscalar(value) and any(roles.usual(role, [str(name)]) for role in roles.FLAGS)
    ]:
        raise StitchError(f"{source}: {flags[0]!r} must have a value for each step, not one for the episode.")
    sizes: dict[str, Any] = {}

    def read(name: str) -> Any:
        pieces = [
            as_array(episode.get(name), f"{name} of episode {i} in {source}")
            for i, episode in enumerate(flat)
        ]
        sizes[name] = np.array([len(piece) for piece in pieces])
        return concatenate(pieces, f"{name} of {source}")

    rows = _read(list(flat[0]), read, lambda _: 0, source, "episodes of arrays", options)
    lengths = sizes.pop(rows.names["rewards"])
    for name, size in sizes.items():
        extra = rows.columns[name] == "observations" and size[0] == lengths[0] + 1
        if len(odd := np.flatnonzero(size != lengths + extra)):
            raise StitchError(
                f"{source}, episode {odd[0]}: {name!r} has length {size[odd[0]]} for {lengths[odd[0]]} "
                "rewards."
            )
    rows.last = last_rows(lengths)
    return rows


def _read(
    names: Sequence[str],
    read: Callable[[str], Any],
    size: Callable[[str], int],
    source: str,
    format: str,
    options: Options,
) -> Rows:
    """Read only the arrays that have a role, once they are known to fit in memory."""
    options.refuse(("time", "decimal", "time_format"), source)
    if callable(options.reward):
        raise StitchError(f"A reward can be computed only from a table, which {source} is not.")
    found = roles.assign(names, options, source)
    found.pop("time", None)
    for role in ("observations", "actions", "reward"):
        roles.need(found, role, names, source)
    memory.Budget(source).take(sum(size(name) for used in found.values() for name in used))

    fields: dict[str, Any] = {}
    for role, used in found.items():
        arrays = [as_array(read(name), f"values of {name!r} in {source}") for name in used]
        if role.endswith("observations") and (len(used) > 1 or "/" in used[0]):
            roles.check_next(found, source)
            fields[role] = dict(zip(map(roles.part_name, found["observations"]), arrays, strict=True))
        elif role == "actions" and (len(used) > 1 or "/" in used[0]):
            names_of_parts = [name.partition("/")[2] or name for name in used]
            fields[role] = dict(
                zip(names_of_parts if len(set(names_of_parts)) == len(used) else used, arrays, strict=True)
            )
        else:
            fields[FIELDS.get(role, role)] = np.column_stack(arrays) if len(used) > 1 else arrays[0]
    if (episode := fields.pop("episode", None)) is not None:
        episode = episode.reshape(len(episode), -1)
        fields["last"] = np.append((episode[1:] != episode[:-1]).any(axis=1), True)
        if len(np.unique(episode[fields["last"]], axis=0)) < fields["last"].sum():
            raise StitchError(
                f"The episodes of {source} are interleaved. Sort its arrays by episode, or use a table."
            )
    return Rows(
        places=Places.count(source, len(fields["rewards"])),
        format=format,
        names={FIELDS.get(role, role): used[0] for role, used in found.items()},
        columns=roles.describe(found, names),
        **fields,
    )
