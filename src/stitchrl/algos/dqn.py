"""Offline DQN (Mnih et al. 2015), and Ensemble-DQN (Agarwal et al. 2020): K heads, each with its own target."""

from typing import Annotated

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from stitchrl.algos.losses import backup, huber, taken
from stitchrl.policy.actor import forbid
from stitchrl.policy.ensemble import AttentionActor, ConstrainedActor, EnsembleConfig, MeanActor
from stitchrl.settings import Fraction
from stitchrl.training.method import Method, Phase, Sync, Terms, ValueSettings, frozen_copy
from stitchrl.training.registry import register
from stitchrl.training.replay import Batch, Replay

QActor = MeanActor | AttentionActor | ConstrainedActor


class QSettings(ValueSettings, EnsembleConfig):
    batch_size: PositiveInt = 200
    lr: PositiveFloat = 3e-3
    target_period: PositiveInt = 100  # updates between copies to the target network
    target_rate: Fraction = 1.0  # below 1, the target only moves that share of the way


class QLearning(Method):
    """Q heads with a target copy. Each method of the family gives its own `loss`."""

    # The AEM authors' settings, for their method and its baselines.
    paper = dict(
        steps=100_000,
        batch_size=200,
        lr=1e-3,
        schedule="constant",
        target_period=50,
        reward_scaling="none",
    )
    Actor: type[QActor] = MeanActor
    settings: QSettings
    actor: QActor

    def __init__(self, replay: Replay, settings: QSettings) -> None:
        super().__init__(replay, settings)
        self.actor = self.Actor(replay.sizes, settings)  # type: ignore[arg-type]
        self.target = frozen_copy(self.actor.q)

    def phases(self) -> list[Phase]:
        return [Phase(self.loss, [self.actor.q])]

    def syncs(self) -> list[Sync]:
        return [Sync(self.actor.q, self.target, self.settings.target_rate, self.settings.target_period)]

    def values(self, batch: Batch) -> Tensor:
        """Q_i(s, a), [B, K]."""
        return taken(self.actor.q(batch.observations), batch.actions)

    @torch.no_grad()
    def next_values(self, batch: Batch) -> Tensor:
        """Q̄_i(s′, ·), [B, K, A], in which a forbidden action is never the best."""
        return forbid(self.target(batch.next_observations), batch.next_allowed)

    def loss(self, batch: Batch) -> Terms:
        raise NotImplementedError


class DQNSettings(QSettings):
    members: Annotated[int, Field(ge=1, le=1)] = 1


@register("dqn", DQNSettings, "discrete")
@register("ensemble", QSettings, "discrete")
class Ensemble(QLearning):
    def loss(self, batch: Batch) -> Terms:
        targets = backup(batch, self.next_values(batch).amax(-1), self.settings.discount)
        return {"bellman": huber(self.values(batch), targets).mean(), "value": targets.mean()}
