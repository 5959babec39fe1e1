"""The luck of logged episodes, to be met again under other actions (Buesing et al. 2019)."""

from typing import NamedTuple

import torch
from torch import Tensor

from stitchrl.models.dynamics import Dynamics, Surprise, at_limit, goes_on
from stitchrl.training.replay import Replay


class Scene(NamedTuple):
    rows: Tensor  # [K, B]: the logged step that lends its luck
    own: Tensor  # [K, B]: it is still in the episode that was started from
    surprise: Surprise


class Script:
    """Each `next` gives a step's scene. An episode that outlives its logged one borrows from a random place."""

    def __init__(self, model: Dynamics, replay: Replay, rows: Tensor, own: bool = True) -> None:
        self.model, self.replay = model, replay
        self.rows, self.own = rows, torch.full_like(rows, own, dtype=torch.bool)
        self._usable = goes_on(replay)
        self._pool = (self._usable if self._usable.any() else replay.remaining > 0).nonzero()[:, 0]

    def __next__(self) -> Scene:
        return self.scenes(1)[0]

    @torch.no_grad()
    def scenes(self, count: int) -> list[Scene]:
        """The next few, in one pass through the model."""
        steps = []
        for anywhere in self._pool[
            torch.randint(len(self._pool), (count, *self.rows.shape), device=self.rows.device)
        ]:
            steps.append((self.rows, self.own, self.rows.where(self._usable[self.rows], anywhere)))
            stays = self.replay.remaining[self.rows] > 1
            self.rows, self.own = (self.rows + 1).where(stays, anywhere), self.own & stays
        surprise = self.model.surprise(
            self.replay, *(torch.cat(part, 1) for part in zip(*steps, strict=True))
        )
        each = zip(*(part.unflatten(1, (count, -1)).unbind(1) for part in surprise), strict=True)
        return [Scene(rows, own, Surprise(*parts)) for (rows, own, _), parts in zip(steps, each, strict=True)]

    def restart(self, where: Tensor, rows: Tensor) -> None:
        self.rows, self.own = rows.where(where, self.rows), self.own | where


def ends_at_limit(replay: Replay) -> bool:
    """Whether the task itself ends at the longest episodes' length, and pays its final reward there."""
    _, last = replay.episode_bounds()
    longest, ended = at_limit(replay, last), replay.continues[last] == 0
    just_before = ended & (replay.timesteps[last] == replay.sizes.horizon - 2)
    return bool((longest & ended).sum() >= max(3, 2 * int(just_before.sum()), int(longest.sum()) / 2))
