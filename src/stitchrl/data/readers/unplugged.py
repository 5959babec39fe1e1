"""RL Unplugged's Atari episodes: one `tf.Example` for each game, with its frames as PNGs."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stitchrl.data.atari import episode, shared_actions
from stitchrl.data.dataset import Dataset
from stitchrl.data.options import Options
from stitchrl.data.origin import Finding
from stitchrl.data.readers import images, tfrecord
from stitchrl.data.readers.damage import reading
from stitchrl.data.storage import convert
from stitchrl.envs.atari import FRAME, MAX_STEPS
from stitchrl.errors import StitchError

NAME = re.compile(r"(run_\d+)-\d{5}-of-\d{5}")
FEATURES = ("observations", "actions", "unclipped_rewards", "discounts")

OTHER_RETURNS = Finding(
    "other_returns", "In some games, the rewards do not add up to the file's episode_return."
)


def run_of(path: Path) -> Path | None:
    """The run that a file belongs to, if it is a shard."""
    if match := NAME.fullmatch(path.name):
        return path.with_name(match[1])
    return path if path.is_file() and tfrecord.recognises(path) else None


def load(run: Path, paths: Sequence[Path], options: Options) -> Dataset:
    with reading(paths[0]):  # another kind of TFRecord should not be asked for its game
        _check_features(next(tfrecord.examples(paths[0]), {}), paths[0])
    game = convert.choose_game(run, [run.absolute().parent.name], options)
    return convert.converted(run, "RL Unplugged", game, paths, _games(game, paths))


def _check_features(example: tfrecord.Example, path: Path) -> None:
    if missing := [name for name in FEATURES if name not in example]:
        raise StitchError(
            f"{path} has no {', '.join(missing)}. Of TFRecords, only RL Unplugged's Atari episodes are read."
        )


def _games(game: str, paths: Sequence[Path]) -> Iterator[Dataset]:
    for path in paths:
        with reading(path):
            if not path.stat().st_size:
                raise ValueError("it is empty")
            for example in tfrecord.examples(path):
                _check_features(example, path)
                yield _game(game, example)


def _game(game: str, example: dict[str, Any]) -> Dataset:
    pictures, actions, rewards, discounts = (example[name] for name in FEATURES)
    if not 0 < len(pictures) == len(actions) == len(rewards) == len(discounts) <= MAX_STEPS + 1:
        raise ValueError(f"a game has {', '.join(f'{len(example[name]):,} {name}' for name in FEATURES)}")
    sums = np.append(0, np.cumsum(rewards, dtype=np.float64))
    score = example.get("episode_return", sums[-1:])[0]
    # As in RLDS, the last row holds only the final frame. But a reward that counts in the score is not dropped.
    is_step = len(rewards) == 1 or abs(sums[-1] - score) < abs(sums[-2] - score)
    steps = len(rewards) - (not is_step)
    frames = np.stack([images.decode(picture, FRAME, "PNG") for picture in pictures])
    terminated = discounts[-1] == 0 and len(rewards) < MAX_STEPS  # the time limit is stored as a terminal
    data = episode(game, frames, shared_actions(game, actions[:steps]), rewards[:steps], terminated)
    return data.noted([] if np.isclose(sums[steps], score) else [OTHER_RETURNS])
