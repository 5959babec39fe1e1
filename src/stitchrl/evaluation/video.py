"""A clip of one episode."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from stitchrl.envs.batch import EnvBatch
from stitchrl.envs.play import Player
from stitchrl.errors import StitchError, require
from stitchrl.outputs import Output, marked

SLOWEST = 4  # frames a second. A simulator that decides more rarely is shown sped up
_MARK = "A clip made by stitchrl"
CLIP = Output("a clip", marked(_MARK.encode()))


class Camera:
    """A player that films the first environment before each of its decisions."""

    def __init__(self, player: Player, envs: EnvBatch, writer: Any) -> None:
        self.player, self.envs, self.writer = player, envs, writer
        self.keep = player.keep

    def act(self, observations: list[Any], rewards: list[float], *, masks: Any) -> Any:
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
    rate = max(frame_rate or 30, SLOWEST)
    formats: dict[str, dict[str, Any]] = {
        ".mp4": dict(fps=rate, macro_block_size=2, output_params=["-metadata", f"comment={_MARK}"]),
        ".gif": dict(duration=1000 / rate, loop=0, comment=_MARK),
    }
    if (suffix := Path(path).suffix.lower()) not in formats:
        raise StitchError(f"A clip's name must end in .mp4 or .gif, not {Path(path).name!r}.")
    imageio = require("imageio.v2", "video")
    require("imageio_ffmpeg", "video")
    with CLIP.writing(path) as partial:
        with closing(imageio.get_writer(partial, mode="I", **formats[suffix])) as writer:
            yield writer
        if not CLIP.is_ours(partial):  # FFmpeg writes the mark last, and its failure raises nothing
            raise StitchError(f"{path} could not be finished. Is the disk full?")
