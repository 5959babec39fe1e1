"""Attention actor-critic, our own: AEM's attention-weighted backups over several steps, and an actor that
maximises its value while it imitates the better of the logged actions. It is also QEDT's first stage.
"""

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from stitchrl.algos.aem import attention_terms, floored
from stitchrl.algos.losses import Pooling, backup, favour, squared, weighted_sum
from stitchrl.algos.td3bc import smoothed
from stitchrl.nets.critics import QFunction
from stitchrl.nets.mlp import mlp
from stitchrl.policy.feedforward import DirectActor, DirectConfig
from stitchrl.settings import Config, Fraction
from stitchrl.training.distributed import process_group
from stitchrl.training.edges import with_tolls
from stitchrl.training.lookahead import Lookahead
from stitchrl.training.method import MODES, CriticSettings, Handover, Phase, Sync, Terms, frozen_copy
from stitchrl.training.registry import ANY_ACTIONS, register
from stitchrl.training.replay import Batch, Replay
from stitchrl.training.values import ValueMethod
from stitchrl.training.windows import Window

VALUE_SCALE = 10.0  # values reach tens of unit rewards, which a fresh network would take long to grow to
DELAY = 2  # critic updates for each one of the actor and the attention


class GuidanceConfig(Config):
    members: PositiveInt = 2
    backup_steps: PositiveInt = 3
    pessimism: NonNegativeFloat = 1.0  # mean deviations of the members, taken off each value
    even_share: Fraction = 0.25  # of the Bellman errors' weight. At 1, attention plays no part
    value_weight: NonNegativeFloat = 1.0  # against imitation
    focus: NonNegativeFloat = 2.0  # how much more a logged action counts for each deviation of advantage
    caution: NonNegativeFloat = 1.0  # the toll at the log's edge, in usual rewards


class AACSettings(CriticSettings, DirectConfig, GuidanceConfig):
    steps: PositiveInt = 24_000
    modes: PositiveInt = MODES
    guarded: bool = True


def values_of(critic: QFunction, observations: Tensor, actions: Tensor) -> Tensor:
    """-> [..., K]."""
    return in_reward_units(critic(observations, actions))


def in_reward_units(values: Tensor) -> Tensor:
    """A critic's outputs [K, ...] -> values [..., K]."""
    return VALUE_SCALE * values.movedim(0, -1)


def pessimistic(values: Tensor, pessimism: float) -> Tensor:
    """Each member's value [..., K], less a share of their disagreement. Of two at 1, the mean is their minimum."""
    return values - pessimism * (values - values.mean(-1, keepdim=True)).abs().mean(-1, keepdim=True)


def judge(
    critic: QFunction, batch: Batch | Window, outputs: Tensor, logged: Tensor, pessimism: float
) -> tuple[Tensor, Tensor]:
    """A policy's outputs and the logged actions' values [..., K] -> its own values and their advantages, [...]."""
    values = in_reward_units(critic.expected(batch.observations, outputs, batch.allowed, near=batch.actions))
    own = pessimistic(values, pessimism).mean(-1)
    return own, logged.mean(-1) - own.detach()


def guided(
    values: Tensor, advantages: Tensor, costs: Tensor, weights: Tensor, config: GuidanceConfig, pool: Pooling
) -> Terms:
    """A policy's loss, from `judge`'s results, its costs of imitation and the steps' weights in a mean, all [...].

    Neither term depends on the rewards' unit.
    """
    size = pool(weighted_sum(values.detach().abs(), weights)).clamp(min=1e-6)
    return {
        "action": weighted_sum(favour(advantages, weights, config.focus, pool) * costs, weights),
        "guidance": -config.value_weight * weighted_sum(values, weights) / size,
    }


@register("aac", AACSettings, ANY_ACTIONS)
class AAC(ValueMethod):
    replayable = True
    settings: AACSettings
    actor: DirectActor

    def __init__(self, replay: Replay, settings: AACSettings) -> None:
        super().__init__(with_tolls(replay, settings.caution), settings)
        sizes = replay.sizes
        self.actor = DirectActor(sizes, settings)
        self.critic = QFunction(
            sizes.observations, self.actor.head, settings.hidden, settings.members, layer_norm=True
        )
        self.target = frozen_copy(self.critic)
        self.attention = mlp(
            2 * sizes.observations + self.actor.head.features + settings.members, (64,), settings.members
        )
        self.lookahead = Lookahead(self.replay, settings.backup_steps, settings.discount)

    def logged_values(self, observations: Tensor, actions: Tensor) -> Tensor:
        return values_of(self.critic, observations, actions)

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
        head, outputs = self.actor.head, self.actor(batch.next_observations)
        if self.replay.sizes.discrete:
            return in_reward_units(self.target.expected(batch.next_observations, outputs, batch.next_allowed))
        numbers, labels = head.relax(outputs).tensor_split([head.numbers], 1)
        actions = torch.cat([smoothed(numbers, 0.2, 0.5), labels], 1)
        return in_reward_units(self.target.of_embedded(batch.next_observations, actions))

    def critic_loss(self, batch: Batch) -> Handover:
        settings, following, actions = (
            self.settings,
            self.next_values(batch),
            self.actor.head.embed(batch.actions),
        )
        features = [batch.observations, actions, batch.next_observations, following - following.mean(1, True)]
        log_weights = self.attention(torch.cat(features, 1)).log_softmax(1)
        values = values_of(self.critic, batch.observations, batch.actions)
        targets = backup(batch, self.bound(pessimistic(following, settings.pessimism)), settings.discount)
        errors = (floored(log_weights, settings.even_share) * squared(values, targets)).sum(1)
        return Handover(
            {"bellman": errors.mean(), "value": targets.mean()}, (log_weights, values.detach(), targets)
        )

    def actor_loss(self, batch: Batch, log_weights: Tensor, logged: Tensor, targets: Tensor) -> Terms:
        outputs = self.actor(batch.observations)
        own, advantages = judge(self.critic, batch, outputs, logged, self.settings.pessimism)
        costs = self.actor.head.imitate(outputs, batch.actions, batch.allowed)
        weights = torch.full_like(costs, 1 / len(costs))
        weighted = (log_weights.exp() * squared(logged, targets)).sum(1)
        attention = attention_terms(log_weights, logged - targets, weighted, squared, kl_weight=1)
        terms = guided(own, advantages, costs, weights, self.settings, process_group().mean)
        return terms | attention | self.actor.head.guard_loss(outputs, batch.actions)
