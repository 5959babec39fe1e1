"""Conservative Q-learning (Kumar et al. 2020): push down the values of actions that the log does not show."""

import math

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from stitchrl.algos.dqn import DQNSettings, QLearning
from stitchrl.algos.losses import backup, conservative_gap, taken
from stitchrl.algos.sac import SAC, SACSettings
from stitchrl.training.method import Terms
from stitchrl.training.registry import register
from stitchrl.training.replay import Batch


class CQLSettings(SACSettings):
    steps: PositiveInt = 20_000
    entropy_backup: bool = False
    alpha: NonNegativeFloat = 5.0  # at 1, values diverge on the larger robots' logs
    samples: PositiveInt = 3  # actions from each of the three proposals


@torch.no_grad()
def proposals(learner: SAC, batch: Batch, count: int) -> tuple[Tensor, Tensor]:
    """Uniform actions, and the policy's at s and at s′: [N, B, A], with their log densities [N, B]."""
    here, log_here = learner.draw(batch.observations, count)
    there, log_there = learner.draw(batch.next_observations, count)
    uniform = 2 * torch.rand_like(here) - 1
    log_uniform = torch.full_like(log_here, here.shape[-1] * math.log(0.5))
    return torch.cat([uniform, here, there]), torch.cat([log_uniform, log_here, log_there])


def conservative(learner: SAC, batch: Batch, settings: CQLSettings) -> tuple[Tensor, Terms]:
    """The logged actions' values [2, B], and CQL's term."""
    actions, log_densities = proposals(learner, batch, settings.samples)
    values = learner.critics(batch.observations, torch.cat([batch.actions[None], actions]))  # [2, 1 + N, B]
    gap = conservative_gap((values[:, 1:] - log_densities).mT, values[:, 0])
    return values[:, 0], {"conservative": settings.alpha * gap.mean(1).sum()}


@register("cql", CQLSettings, "continuous")
class CQL(SAC):
    paper = dict(
        steps=1_000_000,
        hidden=(256, 256, 256),
        lr=3e-4,
        actor_lr=3e-5,
        target_rate=0.005,
        schedule="constant",
        alpha=10.0,
        samples=10,
        initial_temperature=1.0,
        reward_scaling="none",
        bounded=False,
    )
    settings: CQLSettings

    def critic_loss(self, batch: Batch) -> Terms:
        values, term = conservative(self, batch, self.settings)
        return self.bellman(batch, values) | term


class DiscreteCQLSettings(DQNSettings):
    alpha: NonNegativeFloat = 1.0


@register("cql", DiscreteCQLSettings, "discrete")
class DiscreteCQL(QLearning):
    paper = dict(
        QLearning.paper,
        steps=1_000_000,
        hidden=(256, 256),
        lr=6.25e-5,
        batch_size=32,
        target_period=8000,
        alpha=1.0,
    )
    settings: DiscreteCQLSettings

    def bellman(self, batch: Batch, values: Tensor, next_values: Tensor) -> Tensor:
        with torch.no_grad():  # double Q: the online network chooses, and the target values
            best = self.actor.head.choose(self.actor.q(batch.next_observations)[:, 0], batch.next_allowed)
        return self.penalty(values, backup(batch, taken(next_values, best), self.settings.discount)).mean()
