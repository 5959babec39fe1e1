"""Methods with Bellman backups, whose values are held to what the log's rewards allow."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from stitchrl.errors import StitchError
from stitchrl.training.method import BoundedSettings, Method
from stitchrl.training.replay import Replay

CHECKED_STATES = 512
SLACK = 20.0  # for untrained networks, and for CQL's term, which lifts the logged actions' values


def value_range(replay: Replay, discount: float) -> tuple[float, float]:
    """The least and the most that any policy could earn from the logged rewards, or 0 if that is further out.

    A return is a weighted mean of an endless run of rewards and of one that ends an episode.
    """
    steps = replay.steps()
    rewards, ends = replay.rewards[steps].double(), replay.continues[steps] == 0
    endless = (rewards / (1 - discount)).nan_to_num(0, math.inf, -math.inf)
    low, high = torch.where(ends, rewards, endless).aminmax()
    return min(low.item(), 0), max(high.item(), 0)


class ValueMethod(Method):
    settings: BoundedSettings

    def __init__(self, replay: Replay, settings: BoundedSettings) -> None:
        super().__init__(replay, settings)
        self.possible = value_range(replay, settings.discount)

    def bound(self, next_values: Tensor) -> Tensor:
        return next_values.clamp(*self.possible) if self.settings.bounded else next_values

    def logged_values(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Every member's, in any shape."""
        return self.get_submodule("critics")(observations, actions)

    @torch.no_grad()
    def calibrate(self, observe: Callable[[Tensor], Tensor]) -> None:
        rows, (low, high) = self.spaced_steps(CHECKED_STATES), self.possible
        if self.logged_values(observe(rows), self.replay.actions[rows]).mean() > 2 * high - low + SLACK:
            raise StitchError(
                "The values have grown beyond anything that the log's rewards allow, so this policy is not kept. "
                "Train anew with bounded=true and a lower lr, or use iql."
            )

    def spaced_steps(self, count: int) -> Tensor:
        steps = self.replay.steps()
        return steps[torch.linspace(0, len(steps) - 1, count, dtype=torch.float64).long().unique()]
