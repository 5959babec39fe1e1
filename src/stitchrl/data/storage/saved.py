"""Our own datasets on disk: Minari's HDF5 form, with a header for all that Minari has no place for."""

import io
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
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
from stitchrl.files import atomic, is_scratch, write_errors
from stitchrl.outputs import Output
from stitchrl.spaces import ActionPart, Actions, DiscreteActions, Record, Task

FORMAT_VERSION = 2
METADATA, MAIN_FILE, NAMESPACE_FILE = "metadata.json", "main_data.hdf5", "namespace_metadata.json"
HEADER = "stitchrl"  # an attribute of the HDF5 file, so that replacing that one file replaces the dataset


class DatasetHeader(Record):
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


def _has_only_our_episodes(path: Path) -> bool:
    with h5py.File(path) as file:
        return json.loads(file.attrs[HEADER])["episodes"] == len(file)


EPISODES = Output("a dataset", _has_only_our_episodes)
DESCRIPTION = Output("a dataset's metadata", lambda path: "minari_version" in json.loads(path.read_bytes()))


def minari_root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")


def is_vacant(path: Path) -> bool:
    """Whether nothing is there, but for what a killed writer left."""
    return not path.exists() or (path.is_dir() and all(map(is_scratch, path.iterdir())))


def save(data: Steps, path: Path, overwrite: bool) -> None:
    folder, root = path / "data", minari_root().resolve()
    name = path.resolve().relative_to(root if root in path.resolve().parents else path.resolve().parent)
    if is_vacant(path):
        with atomic(folder if (is_there := path.exists()) else path) as partial:
            (inner := partial if is_there else partial / "data").mkdir(parents=True)
            _write(data, inner / MAIN_FILE, inner / METADATA, name)
    elif not EPISODES.is_ours(folder / MAIN_FILE):
        raise StitchError(f"{path} exists and is not a dataset that stitchrl saved. Choose another path.")
    elif not overwrite:
        raise StitchError(f"{path} already holds a dataset. Choose another path, or pass overwrite=True.")
    else:  # both files are whole before either is renamed
        with DESCRIPTION.writing(folder / METADATA) as metadata, EPISODES.writing(folder / MAIN_FILE) as main:
            _write(data, main, metadata, name)
    for namespace in name.parents[:-1]:
        with (
            suppress(FileExistsError),
            write_errors(root),
            (root / namespace / NAMESPACE_FILE).open("x") as file,
        ):
            file.write("{}")


def action_numbers(space: DiscreteActions) -> NDArray[np.int64]:
    """Minari's number for each discrete action: the label itself where it can be one, else its index."""
    labels = space.decode(np.arange(space.size))
    return (
        labels if labels.dtype.kind == "i" and labels[0] >= 0 and labels[-1] < 4096 else np.arange(space.size)
    )


def action_layout(actions: Actions) -> tuple[dict[str, Any], dict[str, list[ActionPart]]]:
    """Minari's record of the space, and the parts that each array holds, by its path.

    Parts that are named "0", "1" or "arm/grip" came from a MultiDiscrete, a Tuple or a Dict, and become one again.
    """
    arrays: dict[str, list[ActionPart]] = {}

    def space(path: str, parts: dict[tuple[str, ...], ActionPart]) -> dict[str, Any]:
        if part := parts.get(()):
            arrays[path] = [part]
            if part.space.kind == "continuous":
                return _box(
                    "float32", part.shape, *np.reshape([part.space.low, part.space.high], (2, *part.shape))
                )
            return {
                "type": "Discrete",
                "dtype": "int64",
                "start": 0,
                "n": int(action_numbers(part.space)[-1]) + 1,
            }
        keys = list(dict.fromkeys(key[0] for key in parts))
        is_numbered = keys == [str(index) for index in range(len(keys))]
        paths = {key: f"{path}/{'_index_' * is_numbered}{key}" for key in keys}
        inner = {k: space(paths[k], {key[1:]: parts[key] for key in parts if key[0] == k}) for k in keys}
        if not is_numbered:
            return {"type": "Dict", "subspaces": inner}
        if len(keys) == 1 or any(one["type"] != "Discrete" for one in inner.values()):
            return {"type": "Tuple", "subspaces": list(inner.values())}
        arrays[path] = [arrays.pop(paths[key])[0] for key in keys]
        sizes = [one["n"] for one in inner.values()]
        return {"type": "MultiDiscrete", "dtype": "int64", "nvec": sizes, "start": [0] * len(sizes)}

    def key(name: str) -> tuple[str, ...]:
        is_path = re.fullmatch(r"\w+(/\w+)*", name) and not any(name.startswith(f"{p.name}/") for p in parts)
        return tuple(name.split("/")) if is_path else (quote(name, safe=" ()[]"),)

    if actions.kind != "mixed":
        return space("actions", {(): ActionPart(name="", space=actions, shape=(actions.size,))}), arrays
    parts = actions.parts
    return space("actions", {key(part.name): part for part in parts}), arrays


