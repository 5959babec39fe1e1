"""Attention actor-critic, our own: AEM's attention-weighted backups over several steps, and an actor that
climbs that critic while it imitates the better of the logged actions. It is also QEDT's first stage.
"""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from stitchrl.algos.aem import attention_terms, floored
from stitchrl.algos.losses import backup, imitation, masked_mean, squared
from stitchrl.algos.td3bc import smoothed
from stitchrl.nets.critics import QFunction
from stitchrl.nets.mlp import mlp
from stitchrl.policy.feedforward import DirectActor, DirectConfig
from stitchrl.settings import Config, Fraction
from stitchrl.training.distributed import process_group
from stitchrl.training.lookahead import Lookahead
from stitchrl.training.method import CriticSettings, Method, Phase, Sync, Terms, frozen_copy
from stitchrl.training.registry import register
from stitchrl.training.replay import Batch, Replay

VALUE_SCALE = 10.0  # values reach tens of unit rewards, which a fresh network would take long to grow to
MAX_WEIGHT = 10.0
DELAY = 2  # critic updates for each one of the actor and the attention


class GuidanceConfig(Config):
    members: PositiveInt = 2
    backup_steps: PositiveInt = 3
    pessimism: NonNegativeFloat = 1.0  # mean deviations of the members, taken off each value
    even_share: Fraction = 0.25  # of the Bellman errors' weight. At 1, attention plays no part
    value_weight: NonNegativeFloat = 1.0  # against imitation
    focus: NonNegativeFloat = 2.0  # how much more a logged action counts for each deviation of advantage


class AACSettings(CriticSettings, DirectConfig, GuidanceConfig):
    steps: PositiveInt = 24_000


def values_of(critic: QFunction, observations: Tensor, actions: Tensor) -> Tensor:
    """-> [..., K]."""
    return in_reward_units(critic(observations, actions))


def in_reward_units(values: Tensor) -> Tensor:
    """A critic's outputs [K, ...] -> values [..., K]."""
    return VALUE_SCALE * values.movedim(0, -1)


def pessimistic(values: Tensor, pessimism: float) -> Tensor:
    """Each member's value [..., K], less a share of their disagreement. Of two at 1, the mean is their minimum."""
    return values - pessimism * (values - values.mean(-1, keepdim=True)).abs().mean(-1, keepdim=True)


def guided(values: Tensor, logged: Tensor, costs: Tensor, valid: Tensor, config: GuidanceConfig) -> Terms:
    """A policy's loss, from the values of its own actions and the logged ones [..., K], and its costs of
    imitation [...]. Neither term depends on the rewards' unit.
    """

    def mean(terms: Tensor) -> Tensor:
        return process_group().mean(masked_mean(terms, valid))

    own = pessimistic(values, config.pessimism).mean(-1)
    with torch.no_grad():
        advantages = logged.mean(-1) - own
        advantages = advantages - mean(advantages)
        deviations = advantages / mean(advantages.square()).sqrt().clamp(min=1e-6)
        weights = (config.focus * deviations).exp().clamp(max=MAX_WEIGHT)
        weights, size = weights / mean(weights), mean(own.abs()).clamp(min=1e-6)
    return {
        "action": masked_mean(weights * costs, valid),
        "guidance": -config.value_weight * masked_mean(own, valid) / size,
    }


@register("aac", AACSettings)
class AAC(Method):
    replayable = True
    settings: AACSettings
    actor: DirectActor

    def __init__(self, replay: Replay, settings: AACSettings) -> None:
        super().__init__(replay, settings)
        sizes = replay.sizes
        self.actor = DirectActor(sizes, settings)
        self.critic = QFunction(
            sizes.observations, self.actor.head, settings.hidden, settings.members, layer_norm=True
        )
        self.target = frozen_copy(self.critic)
        self.attention = mlp(
            2 * sizes.observations + sizes.actions + settings.members, (64,), settings.members
        )
        self.lookahead = Lookahead(replay, settings.backup_steps, settings.discount)

    def sample(self) -> Batch:
        return self.lookahead.extend(super().sample())

    def phases(self) -> list[Phase]:
        return [
            Phase(self.critic_loss, [self.critic]),
            Phase(self.actor_loss, [self.actor, self.attention], lr=self.settings.actor_lr, period=DELAY),
        ]

    def syncs(self) -> list[Sync]:
        return [Sync(self.critic, self.target, self.settings.target_rate)]

    @torch.no_grad()
    def next_values(self, batch: Batch) -> Tensor:
        """[B, K]."""
        outputs = self.actor(batch.next_observations)
        if self.replay.sizes.discrete:
            return in_reward_units(self.target.expected(batch.next_observations, outputs, batch.next_allowed))
        return values_of(self.target, batch.next_observations, smoothed(outputs.tanh(), 0.2, 0.5))

    def critic_loss(self, batch: Batch) -> Terms:
        settings, sizes, following = self.settings, self.replay.sizes, self.next_values(batch)
        actions = F.one_hot(batch.actions, sizes.actions) if sizes.discrete else batch.actions
        features = [batch.observations, actions, batch.next_observations, following - following.mean(1, True)]
        log_weights = self.attention(torch.cat(features, 1)).log_softmax(1)
        values = values_of(self.critic, batch.observations, batch.actions)
        targets = backup(batch, pessimistic(following, settings.pessimism), settings.discount)
        self.seen = log_weights, values.detach(), targets  # for this update's actor phase
        weights = floored(log_weights, settings.even_share)
        return {"bellman": (weights * squared(values, targets)).sum(1).mean(), "value": targets.mean()}

    def actor_loss(self, batch: Batch) -> Terms:
        log_weights, logged, targets = self.seen
        outputs = self.actor(batch.observations)
        values = in_reward_units(self.critic.expected(batch.observations, outputs, batch.allowed))
        costs = imitation(outputs, batch.actions, batch.allowed)
        weighted = (log_weights.exp() * squared(logged, targets)).sum(1)
        attention = attention_terms(log_weights, logged - targets, weighted, squared, kl_weight=1)
        return guided(values, logged, costs, torch.ones_like(costs), self.settings) | attention
