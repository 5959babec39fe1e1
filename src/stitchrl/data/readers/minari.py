"""Minari datasets, in HDF5, Arrow or Parquet. Nothing that their metadata names is imported."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.options import COLUMN_OPTIONS, Options
from stitchrl.data.origin import Finding, Places
from stitchrl.data.readers import actions, hdf5, images, roles
from stitchrl.data.readers.damage import reading
from stitchrl.data.readers.encoding import UNNAMED
from stitchrl.data.readers.memory import Budget
from stitchrl.data.readers.pickles import MOST_NESTED
from stitchrl.data.readers.rows import Rows, concatenate, final_rows, last_rows
from stitchrl.data.storage.saved import MAIN_FILE, METADATA, minari_root
from stitchrl.envs import catalog
from stitchrl.errors import StitchError
from stitchrl.spaces import Environment

CHOICES = ("Discrete", "MultiDiscrete", "MultiBinary")
ID = re.compile(r"(?:minari:)?((?:[-\w]+/)*[-\w]+-v\d+)")

Key = tuple[str | int, ...]  # a path into an episode. A number indexes a Tuple
Read = Callable[[int, Key], Any]  # one episode's array, or None if it has none


def folder_of_id(name: str) -> Path | None:
    """Where Minari keeps the dataset with this id, if it is one."""
    return minari_root() / match[1] if (match := ID.fullmatch(name)) else None


def data_folder(path: Path) -> Path | None:
    """The folder with the episodes, if `path` is a Minari dataset or a part of one."""
    for folder in (path.parent,) if path.name in (METADATA, MAIN_FILE) else (path / "data", path):
        if (folder / METADATA).is_file() and ((folder / MAIN_FILE).exists() or (folder / "0").is_dir()):
            return folder
    return None


def metadata_of(folder: Path) -> dict[str, Any]:
    with reading(folder / METADATA):
        return _parsed(json.loads((folder / METADATA).read_bytes()))


def _parsed(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Spaces and environments are JSON inside the JSON."""
    return {
        name: json.loads(value) if name.endswith(("_space", "_spec")) else value
        for name, value in metadata.items()
        if value is not None
    }


def read(folder: Path, metadata: dict[str, Any], options: Options) -> Rows:
    if (folder / MAIN_FILE).exists():
        with hdf5.File(folder / MAIN_FILE) as file:
            return read_hdf5(file, options, metadata)
    from stitchrl.data.readers import arrow

    episodes = episodes_in(folder)
    infos = arrow.minari_infos(folder / str(episodes[0]))
    return _read(arrow.minari_reader(folder), episodes, infos, metadata, str(folder), options)


def recognises(file: hdf5.File) -> bool:
    """Minari's file without its folder. Others may name their episodes in the same way."""
    is_plain = all(hasattr(file.get(f"episode_0/{name}"), "shape") for name in ("observations", "actions"))
    return "episode_0/truncations" in file and (is_plain or "observation_space" in file.attrs)


def read_hdf5(file: hdf5.File, options: Options, metadata: dict[str, Any] | None = None) -> Rows:
    metadata = metadata or _parsed(file.attrs)

    def read(episode: int, key: Key) -> Any:
        name = "/".join(
            [f"episode_{episode}", *(f"_index_{part}" if isinstance(part, int) else part for part in key)]
        )
        return None if key[0] == "infos" and name not in file else file.read(name)

    return _read(
        read, episodes_in(file), list(file.get("episode_0/infos", ())), metadata, file.filename, options
    )


def episodes_in(home: Path | hdf5.File) -> list[int]:
    if isinstance(home, Path):
        return sorted(int(entry.name) for entry in home.iterdir() if entry.name.isdigit())
    return sorted(int(name.removeprefix("episode_")) for name in home if name.startswith("episode_"))


def check_whole(episodes: int, metadata: dict[str, Any], source: str) -> None:
    if not episodes or episodes < metadata.get("total_episodes", 0):
        raise StitchError(f"{source} has {episodes:,} of its {metadata.get('total_episodes', 0):,} episodes.")


