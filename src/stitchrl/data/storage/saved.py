"""Our own datasets on disk: Minari's HDF5 form, with a header for all that Minari has no place for."""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from stitchrl.data.dataset import Dataset
from stitchrl.data.origin import Finding, Origin, Places
from stitchrl.data.readers import hdf5
from stitchrl.data.readers.minari import MAIN_FILE, METADATA
from stitchrl.envs import catalog
from stitchrl.errors import StitchError, check_version
from stitchrl.files import atomic
from stitchrl.spaces import Actions, ContinuousActions, Record, Task

FORMAT_VERSION = 1
HEADER = "stitchrl"  # an attribute of the HDF5 file, so that replacing that one file replaces the dataset


class Header(Record):
    format_version: int = FORMAT_VERSION
    task: Task
    episodes: int
    sequential: bool
    recipe: dict[str, JsonValue]
    without_final: list[int]  # these episodes repeat their last observation, because Minari needs one more
    earlier_rewards: list[float] | None
    errors: list[Finding]  # saving a log must not make its faults pass the audit


def save(data: Dataset, path: Path, overwrite: bool) -> None:
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        if not _is_ours(path / "data" / MAIN_FILE):
            raise StitchError(f"{path} exists and is not a dataset that stitchrl saved. Choose another path.")
        if not overwrite:
            raise StitchError(f"{path} already holds a dataset. Choose another path, or pass overwrite=True.")
        _write(data, path / "data", path)
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.mkdir(parents=True, exist_ok=True)
        _write(data, partial, path)
        path.mkdir(exist_ok=True)
        partial.rename(path / "data")
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def read(file: hdf5.File) -> Dataset | None:
    """None if the file is another program's, or if Minari has since added episodes to it."""
    if HEADER not in file.attrs:
        return None
    fields = json.loads(file.attrs[HEADER])
    check_version(file.filename, fields, FORMAT_VERSION)
    header = Header.model_validate(fields)
    if len(file) > header.episodes:
        return None

    def pieces(name: str) -> list[NDArray[Any]]:
        return [file.read(f"episode_{episode}/{name}") for episode in range(header.episodes)]

    def without_last(padded: list[NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate([piece[:-1] for piece in padded])

    def info(name: str) -> Any:
        return without_last(pieces(f"infos/{name}")) if f"episode_0/infos/{name}" in file else None

    task, observations, rewards = header.task, pieces("observations"), pieces("rewards")
    actions, masks = np.concatenate(pieces("actions")), info("action_mask")
    fits = [(len(r) + 1, *task.observations.shape) for r in rewards] == [o.shape for o in observations]
    if not fits or len(actions) != sum(map(len, rewards)):
        raise ValueError("its arrays do not fit its header")
    if task.actions.kind == "discrete":
        numbers = _action_numbers(task.actions)
        if not np.isin(actions, numbers).all():
            raise ValueError("its actions do not fit its header")
        actions, masks = np.searchsorted(numbers, actions), None if masks is None else masks[:, numbers] == 1
    finals, has_final = np.stack([piece[-1] for piece in observations]), np.ones(header.episodes, dtype=bool)
    finals[header.without_final], has_final[header.without_final] = 0, False
    return Dataset(
        task=task.model_copy(
            update={"environment": task.environment and catalog.without_module(task.environment)}
        ),
        observations=without_last(observations),
        actions=actions,
        rewards=np.concatenate(rewards),
        offsets=np.cumsum([0, *map(len, rewards)]),
        terminated=np.array([flags[-1] for flags in pieces("terminations")]),
        final_observations=finals,
        has_final=has_final,
        action_masks=masks,
        sequential=header.sequential,
        recipe=header.recipe,
        action_probs=info("action_prob"),
        life_lost=info("life_lost"),
        earlier_rewards=None
        if header.earlier_rewards is None
        else np.array(header.earlier_rewards, np.float32),
        origin=Origin(
            Places.count(file.filename, len(actions)),
            "Minari, saved by stitchrl",
            findings=tuple(header.errors),
        ),
    )


def _is_ours(path: Path) -> bool:
    try:
        with h5py.File(path) as file:
            return json.loads(file.attrs[HEADER])["episodes"] == len(file)
    except OSError, KeyError:
        return False


def _action_numbers(space: Actions) -> NDArray[np.int64]:
    """Minari's number for each discrete action: the label itself where it can be one, else its index."""
    labels = space.decode(np.arange(space.size))
    return (
        labels if labels.dtype.kind == "i" and labels[0] >= 0 and labels[-1] < 4096 else np.arange(space.size)
    )


def _write(data: Dataset, folder: Path, path: Path) -> None:
    header = Header(
        task=data.task,
        episodes=data.episodes,
        sequential=data.sequential,
        recipe=data.recipe,
        without_final=np.flatnonzero(~data.has_final).tolist(),
        earlier_rewards=None if data.earlier_rewards is None else data.earlier_rewards.tolist(),
        errors=[finding for finding in data.source.findings if finding.severity == "error"],
    )
    # Both files are whole before either is renamed.
    with atomic(folder / METADATA) as metadata, atomic(folder / MAIN_FILE) as main:
        with h5py.File(main, "w") as file:
            file.attrs[HEADER] = header.model_dump_json()
            _write_episodes(data, file)
        metadata.write_text(json.dumps(_metadata(data, path.name, main.stat().st_size)))


def _write_episodes(data: Dataset, file: h5py.File) -> None:
    ends = np.zeros((2, data.steps), dtype=bool)
    ends[:, data.offsets[1:] - 1] = data.terminated, ~data.terminated
    columns = {
        "actions": data.actions,
        "rewards": data.rewards,
        "terminations": ends[0],
        "truncations": ends[1],
    }
    infos: dict[str, NDArray[Any]] = {} if data.action_probs is None else {"action_prob": data.action_probs}
    if data.life_lost is not None:
        infos["life_lost"] = data.life_lost
    if data.task.actions.kind == "discrete":
        numbers = _action_numbers(data.task.actions)
        columns["actions"] = numbers[data.actions]
        if data.action_masks is not None:
            infos["action_mask"] = np.zeros((data.steps, numbers[-1] + 1), dtype=np.int8)
            infos["action_mask"][:, numbers] = data.action_masks

    def put(group: Any, name: str, array: NDArray[Any]) -> None:  # several times faster than create_dataset
        kind, extent = h5py.h5t.py_create(array.dtype, logical=True), h5py.h5s.create_simple(array.shape)
        h5py.h5d.create(group, name.encode(), kind, extent).write(
            extent, extent, np.ascontiguousarray(array), kind
        )

    for episode in range(data.episodes):
        rows = slice(*data.offsets[episode : episode + 2])
        group = file.create_group(f"episode_{episode}")
        group.attrs.update(id=episode, total_steps=data.lengths[episode])
        final = data.final_observations[episode] if data.has_final[episode] else data.observations[rows][-1]
        put(group.id, "observations", np.concatenate([data.observations[rows], final[None]]))
        for name, column in columns.items():
            put(group.id, name, column[rows])
        inner = h5py.h5g.create(group.id, b"infos")
        for name, column in infos.items():
            put(inner, name, np.concatenate([column[rows], column[rows][-1:]]))


def _metadata(data: Dataset, name: str, size: int) -> dict[str, Any]:
    def box(dtype: str, shape: tuple[int, ...], low: Any, high: Any) -> dict[str, Any]:
        bounds = {"low": np.broadcast_to(low, shape).tolist(), "high": np.broadcast_to(high, shape).tolist()}
        return {"type": "Box", "dtype": dtype, "shape": shape, **bounds}

    seen, acts, environment = data.task.observations, data.task.actions, data.task.environment
    if isinstance(acts, ContinuousActions):
        action_space = box("float32", (acts.size,), acts.low, acts.high)
    else:
        action_space = {
            "type": "Discrete",
            "dtype": "int64",
            "start": 0,
            "n": int(_action_numbers(acts)[-1]) + 1,
        }
    name = re.sub(r"[^-\w]", "_", name)
    metadata = {
        "dataset_id": name if re.search(r".-v\d+$", name) else f"{name}-v0",
        "minari_version": "0.5.3",  # the layout has not changed since, and later versions accept it
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": data.episodes,
        "total_steps": data.steps,
        "dataset_size": round(size / 1e6, 1),
        "observation_space": json.dumps(
            box(seen.dtype, seen.shape, *((0, 255) if seen.dtype == "uint8" else (-np.inf, np.inf)))
        ),
        "action_space": json.dumps(action_space),
    }
    if environment and (spec := catalog.spec_json(environment)):
        metadata["env_spec"] = spec
    if environment and environment.reference_returns:
        metadata["ref_min_score"], metadata["ref_max_score"] = environment.reference_returns
    return metadata
