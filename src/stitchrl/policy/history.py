"""The last few observations and actions, for networks that must see past a dead time or a noisy sensor."""

from typing import NamedTuple

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from stitchrl.settings import Config


class Lags(Config):
    """How many earlier ones are kept."""

    observations: NonNegativeInt = 0
    actions: NonNegativeInt = 0

    @property
    def longest(self) -> int:
        return max(self.observations, self.actions)

    def width(self, observations: int, actions: int) -> int:
        """Of `History.features`, for D observations and actions embedded in E numbers."""
        return (1 + self.observations) * observations + self.actions * actions + self.longest


class History(NamedTuple):
    """The newest first. Before an episode's start, its first observation repeats and the actions are zeros."""

    observations: Tensor  # [..., 1 + lags, D]
    actions: Tensor  # [..., lags, E], embedded
    known: Tensor  # [..., longest]: 1 where the episode had begun by that earlier step

    @property
    def now(self) -> Tensor:
        return self.observations[..., 0, :]

    def features(self) -> Tensor:
        """[..., F]. Earlier observations come as changes, which are far smaller than the observations."""
        if not self.known.shape[-1]:
            return self.now
        changes = self.observations[..., :-1, :] - self.observations[..., 1:, :]
        return torch.cat([self.now, changes.flatten(-2), self.actions.flatten(-2), self.known], -1)

    def push(self, actions: Tensor, observations: Tensor) -> History:
        """After `actions` [..., E] have led to `observations` [..., D]."""
        return History(
            torch.cat([observations[..., None, :], self.observations], -2)[..., :-1, :],
            torch.cat([actions[..., None, :], self.actions], -2)[..., :-1, :],
            torch.cat([torch.ones_like(actions[..., :1]), self.known], -1)[..., :-1],
        )

    def forget(self, where: Tensor) -> History:
        """As if an episode began now, `where` [...] is true."""
        fresh = where[..., None, None]
        return History(
            torch.where(fresh, self.observations[..., :1, :], self.observations),
            torch.where(fresh, 0, self.actions),
            torch.where(fresh[..., 0], 0, self.known),
        )
