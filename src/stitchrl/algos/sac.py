"""Soft actor-critic (Haarnoja et al. 2018). It writes logs online in `collect`, and CQL stands on it."""

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from stitchrl.algos.losses import backup, twin_error
from stitchrl.nets.critics import QFunction
from stitchrl.policy.feedforward import GaussianActor, GaussianConfig
from stitchrl.training.method import CriticSettings, Phase, Sync, Terms, frozen_copy
from stitchrl.training.replay import Batch, Replay
from stitchrl.training.values import ValueMethod


class SACSettings(CriticSettings, GaussianConfig):
    layer_norm: bool = False  # in the critics
    entropy_backup: bool = True
    initial_temperature: PositiveFloat = 0.1  # from 1, a short run ends before it has come down


class SAC(ValueMethod):
    replayable = True
    settings: SACSettings
    actor: GaussianActor

    def __init__(self, replay: Replay, settings: SACSettings) -> None:
        super().__init__(replay, settings)
        sizes = replay.sizes
        self.actor = GaussianActor(sizes, settings)
        self.temperature = nn.ParameterDict({"log": torch.tensor(settings.initial_temperature).log()})
        self.critics = QFunction(
            sizes.observations, self.actor.head, settings.hidden, layer_norm=settings.layer_norm
        )
        self.target = frozen_copy(self.critics)

    def phases(self) -> list[Phase]:
        return [
            Phase(self.critic_loss, [self.critics]),
            Phase(self.actor_loss, [self.actor, self.temperature], lr=self.settings.actor_lr),
        ]

    def syncs(self) -> list[Sync]:
        return [Sync(self.critics, self.target, self.settings.target_rate)]

    def draw(self, observations: Tensor, *copies: int) -> tuple[Tensor, Tensor]:
        """[B, D] -> the policy's actions [*copies, B, A] and their log densities [*copies, B]."""
        noise = torch.randn(*copies, len(observations), self.replay.sizes.actions, device=observations.device)
        return self.actor(observations, noise)

    @torch.no_grad()
    def next_value(self, next_observations: Tensor) -> Tensor:
        actions, log_densities = self.draw(next_observations)
        values = self.target(next_observations, actions).amin(0)
        if self.settings.entropy_backup:
            return values - self.temperature["log"].exp() * log_densities  # entropy has no bound
        return self.bound(values)

    def critic_loss(self, batch: Batch) -> Terms:
        return self.bellman(batch, self.critics(batch.observations, batch.actions))

    def bellman(self, batch: Batch, values: Tensor) -> Terms:
        targets = backup(batch, self.next_value(batch.next_observations), self.settings.discount)
        return {"bellman": twin_error(values, targets), "value": targets.mean()}

    def actor_loss(self, batch: Batch) -> Terms:
        actions, log_densities = self.draw(batch.observations)
        values, log_temperature = self.critics(batch.observations, actions).amin(0), self.temperature["log"]
        entropy, target_entropy = -log_densities.detach().mean(), -self.replay.sizes.actions
        return {
            "actor": (log_temperature.detach().exp() * log_densities - values).mean(),
            "temperature": log_temperature * (entropy - target_entropy),
        }
