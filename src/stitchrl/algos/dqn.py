"""Offline DQN (Mnih et al. 2015), and Ensemble-DQN (Agarwal et al. 2020): K heads, each with its own target."""

from collections.abc import Callable
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from stitchrl.algos.losses import backup, conservative_gap, huber, squared, taken
from stitchrl.nets.heads import forbid
from stitchrl.policy.ensemble import ConstrainedActor, EnsembleConfig, MeanActor
from stitchrl.settings import Fraction
from stitchrl.training.method import BoundedSettings, Handover, Phase, Sync, Terms, frozen_copy
from stitchrl.training.registry import register
from stitchrl.training.replay import Batch, Replay, in_chunks
from stitchrl.training.returns import favoured_transitions
from stitchrl.training.values import ValueMethod

QActor = MeanActor | ConstrainedActor
CALIBRATION_STATES = 10_000


class QSettings(BoundedSettings, EnsembleConfig):
    steps: PositiveInt = 36_000
    batch_size: PositiveInt = 200
    lr: PositiveFloat = 3e-3
    target_period: PositiveInt = 100  # updates between copies to the target network
    target_rate: Fraction = 1.0  # below 1, the target only moves that share of the way
    # Huber's penalty takes rare large errors for outliers, and so can ignore every goal or crash in a log.
    penalty: Literal["squared", "huber"] = "squared"
    alpha: NonNegativeFloat = 0.0  # the weight of CQL's term
    favour_best: bool = False  # draw steps more often, the higher their episode's return
    sparsity: NonNegativeFloat = 0.0  # a group lasso, so that only useful observations keep any weight
    familiar_share: Fraction = 0.99  # of the log's states, whose disagreement lies within the limit


class QLearning(ValueMethod):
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
        bounded=False,
    )
    replayable = True
    Actor: type[QActor] = MeanActor
    settings: QSettings
    actor: QActor

    def __init__(self, replay: Replay, settings: QSettings) -> None:
        super().__init__(replay, settings)
        self.actor = self.Actor(replay.sizes, settings)  # type: ignore[arg-type]
        self.target = frozen_copy(self.actor.q)
        self.penalty = huber if settings.penalty == "huber" else squared
        self.rows = favoured_transitions(replay) if settings.favour_best else None

    def sample(self) -> Batch:
        return self.replay.sample(self.settings.batch_size, self.rows)

    def phases(self) -> list[Phase]:
        return [self.q_phase(self.loss, self.actor.q)]

    def q_phase(self, loss: Callable[[Batch], Terms | Handover], trains: nn.Module) -> Phase:
        def shrink(lr: Tensor) -> None:
            self.actor.q.shrink_inputs(lr * self.settings.sparsity)

        return Phase(loss, [trains], after_step=shrink if self.settings.sparsity else None)

    def syncs(self) -> list[Sync]:
        return [Sync(self.actor.q, self.target, self.settings.target_rate, self.settings.target_period)]

    def logged_values(self, observations: Tensor, actions: Tensor) -> Tensor:
        return taken(self.actor.q(observations), actions)

    def calibrate(self, observe: Callable[[Tensor], Tensor]) -> None:
        super().calibrate(observe)
        if isinstance(actor := self.actor, MeanActor) and actor.disagreement:
            rows = self.spaced_steps(CALIBRATION_STATES)
            features = in_chunks(lambda chunk: actor.q.with_features(observe(chunk))[1], rows)
            actor.disagreement.fit(features)
            if self.settings.disagreement_limit is None:
                limit = actor.disagreement(features).quantile(self.settings.familiar_share).item()
                actor.config = actor.config.model_copy(update={"disagreement_limit": limit})

    @torch.no_grad()
    def next_values(self, batch: Batch) -> Tensor:
        """Q̄_i(s′, ·), [B, K, A], in which a forbidden action is never the best."""
        return forbid(self.bound(self.target(batch.next_observations)), batch.next_allowed)

    def loss(self, batch: Batch) -> Terms:
        every = self.actor.q(batch.observations)
        values = taken(every, batch.actions)
        terms = {
            "bellman": self.bellman(batch, values, self.next_values(batch)),
            "value": values.detach().mean(),
        }
        return terms | self.conservative(batch, every, values, 1 / self.settings.members)

    def conservative(self, batch: Batch, every: Tensor, values: Tensor, weights: Tensor | float) -> Terms:
        """CQL's term, from all values [B, K, A] and the logged ones [B, K]. Heads weigh as in the Bellman error."""
        if not self.settings.alpha:
            return {}
        gap = conservative_gap(forbid(every, batch.allowed), values)
        return {"conservative": self.settings.alpha * (weights * gap).sum(1).mean()}

    def bellman(self, batch: Batch, values: Tensor, next_values: Tensor) -> Tensor:
        """Q_i(s, a) [B, K] and Q̄_i(s′, ·) [B, K, A] -> a scalar."""
        raise NotImplementedError


class DQNSettings(QSettings):
    members: Annotated[int, Field(ge=1, le=1)] = 1


@register("ensemble", QSettings, "discrete")
class Ensemble(QLearning):
    def bellman(self, batch: Batch, values: Tensor, next_values: Tensor) -> Tensor:
        return self.penalty(values, backup(batch, next_values.amax(-1), self.settings.discount)).mean()


@register("dqn", DQNSettings, "discrete")
class DQN(Ensemble):
    """An ensemble of one."""