def _read(
    read: Read, episodes: list[int], infos: list[str], metadata: dict[str, Any], source: str, options: Options
) -> Rows:
    options.refuse(COLUMN_OPTIONS, source)
    check_whole(len(episodes), metadata, source)
    seen, acts = (metadata.get(f"{side}_space", {"type": "Box"}) for side in ("observation", "action"))
    parts = {"/".join(map(str, key)) or actions.UNNAMED: (key, space) for key, space in _leaves(acts)}
    for kind in {space["type"] for _, space in parts.values()} - {"Box", *CHOICES}:
        raise StitchError(f"The actions of {source} hold a {kind} space, which cannot be learned.")
    leaves = {"/".join(map(str, key)) or UNNAMED: (key, space) for key, space in _leaves(seen)}
    chosen = roles.find(options.observations or list(leaves), list(leaves), "observations", source)

    rewards = {episode: piece for episode in episodes if len(piece := read(episode, ("rewards",)))}
    lengths, budget, observed = [len(piece) for piece in rewards.values()], Budget(source), dict[int, int]()

    def column(key: Key, space: dict[str, Any] | None = None, extra: int = 0) -> Any:
        """The episodes end to end. Arrow pads every column to the length of the observations."""
        pieces = []
        for episode, length in zip(rewards, lengths, strict=True):
            if (piece := read(episode, key)) is None:
                return None
            if len(piece) - length not in (0, 1) or (
                extra and observed.setdefault(episode, len(piece)) != len(piece)
            ):
                raise StitchError(
                    f"{source}, episode {episode}: {key[0]} has {len(piece)} rows for {length} rewards."
                )
            pieces.append(decode(piece[: length + extra], space or {}, budget))
        return concatenate(pieces, f"{key[0]} of {source}")

    mask = "action_mask" if options.action_masks is None else options.action_masks
    masks = column(("infos", mask)) if mask and acts["type"] == "Discrete" else None
    if options.action_masks and masks is None:
        raise StitchError(f"{source} has no masks of discrete actions in infos/{mask} (--action-masks).")
    rows = Rows(
        places=Places.count(source, sum(lengths)),
        format="Minari",
        observations={
            name: column(("observations", *leaves[name][0]), leaves[name][1], extra=1) for name in chosen
        },
        actions={name: column(("actions", *key), space) for name, (key, space) in parts.items()},
        rewards=concatenate(list(rewards.values()), "rewards"),
        terminals=column(("terminations",)),
        timeouts=column(("truncations",)),
        last=last_rows(lengths),
        has_final=final_rows(lengths, list(observed.values())),
        action_masks=masks,
        categories={
            name: _categories(leaves[name][1], sum(lengths), budget)
            for name in chosen
            if leaves[name][1]["type"] == "Discrete"
        },
        first_action=acts.get("start", 0),
        discrete={name: space["type"] in CHOICES for name, (_, space) in parts.items()}
        if "action_space" in metadata
        else None,
        columns={name: "observations" if name in chosen else "not used" for name in leaves}
        | {
            f"infos/{name}": "action masks" if name == mask and masks is not None else "not used"
            for name in infos
        },
    )
    # Some sets flag every step at which the goal is held, and run on. Their own episodes are what counts.
    if rows.last is not None and (early := np.logical_or(rows.terminals, rows.timeouts) & ~rows.last).any():
        message = f"Flags before the end of an episode are ignored in {early.sum():,} rows."
        rows.findings.append(Finding("flag_mid_episode", message))
        rows.terminals, rows.timeouts = rows.terminals * rows.last, rows.timeouts * rows.last
    rows.environment = _environment(metadata, rows.findings)
    return rows


def _leaves(space: dict[str, Any], key: Key = ()) -> Iterator[tuple[Key, dict[str, Any]]]:
    if len(key) > MOST_NESTED:
        raise RecursionError
    if (inner := space.get("subspaces")) is None:
        yield key, space
    else:
        for name, part in inner.items() if isinstance(inner, dict) else enumerate(inner):
            yield from _leaves(part, (*key, name))


def _categories(space: dict[str, Any], steps: int, budget: Budget) -> tuple[int, ...]:
    budget.take(4 * space["n"] * steps)  # one-hot
    return tuple(range(space.get("start", 0), space.get("start", 0) + space["n"]))


def decode(values: NDArray[Any], space: dict[str, Any], budget: Budget) -> NDArray[Any]:
    if "shape" not in space:
        return values
    shape = tuple(space["shape"])
    # Told by the bytes, because the metadata of older sets does not say. A raw frame has its full size.
    is_raw = values.dtype.kind != "O" and values[0].size == np.prod(shape)
    if not is_raw and bytes(values[0][:2]) == b"\xff\xd8":
        budget.take(len(values) * int(np.prod(shape)))
        return np.stack([images.decode(bytes(frame), shape, "JPEG") for frame in values])
    values = values.reshape(len(values), *shape)
    with np.errstate(over="ignore"):  # infinities are reported with their place
        return values.astype(np.float32) if values.dtype == np.float64 else values


def note_wrappers(spec: dict[str, Any]) -> list[Finding]:
    if not (wrappers := [wrapper["name"] for wrapper in spec.get("additional_wrappers") or ()]):
        return []
    message = (
        f"The log was made in {spec['id']} with wrappers, which evaluation will not apply: "
        f"{', '.join(wrappers)}."
    )
    return [Finding("wrappers", message)]


def _environment(metadata: dict[str, Any], findings: list[Finding]) -> Environment | None:
    if not (spec := metadata.get("eval_env_spec") or metadata.get("env_spec")):
        return None
    findings += note_wrappers(spec)
    kwargs = {name: value for name, value in (spec.get("kwargs") or {}).items() if name != "render_mode"}
    if spec.get("max_episode_steps"):
        kwargs["max_episode_steps"] = spec["max_episode_steps"]
    scores = (metadata.get("ref_min_score"), metadata.get("ref_max_score"))
    known = catalog.describe(spec["id"]).reference_returns if None in scores else scores
    return catalog.without_module(
        Environment.model_validate({"id": spec["id"], "kwargs": kwargs, "reference_returns": known})
    )
