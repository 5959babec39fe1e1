"""A clip of one episode."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.envs.fleet import Fleet
from stitchrl.envs.play import Player
from stitchrl.errors import StitchError, require
from stitchrl.files import atomic

SLOWEST = 4  # frames a second. A simulator that decides more rarely is shown sped up


class Camera:
    """A player that films the first environment before each of its decisions."""

    def __init__(self, player: Player, envs: Fleet, writer: Any) -> None:
        self.player, self.envs, self.writer = player, envs, writer
        self.keep = player.keep

    def act(self, observations: list[Any], rewards: list[float], *, masks: Any) -> NDArray[Any]:
        self.shoot()
        return self.player.act(observations, rewards, masks=masks)

    def shoot(self) -> None:
        [frame] = self.envs.call("render", {0: {}})
        if np.ndim(frame) != 3:
            raise StitchError('A clip needs an environment that was made with render_mode="rgb_array".')
        # H.264 needs even sides.
        self.writer.append_data(frame[: len(frame) // 2 * 2, : frame.shape[1] // 2 * 2])


@contextmanager
def open_clip(path: str | os.PathLike[str], frame_rate: float | None) -> Iterator[Any]:
    path, rate = Path(path).expanduser(), max(frame_rate or 30, SLOWEST)
    formats: dict[str, dict[str, Any]] = {
        ".mp4": dict(fps=rate, macro_block_size=2),
        ".gif": dict(duration=1000 / rate, loop=0),
    }
    if (suffix := path.suffix.lower()) not in formats:
        raise StitchError(f"A clip's name must end in .mp4 or .gif, not {path.name!r}.")
    imageio = require("imageio.v2", "video")
    require("imageio_ffmpeg", "video")
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as scratch:  # the writers go by the name's ending
        with closing(
            imageio.get_writer(clip := Path(scratch, f"clip{suffix}"), mode="I", **formats[suffix])
        ) as writer:
            yield writer
        with atomic(path) as partial:
            shutil.copyfile(clip, partial)
