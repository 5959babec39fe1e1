"""Telling a log's format, and handing it to that format's reader."""

import glob
import os
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import h5py

from stitchrl.data import combine, frame_store
from stitchrl.data.dataset import Dataset
from stitchrl.data.options import Options
from stitchrl.data.origin import Finding, listed
from stitchrl.data.readers import (
    action_range,
    arrays,
    d3rlpy,
    dqn_replay,
    folders,
    hdf5,
    lerobot,
    minari,
    minari_atari,
    numpy_files,
    saved,
    unplugged,
)
from stitchrl.data.readers.build import build
from stitchrl.data.readers.damage import reading, refuse_other_kinds
from stitchrl.data.readers.layouts import natural
from stitchrl.data.readers.rows import Rows
from stitchrl.data.steps import Steps
from stitchrl.data.storage.saved import MAIN_FILE
from stitchrl.envs import atari, catalog
from stitchrl.errors import StitchError
from stitchrl.outputs import is_run
from stitchrl.spaces import Environment

SHARDED = (dqn_replay, unplugged)  # formats that spread a run over many files


def read_log(source: Any, options: Options) -> Dataset:
    if isinstance(source, Dataset):
        return _adjust(source, options)
    return Dataset.of(_read_any(source, options))


def _read_any(source: Any, options: Options) -> Steps:
    if isinstance(source, Mapping):
        return build(arrays.read(source, "the arrays", "arrays", options), options)
    if type(source).__module__.partition(".")[0] in ("pandas", "polars") and hasattr(type(source), "columns"):
        from stitchrl.data.tables import reader

        return build(reader.read_frame(source, options), options)

    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise StitchError("No log was given.")
    if all(isinstance(episode, Mapping) for episode in sources):
        return build(arrays.read(sources, "the episodes", "arrays", options), options)
    if not all(isinstance(name, str | PathLike) for name in sources):
        if sources[0] is source:
            raise StitchError(
                f"A log is a path, a data frame or a dict of arrays, not a {type(source).__name__}."
            )
        return Dataset.join([read_log(part, options) for part in sources])

    findings: list[Finding] = []
    data = _read_paths([log for name in sources for log in _resolve(str(name), options, findings)], options)
    return data.noted(findings)


def _read_paths(logs: list[tuple[Path, Environment | None]], options: Options) -> Steps:
    parts, tables, runs = list[Steps](), [], defaultdict(list)
    for path, environment in logs:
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


def _resolve(name: str, options: Options, findings: list[Finding]) -> list[tuple[Path, Environment | None]]:
    """The files, or folders that are one log each, that a name stands for."""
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
    listing = folders.Listing()
    with reading(name):
        for match in sorted(matches, key=natural):
            if match == path or not is_run(match.parent):
                listing.add(match)
    home = os.path.commonpath(matches)
    unread = [os.path.relpath(file, home) for file in listing.passed_over]
    if not listing.logs and len({file.suffix for file in listing.doubtful}) == 1:
        listing.logs = listing.doubtful
    else:
        listing.logs += _alike(listing, options)
    unread += [os.path.relpath(file, home) for file in listing.doubtful if file not in listing.logs]
    others = [os.path.relpath(file, home) for file in listing.others]
    if not listing.logs:
        held = f" It holds: {listed(unread + others)}. Give a file by name to try it." * bool(unread + others)
        raise StitchError(f"The folder {name} holds no logs of a known kind.{held}")
    if unread:
        message = f"These may be logs, but are not read: {listed(unread)}. Give one by name to read it or to see why."
        findings.append(Finding("skipped_files", message))
    if others:
        findings.append(Finding("skipped_files", f"These are not read as logs: {listed(others)}.", "note"))
    return [(log, None) for log in sorted(set(listing.logs), key=natural)]


def _alike(listing: folders.Listing, options: Options) -> list[Path]:
    """The doubtful files that are logs of the same task as the first log."""

    def attempt(path: Path) -> Steps | None:
        with suppress(StitchError):  # bad cells do not count against a file: they are reported later
            return _read_paths([(path, None)], replace(options, bad_rows="split"))
        return None

    found, first = [], None
    for path in listing.doubtful:
        if data := attempt(path):
            first = first or (attempt(listing.logs[0]) if listing.logs else None) or data
            with suppress(StitchError):
                combine.check_same_task(first, data)
                found.append(path)
    return found


def _read(path: Path, options: Options) -> Rows | Steps | None:
    """None for a table."""
    if path.is_dir():
        return _read_folder(path, options)
    refuse_other_kinds(path)
    if h5py.is_hdf5(path):
        with hdf5.File(path) as file:
            if data := saved.read(file):
                return data
            if minari.recognises(file):
                return minari.read_hdf5(file, options)
            if d3rlpy.recognises(file):
                return d3rlpy.read(file, options)
            return arrays.read(file.arrays(), str(path), "HDF5", options)
    with path.open("rb") as file:
        start = file.read(6)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith(("/data.pkl", "policy.pth")) for name in archive.namelist()):
                raise StitchError(
                    f"{path} holds a model or PyTorch's tensors. Save a log's arrays with numpy.savez."
                )
            members = numpy_files.npz_members(archive, str(path))
            return arrays.read(members, str(path), "NumPy archive", options) if members else None
    if start == numpy_files.NPY:
        return arrays.read(numpy_files.open_npy(path), str(path), "NumPy file", options)
    if numpy_files.is_pickle(path):
        return arrays.read(numpy_files.open_pickle(path), str(path), "pickle", options)
    from stitchrl.data.readers import arrow

    if start.startswith(arrow.MARKS) and arrow.has_episode_rows(path, options):
        return arrays.read(arrow.read_episodes(path), str(path), "Parquet or Arrow", options)
    return None


def _read_folder(path: Path, options: Options) -> Rows | Steps:
    if frame_store.recognises(path):
        return frame_store.read(path)
    if lerobot.recognises(path):
        return lerobot.read(path, options)
    if not minari.data_folder(path):
        files = {file.stem: numpy_files.npy(file) for file in folders.npy_files(path)}
        return arrays.read(files, str(path), "NumPy files", options)
    if (path / MAIN_FILE).exists():
        with hdf5.File(path / MAIN_FILE) as file:
            if data := saved.read(file):
                return data
    metadata = minari.metadata_of(path)
    return minari_atari.load(path, metadata, options) or minari.read(path, metadata, options)


def _adjust[D: Steps](data: D, options: Options) -> D:
    """A finished dataset takes only the options that leave its arrays alone."""
    options.refuse_all_but(("env", "allow", "rescale_actions"), "a finished dataset")
    if options.allowed:
        data = replace(data, origin=replace(data.source, allowed=data.source.allowed | options.allowed))
    environment = catalog.choose(options.env, data.task.environment)
    space = None
    if environment and (environment != data.task.environment or (options.env and options.rescale_actions)):
        games = [atari.game_of(env.id) for env in (data.task.environment, environment) if env]
        if len(set(games) - {None}) > 1:  # its masks would be another game's
            raise StitchError(
                f"{data.source.places.name} is a log of {games[0]}, not of {games[1]}. Check --env."
            )
        space = catalog.traits(environment).action_space  # refuses an unknown id
        data = replace(data, task=data.task.model_copy(update={"environment": environment}))
    return action_range.fit(data, space, options)
