"""Offline DQN (Mnih et al. 2015), and Ensemble-DQN (Agarwal et al. 2020): K heads, each with its own target."""

from collections.abc import Callable
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from stitchrl.algos.losses import backup, conservative_gap, huber, squared, taken
from stitchrl.policy.actor import forbid
from stitchrl.policy.ensemble import AttentionActor, ConstrainedActor, EnsembleConfig, MeanActor, disagreement
from stitchrl.settings import Fraction
from stitchrl.training.method import Method, Phase, Sync, Terms, ValueSettings, frozen_copy
from stitchrl.training.registry import register
from stitchrl.training.replay import Batch, Replay, in_chunks

QActor = MeanActor | AttentionActor | ConstrainedActor
CALIBRATION_STATES = 10_000


class QSettings(ValueSettings, EnsembleConfig):
    batch_size: PositiveInt = 200
    lr: PositiveFloat = 3e-3
    target_period: PositiveInt = 100  # updates between copies to the target network
    target_rate: Fraction = 1.0  # below 1, the target only moves that share of the way
    # Huber's penalty takes rare large errors for outliers, and so can ignore every goal or crash in a log.
    penalty: Literal["squared", "huber"] = "squared"
    alpha: NonNegativeFloat = 0.0  # the weight of CQL's term
    familiar_share: Fraction = 0.99  # of the log's states, whose disagreement lies within the limit


class QLearning(Method):
    """Q heads with a target copy. Each method of the family gives its own `bellman`."""

    # The AEM authors' settings, for their method and its baselines.
    paper = dict(
        steps=100_000,
        batch_size=200,
        lr=1e-3,
        schedule="constant",
        target_period=50,
        reward_scaling="none",
        penalty="huber",
        alpha=0.0,
    )
    pixels = dict(steps=20_000, batch_size=64, lr=3e-4, hidden=(256,))
    Actor: type[QActor] = MeanActor
    settings: QSettings
    actor: QActor

    def __init__(self, replay: Replay, settings: QSettings) -> None:
        super().__init__(replay, settings)
        self.actor = self.Actor(replay.sizes, settings)  # type: ignore[arg-type]
        self.target = frozen_copy(self.actor.q)
        self.penalty = huber if settings.penalty == "huber" else squared

    def phases(self) -> list[Phase]:
        return [Phase(self.loss, [self.actor.q])]

    def syncs(self) -> list[Sync]:
        return [Sync(self.actor.q, self.target, self.settings.target_rate, self.settings.target_period)]

    def calibrate(self, observe: Callable[[Tensor], Tensor]) -> None:
        if self.settings.members > 1 and self.settings.disagreement_limit is None:
            steps = self.replay.steps()
            rows = steps[
                torch.linspace(0, len(steps) - 1, CALIBRATION_STATES, dtype=torch.float64).long().unique()
            ]
            spread = in_chunks(lambda chunk: disagreement(self.actor.q(observe(chunk))), rows)
            limit = spread.quantile(self.settings.familiar_share).item()
            self.actor.config = self.actor.config.model_copy(update={"disagreement_limit": limit})

    @torch.no_grad()
    def next_values(self, batch: Batch) -> Tensor:
        """Q̄_i(s′, ·), [B, K, A], in which a forbidden action is never the best."""
        return forbid(self.target(batch.next_observations), batch.next_allowed)

    def loss(self, batch: Batch) -> Terms:
        every = self.actor.q(batch.observations)
        values = taken(every, batch.actions)
        terms = {
            "bellman": self.bellman(batch, values, self.next_values(batch)),
            "value": values.detach().mean(),
        }
        if self.settings.alpha:
            means = every.mean(1)
            gap = conservative_gap(forbid(means, batch.allowed), taken(means, batch.actions))
            terms["conservative"] = self.settings.alpha * gap.mean()
        return terms

    def bellman(self, batch: Batch, values: Tensor, next_values: Tensor) -> Tensor:
        """Q_i(s, a) [B, K] and Q̄_i(s′, ·) [B, K, A] -> a scalar."""
        raise NotImplementedError


class DQNSettings(QSettings):
    members: Annotated[int, Field(ge=1, le=1)] = 1


@register("dqn", DQNSettings, "discrete")
@register("ensemble", QSettings, "discrete")
class Ensemble(QLearning):
    def bellman(self, batch: Batch, values: Tensor, next_values: Tensor) -> Tensor:
        return self.penalty(values, backup(batch, next_values.amax(-1), self.settings.discount)).mean()
