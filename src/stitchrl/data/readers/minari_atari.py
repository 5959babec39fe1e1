"""Minari's Atari sets, whose frames are the console's whole screens."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from stitchrl.data.atari import episode, shared_actions
from stitchrl.data.dataset import Dataset
from stitchrl.data.options import Options
from stitchrl.data.origin import Finding
from stitchrl.data.readers import minari
from stitchrl.data.readers.memory import Budget
from stitchrl.data.storage import convert, saved
from stitchrl.envs import atari

SCREENS_AT_ONCE = 64
SCREEN_WIDTH = 160

Column = Callable[[str], Any]  # one episode's array or HDF5 dataset, or None if it has none


def load(folder: Path, metadata: dict[str, Any], options: Options) -> Dataset | None:
    """None for any other set, and where `env` names another simulator: the log then keeps its own screens."""
    spec, seen = (metadata.get(name) or {} for name in ("env_spec", "observation_space"))
    named, settings = re.fullmatch(r"(?:\w+:)?ALE/(\w+)-v5", spec.get("id", "")), spec.get("kwargs") or {}
    if (
        not named
        or seen.get("shape", [])[1:] not in ([SCREEN_WIDTH], [SCREEN_WIDTH, 3])
        or seen.get("dtype") != "uint8"
        or settings.get("frameskip", atari.FRAME_SKIP) != atari.FRAME_SKIP
        or any(settings.get(name) for name in ("full_action_space", "continuous", "mode", "difficulty"))
        or (options.env_id and not atari.game_of(options.env_id))
    ):
        return None
    game, findings = convert.choose_game(folder, [named[1]], options), minari.note_wrappers(spec)
    sticky = settings.get("repeat_action_probability", atari.STICKY_ACTIONS)
    message = (
        f"The log's screens are shrunk to grey 84x84 frames. Evaluation differs from the log: its frames are the "
        f"brighter of two screens, and its actions stick with probability {atari.STICKY_ACTIONS}, against {sticky}."
    )
    findings.append(Finding("shrunk_frames", message, "note"))
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    games = (data.noted(findings) for data in _games(game, folder, metadata, seen))
    return convert.converted(folder, "Minari", game, files, games)


def _games(game: str, folder: Path, metadata: dict[str, Any], seen: dict[str, Any]) -> Iterator[Dataset]:
    if (folder / saved.MAIN_FILE).exists():
        with h5py.File(folder / saved.MAIN_FILE) as file:
            minari.check_whole(len(numbers := minari.episodes_in(file)), metadata, str(folder))
            yield from (_game(game, file[f"episode_{number}"].get, seen, folder) for number in numbers)
    else:
        minari.check_whole(len(numbers := minari.episodes_in(folder)), metadata, str(folder))
        yield from (_game(game, _arrow_episode(folder, number), seen, folder) for number in numbers)


def _arrow_episode(folder: Path, number: int) -> Column:
    """Read whole: Minari writes a game as one batch, so a slice would cost as much."""
    from stitchrl.data.readers import arrow

    read = arrow.minari_reader(folder)
    return lambda name: read(number, tuple(name.split("/")))


def _game(game: str, column: Column, seen: dict[str, Any], folder: Path) -> Dataset:
    screens, lives = column("observations"), column("infos/lives")
    steps = len(screens) - 1
    if not 0 < steps <= atari.MAX_STEPS:
        raise ValueError(f"a game has {steps:,} steps, not 1 to {atari.MAX_STEPS:,}")
    frames = [
        atari.shrink(minari.decode(screens[start : start + SCREENS_AT_ONCE], seen, Budget(folder)))
        for start in range(0, len(screens), SCREENS_AT_ONCE)
    ]
    actions, rewards, terminals = (
        column(name)[: steps + 1].ravel() for name in ("actions", "rewards", "terminations")
    )
    if not len(actions) == len(rewards) == len(terminals) == steps:
        raise ValueError(
            f"a game has {len(screens)} screens, {len(actions)} actions and {len(rewards)} rewards"
        )
    lives = lives[: steps + 1].ravel() if lives is not None and len(lives) == steps + 1 else None
    return episode(game, np.concatenate(frames), shared_actions(game, actions), rewards, terminals[-1], lives)
