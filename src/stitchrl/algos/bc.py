"""Behaviour cloning, of the whole log or of its best episodes (percent-BC)."""

import math
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor

from stitchrl.errors import StitchError
from stitchrl.policy.chunked import ChunkedActor, ChunkedConfig
from stitchrl.policy.feedforward import DirectActor
from stitchrl.training.method import MODES, Method, Phase, Settings, Terms
from stitchrl.training.registry import ANY_ACTIONS, register
from stitchrl.training.replay import Batch, Replay
from stitchrl.training.returns import returns_to_go


class BCSettings(Settings, ChunkedConfig):
    steps: PositiveInt = 20_000
    modes: PositiveInt = MODES
    top_percent: Annotated[float, Field(gt=0, le=100)] = 100.0  # of the episodes, by return

    @model_validator(mode="before")
    @classmethod
    def _guard_single_steps(cls, given: dict[str, Any]) -> dict[str, Any]:
        """An average is steadier than a mode on a small log, but a chunk is there to commit to one."""
        return {"guarded": str(given.get("chunk", 1)) == "1"} | given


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


def actions_ahead(replay: Replay, rows: Tensor, steps: int) -> Tensor:
    """The logged actions from each of the rows [B] on, end to end. An episode's last one is held."""
    offsets = torch.arange(steps, device=rows.device)
    return replay.actions[rows[:, None] + torch.minimum(offsets, replay.remaining[rows, None] - 1)].flatten(1)


@register("bc", BCSettings, ANY_ACTIONS)
class BC(Method):
    paper = dict(steps=1_000_000, lr=3e-4, schedule="constant", modes=1)
    looks_ahead = False
    replayable = True

    def __init__(self, replay: Replay, settings: BCSettings) -> None:
        super().__init__(replay, settings)
        if settings.chunk > 1 and not replay.sequential:
            raise StitchError("chunk needs steps in order, and this log's rows are shuffled transitions.")
        self.actor = (ChunkedActor if settings.chunk > 1 else DirectActor)(replay.sizes, settings)
        self.rows = best_steps(replay, settings.top_percent)
        if isinstance(self.actor, ChunkedActor) and not replay.scaling.vision:
            chunks = actions_ahead(replay, self.rows, settings.chunk)
            self.actor.fit_trend(replay.observations[self.rows], chunks)

    def sample(self) -> Batch:
        return self.replay.sample(self.settings.batch_size, self.rows)

    def phases(self) -> list[Phase]:
        return [Phase(self.loss, [self.actor])]

    def loss(self, batch: Batch) -> Terms:
        head, outputs, actions = self.actor.head, self.actor(batch.observations), batch.actions
        if isinstance(actor := self.actor, ChunkedActor):
            chunks = actions_ahead(self.replay, batch.rows, actor.config.chunk)
            head, actions = actor.chunk_head, actor.remainder(batch.observations, chunks)
        return {"action": head.imitate(outputs, actions, batch.allowed).mean()} | head.guard_loss(
            outputs, actions
        )
