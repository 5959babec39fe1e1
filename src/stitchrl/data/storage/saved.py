"""Our own datasets on disk: Minari's HDF5 form, with a header for all that Minari has no place for."""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any
from urllib.parse import quote

import h5py
import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from stitchrl.data.origin import Finding
from stitchrl.data.steps import EXTRAS, Steps
from stitchrl.envs import catalog
from stitchrl.errors import StitchError
from stitchrl.files import atomic
from stitchrl.spaces import Actions, ContinuousActions, DiscreteActions, Record, Task

FORMAT_VERSION = 2
METADATA, MAIN_FILE = "metadata.json", "main_data.hdf5"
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
    continuing: bool = False
    reward_expression: str | None = None


def save(data: Steps, path: Path, overwrite: bool) -> None:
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


def _is_ours(path: Path) -> bool:
    try:
        with h5py.File(path) as file:
            return json.loads(file.attrs[HEADER])["episodes"] == len(file)
    except OSError, KeyError:
        return False


def action_numbers(space: DiscreteActions) -> NDArray[np.int64]:
    """Minari's number for each discrete action: the label itself where it can be one, else its index."""
    labels = space.decode(np.arange(space.size))
    return (
        labels if labels.dtype.kind == "i" and labels[0] >= 0 and labels[-1] < 4096 else np.arange(space.size)
    )


def action_arrays(actions: Actions) -> dict[str, tuple[ContinuousActions | DiscreteActions, tuple[int, ...]]]:
    """The space and the shape of each array of actions, by its path. Mixed actions are a Dict."""
    if actions.kind != "mixed":
        return {"actions": (actions, (actions.size,))}
    # A slash would begin a group.
    return {f"actions/{quote(part.name, safe=' ()[]')}": (part.space, part.shape) for part in actions.parts}


def _write(data: Steps, folder: Path, path: Path) -> None:
    header = Header(
        task=data.task,
        episodes=data.episodes,
        sequential=data.sequential,
        recipe=data.recipe,
        without_final=np.flatnonzero(~data.has_final).tolist(),
        earlier_rewards=None if data.earlier_rewards is None else data.earlier_rewards.tolist(),
        errors=[finding for finding in data.source.findings if finding.severity == "error"],
        continuing=data.continuing,
        reward_expression=data.reward_expression,
    )
    # Both files are whole before either is renamed.
    with atomic(folder / METADATA) as metadata, atomic(folder / MAIN_FILE) as main:
        with h5py.File(main, "w") as file:
            file.attrs[HEADER] = header.model_dump_json()
            _write_episodes(data, file)
        metadata.write_text(json.dumps(_metadata(data, path.name, main.stat().st_size)))


def _write_episodes(data: Steps, file: h5py.File) -> None:
    ends = np.zeros((2, data.steps), dtype=bool)
    ends[:, data.offsets[1:] - 1] = data.terminated, ~data.terminated
    columns = {"rewards": data.rewards, "terminations": ends[0], "truncations": ends[1]}
    infos = {
        extra.info: values for name, extra in EXTRAS.items() if (values := getattr(data, name)) is not None
    }
    encoded = data.actions.reshape(data.steps, -1)
    for name, (space, shape) in action_arrays(data.task.actions).items():
        block, encoded = np.hsplit(encoded, [len(space.label_counts)])
        if space.kind == "continuous":
            columns[name] = block.reshape(-1, *shape)
            continue
        numbers = action_numbers(space)
        columns[name] = numbers[block[:, 0].astype(np.int64)]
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
        if "actions" not in columns:
            h5py.h5g.create(group.id, b"actions")
        for name, column in columns.items():
            put(group.id, name, column[rows])
        inner = h5py.h5g.create(group.id, b"infos")
        for name, column in infos.items():
            put(inner, name, np.concatenate([column[rows], column[rows][-1:]]))


def _metadata(data: Steps, name: str, size: int) -> dict[str, Any]:
    def box(dtype: str, shape: tuple[int, ...], low: Any, high: Any) -> dict[str, Any]:
        bounds = {"low": np.broadcast_to(low, shape).tolist(), "high": np.broadcast_to(high, shape).tolist()}
        return {"type": "Box", "dtype": dtype, "shape": shape, **bounds}

    seen, environment = data.task.observations, data.task.environment
    parts = {
        path.removeprefix("actions/"): box(
            "float32", shape, *np.reshape([space.low, space.high], (2, *shape))
        )
        if space.kind == "continuous"
        else {"type": "Discrete", "dtype": "int64", "start": 0, "n": int(action_numbers(space)[-1]) + 1}
        for path, (space, shape) in action_arrays(data.task.actions).items()
    }
    action_space = {"type": "Dict", "subspaces": parts} if len(parts) > 1 else parts["actions"]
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
