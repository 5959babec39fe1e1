"""Telling a log's format, and handing it to that format's reader."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import h5py

from stitchrl.data import combine, frame_store
from stitchrl.data.dataset import Dataset
from stitchrl.data.options import Options
from stitchrl.data.readers import (
    arrays,
    d3rlpy,
    dqn_replay,
    hdf5,
    minari,
    minari_atari,
    pickles,
    saved,
    unplugged,
)
from stitchrl.data.readers.build import build
from stitchrl.data.readers.damage import reading
from stitchrl.data.readers.rows import Rows
from stitchrl.data.steps import Steps
from stitchrl.data.storage.saved import MAIN_FILE
from stitchrl.envs import atari, catalog
from stitchrl.errors import StitchError
from stitchrl.spaces import Environment

# Only for telling the logs in a folder from its other files. A log's format is told by its content.
SUFFIXES = re.compile(
    r"\.(csv|tsv|jsonl?|ndjson|parquet|pq|arrow|feather|npz|h5|hdf5|pkl|pickle)(\.gz)?$", re.I
)
SHARDED = (dqn_replay, unplugged)  # formats that spread a run over many files


def read_log(source: Any, options: Options) -> Dataset:
    if isinstance(source, Dataset):
        return _adjust(source, options)
    return Dataset.of(_read_any(source, options))


def _read_any(source: Any, options: Options) -> Steps:
    if isinstance(source, Mapping):
        return build(arrays.read_mapping(source, "the arrays", options), options)
    if type(source).__module__.partition(".")[0] in ("pandas", "polars") and hasattr(type(source), "columns"):
        from stitchrl.data.tables import reader

        return build(reader.read_frame(source, options), options)

    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise StitchError("No log was given.")
    if all(isinstance(episode, Mapping) for episode in sources):
        return build(arrays.read_episodes(sources, "the episodes", options), options)
    if not all(isinstance(name, str | PathLike) for name in sources):
        if sources[0] is source:
            raise StitchError(
                f"A log is a path, a data frame or a dict of arrays, not a {type(source).__name__}."
            )
        return Dataset.join([read_log(part, options) for part in sources])

    parts, tables, runs = list[Steps](), [], defaultdict(list)
    for path, environment in (found for name in sources for found in _resolve(str(name))):
        with reading(path):
            if shard := next(((kind, run) for kind in SHARDED if (run := kind.run_of(path))), None):
                runs[shard].append(path)
                continue
            rows = _read(path, options)
            if rows is None:
                tables.append(path)
            elif isinstance(rows, Steps):
                parts.append(_adjust(rows, options))
            else:
                rows.environment = environment or rows.environment
                parts.append(build(rows, options))
    parts += [_adjust(kind.load(run, paths, options), options) for (kind, run), paths in runs.items()]
    if tables:  # read as one, because an episode may run on from one file into the next
        from stitchrl.data.tables import reader

        parts.append(build(reader.read_files(tables, options), options))
    return parts[0] if len(parts) == 1 else combine.join(parts)


def _resolve(name: str) -> list[tuple[Path, Environment | None]]:
    """The files, or Minari folders, that a name stands for."""
    if name.startswith("d4rl:"):
        from stitchrl.data.readers import d4rl

        return [d4rl.fetch(name.removeprefix("d4rl:"))]
    path, by_id = Path(name).expanduser(), minari.folder_of_id(name)
    if name and path.exists():
        matches = [path]
    elif by_id and by_id.exists():
        matches = [by_id]
    elif not (matches := [Path(match) for match in glob.glob(str(path), recursive=True) if name]):  # noqa: PTH207
        hint = (
            f" If it is a Minari id, first run: minari download {name.removeprefix('minari:')}"
            if by_id
            else ""
        )
        raise StitchError(f"There is no file or folder {name!r}.{hint}")
    paths = dict.fromkeys(log for match in sorted(matches, key=_natural) for log in _logs_in(match))
    if not paths:
        raise StitchError(
            f"The folder {name} holds no logs: no CSV, TSV, JSON Lines, Parquet, HDF5 or .npz files, and no "
            "Atari shards."
        )
    return [(path, None) for path in paths]


def _logs_in(path: Path) -> Iterator[Path]:
    if folder := minari.data_folder(path):
        yield folder
    elif path.name == frame_store.HEADER and frame_store.recognises(path.parent):
        yield path.parent
    elif path.is_file() or frame_store.recognises(path):
        yield path
    elif not path.is_dir():
        raise StitchError(f"{path} is a pipe, a device or a broken link. Save the log to a file first.")
    else:
        for entry in sorted(path.iterdir(), key=_natural):
            is_log = entry.is_dir() or (
                SUFFIXES.search(entry.name) and not entry.name.endswith("metadata.json")
            )
            is_log = is_log or any(kind.NAME.fullmatch(entry.name) for kind in SHARDED)
            if is_log and not entry.name.startswith((".", "_")):
                yield from _logs_in(entry)


def _natural(path: Path) -> list[Any]:
    """Orders "run-2" before "run-10"."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]


def _read(path: Path, options: Options) -> Rows | Steps | None:
    """None for a table."""
    if frame_store.recognises(path):
        return frame_store.read(path)
    if path.is_dir():
        if (path / MAIN_FILE).exists():
            with hdf5.File(path / MAIN_FILE) as file:
                if data := saved.read(file):
                    return data
        return minari_atari.load(path, options) or minari.read(path, options)
    if h5py.is_hdf5(path):
        with hdf5.File(path) as file:
            if "episode_0" in file:  # Minari's file without its folder
                return saved.read(file) or minari.read_hdf5(file, dict(file.attrs), options)
            return d3rlpy.read(file, options) if d3rlpy.recognises(file) else arrays.read_hdf5(file, options)
    with path.open("rb") as file:
        start = file.read(4)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return arrays.read_npz(path, options)
    return pickles.read(path, options) if start.startswith(b"\x80") else None


def _adjust[D: Steps](data: D, options: Options) -> D:
    """A finished dataset takes only the options that leave its arrays alone."""
    options.refuse_all_but(("env", "allow"), "a finished dataset")
    if options.allowed:
        data = replace(data, origin=replace(data.source, allowed=data.source.allowed | options.allowed))
    environment = catalog.choose(options.env, data.task.environment)
    if environment and environment != data.task.environment:
        games = [atari.game_of(env.id) for env in (data.task.environment, environment) if env]
        if len(set(games) - {None}) > 1:  # its masks would be another game's
            raise StitchError(
                f"{data.source.places.name} is a log of {games[0]}, not of {games[1]}. Check --env."
            )
        catalog.traits(environment)  # refuses an unknown id
        data = replace(data, task=data.task.model_copy(update={"environment": environment}))
    return data
