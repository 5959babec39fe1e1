"""Behaviour cloning, of the whole log or of its best episodes (percent-BC)."""

import math
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from stitchrl.errors import StitchError
from stitchrl.policy.feedforward import DirectActor, DirectConfig
from stitchrl.training.method import MODES, Method, Phase, Settings, Terms
from stitchrl.training.registry import ANY_ACTIONS, register
from stitchrl.training.replay import Batch, Replay
from stitchrl.training.returns import returns_to_go


class BCSettings(Settings, DirectConfig):
    steps: PositiveInt = 20_000
    modes: PositiveInt = MODES
    top_percent: Annotated[float, Field(gt=0, le=100)] = 100.0  # of the episodes, by return


def best_steps(replay: Replay, percent: float) -> Tensor:
    """The rows of the best `percent` of the episodes."""
    if percent < 100 and not replay.sequential:
        raise StitchError(
            "top_percent ranks whole episodes, and this log's rows are shuffled transitions. Leave it out, or use iql."
        )
    first, _ = replay.episode_bounds()
    ranking = returns_to_go(replay)[first].argsort(descending=True, stable=True)
    best, steps = first[ranking[: math.ceil(len(first) * percent / 100)]], replay.steps()
    return steps[torch.isin(steps - replay.timesteps[steps], best)]


@register("bc", BCSettings, ANY_ACTIONS)
class BC(Method):
    paper = dict(steps=1_000_000, lr=3e-4, schedule="constant", modes=1)
    looks_ahead = False
    replayable = True

    def __init__(self, replay: Replay, settings: BCSettings) -> None:
        super().__init__(replay, settings)
        self.actor = DirectActor(replay.sizes, settings)
        self.rows = best_steps(replay, settings.top_percent)

    def sample(self) -> Batch:
        return self.replay.sample(self.settings.batch_size, self.rows)

    def phases(self) -> list[Phase]:
        return [Phase(self.loss, [self.actor])]

    def loss(self, batch: Batch) -> Terms:
        return {
            "action": self.actor.head.imitate(
                self.actor(batch.observations), batch.actions, batch.allowed
            ).mean()
        }