class _DeferredErrors(io.FileIO):
    """HDF5 crashes when it closes a file after a failed write, so it is never told of one."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return 0


def _write(data: Steps, main: Path, metadata: Path, name: Path) -> None:
    # In a thread, because Ctrl-C in this one would fail a write too.
    with _DeferredErrors(main, "w+") as raw, ThreadPoolExecutor(1) as thread:
        thread.submit(_write_file, data, raw).result()
    if raw.error:
        raise raw.error
    metadata.write_text(json.dumps(_metadata(data, name, main.stat().st_size)))


def _write_file(data: Steps, raw: _DeferredErrors) -> None:
    header = DatasetHeader(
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
    ends = np.zeros((2, data.steps), dtype=bool)
    ends[:, data.offsets[1:] - 1] = data.terminated, ~data.terminated
    columns = {"rewards": data.rewards, "terminations": ends[0], "truncations": ends[1]}
    infos = {
        extra.info: values for name, extra in EXTRAS.items() if (values := getattr(data, name)) is not None
    }
    blocks = _action_blocks(data)
    for path, parts in action_layout(data.task.actions)[1].items():
        own = [blocks[part.name] for part in parts]
        columns[path] = np.stack(own, axis=1) if len(own) > 1 else own[0]
    if data.action_masks is not None and data.task.actions.kind == "discrete":
        numbers = action_numbers(data.task.actions)
        infos["action_mask"] = np.zeros((data.steps, numbers[-1] + 1), dtype=np.int8)
        infos["action_mask"][:, numbers] = data.action_masks
    (links := h5py.h5p.create(h5py.h5p.LINK_CREATE)).set_create_intermediate_group(True)

    def put(group: Any, name: str, array: NDArray[Any]) -> None:  # several times faster than create_dataset
        kind, extent = h5py.h5t.py_create(array.dtype, logical=True), h5py.h5s.create_simple(array.shape)
        dataset = h5py.h5d.create(group, name.encode(), kind, extent, lcpl=links)
        dataset.write(extent, extent, np.ascontiguousarray(array), kind)

    with h5py.File(raw, "w") as file:
        file.attrs[HEADER] = header.model_dump_json()
        for episode in range(data.episodes):
            if raw.error:
                return
            rows = slice(*data.offsets[episode : episode + 2])
            group, seen = file.create_group(f"episode_{episode}"), data.observations[rows]
            group.attrs.update(id=episode, total_steps=data.lengths[episode])
            final = data.final_observations[episode] if data.has_final[episode] else seen[-1]
            put(group.id, "observations", np.concatenate([seen, final[None]]))
            for name, column in columns.items():
                put(group.id, name, column[rows])
            inner = h5py.h5g.create(group.id, b"infos")
            for name, column in infos.items():
                put(inner, name, np.concatenate([column[rows], column[rows][-1:]]))


def _action_blocks(data: Steps) -> dict[str, NDArray[Any]]:
    """Each part as Minari holds it."""
    actions, blocks = data.task.actions, {}
    if actions.kind != "mixed":
        return {"": action_numbers(actions)[data.actions] if actions.kind == "discrete" else data.actions}
    for part, values in zip(actions.parts, actions.decode(data.actions).values(), strict=True):
        space = part.space
        blocks[part.name] = (
            action_numbers(space)[space.encode(values)] if space.kind == "discrete" else values
        )
    return blocks


def _box(dtype: str, shape: tuple[int, ...], low: Any, high: Any) -> dict[str, Any]:
    bounds = {"low": np.broadcast_to(low, shape).tolist(), "high": np.broadcast_to(high, shape).tolist()}
    return {"type": "Box", "dtype": dtype, "shape": shape, **bounds}


def _metadata(data: Steps, name: Path, size: int) -> dict[str, Any]:
    seen, environment = data.task.observations, data.task.environment
    plain = re.sub(r"[^-\w/]", "_", name.as_posix())
    metadata = {
        "dataset_id": plain if re.search(r".-v\d+$", plain) else f"{plain}-v0",
        "minari_version": "0.5.3",  # the layout has not changed since, and later versions accept it
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": data.episodes,
        "total_steps": data.steps,
        "dataset_size": round(size / 1e6, 1),
        "observation_space": json.dumps(
            _box(seen.dtype, seen.shape, *((0, 255) if seen.dtype == "uint8" else (-np.inf, np.inf)))
        ),
        "action_space": json.dumps(action_layout(data.task.actions)[0]),
    }
    if environment and (spec := catalog.spec_json(environment)):
        metadata["env_spec"] = spec
    if environment and environment.reference_returns:
        metadata["ref_min_score"], metadata["ref_max_score"] = environment.reference_returns
    return metadata
