"""Discrete batch-constrained Q-learning (Fujimoto et al. 2019): Q-learning among the likely actions only."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from stitchrl.algos.dqn import DQNSettings, QLearning
from stitchrl.algos.losses import backup, taken
from stitchrl.policy.ensemble import ConstrainedActor, ConstrainedConfig
from stitchrl.training.method import Phase, Terms
from stitchrl.training.registry import register
from stitchrl.training.replay import Batch


class BCQSettings(DQNSettings, ConstrainedConfig):
    logit_penalty: NonNegativeFloat = 0.01


@register("bcq", BCQSettings, "discrete")
class BCQ(QLearning):
    paper = dict(
        QLearning.paper,
        steps=1_000_000,
        hidden=(256, 256),
        lr=3e-4,
        batch_size=64,
        target_period=1,
        target_rate=0.005,
    )
    Actor = ConstrainedActor
    settings: BCQSettings
    actor: ConstrainedActor

    def phases(self) -> list[Phase]:
        return [self.q_phase(self.loss, self.actor)]

    def loss(self, batch: Batch) -> Terms:
        logits = self.actor.imitation(batch.observations)
        return super().loss(batch) | {
            "imitation": self.actor.head.imitate(logits, batch.actions, batch.allowed).mean(),
            "logits": self.settings.logit_penalty * logits.square().mean(),
        }

    def bellman(self, batch: Batch, values: Tensor, next_values: Tensor) -> Tensor:
        with torch.no_grad():
            best = self.actor.best(batch.next_observations, batch.next_allowed)
        return self.penalty(values, backup(batch, taken(next_values, best), self.settings.discount)).mean()
