"""TD3+BC (Fujimoto and Gu 2021): TD3, with the actor held near the logged actions."""

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from stitchrl.algos.losses import Pooling, backup, twin_error
from stitchrl.nets.critics import QFunction
from stitchrl.policy.feedforward import DirectActor, DirectConfig
from stitchrl.training.distributed import process_group
from stitchrl.training.edges import with_tolls
from stitchrl.training.method import MODES, CriticSettings, Phase, Sync, Terms, frozen_copy
from stitchrl.training.registry import register
from stitchrl.training.replay import Batch, Replay
from stitchrl.training.values import ValueMethod


class TD3Settings(CriticSettings, DirectConfig):
    modes: PositiveInt = MODES
    guarded: bool = True
    caution: NonNegativeFloat = 1.0  # the toll at the log's edge, in usual rewards
    layer_norm: bool = True  # in the critics
    target_noise: NonNegativeFloat = 0.2
    noise_clip: NonNegativeFloat = 0.5
    delay: PositiveInt = 2  # critic updates for each update of the actor and the targets


def relative_value(values: Tensor, pool: Pooling) -> Tensor:
    """Mean Q over mean |Q|, which frees the balance with imitation from the rewards' scale."""
    return values.mean() / pool(values.detach().abs().mean()).clamp(min=1e-6)


def smoothed(actions: Tensor, noise: float, clip: float) -> Tensor:
    """Noisy target actions, so that a backup cannot lean on a narrow peak of the critic."""
    return (actions + (noise * torch.randn_like(actions)).clamp(-clip, clip)).clamp(-1, 1)


class TD3(ValueMethod):
    """Twin critics, a smoothed target action and a delayed actor. Each variant gives its own `balance`."""

    replayable = True
    settings: TD3Settings

    def __init__(self, replay: Replay, settings: TD3Settings) -> None:
        super().__init__(with_tolls(replay, settings.caution), settings)
        sizes = replay.sizes
        self.actor = DirectActor(sizes, settings)
        self.critics = QFunction(
            sizes.observations, self.actor.head, settings.hidden, layer_norm=settings.layer_norm
        )
        self.target_actor, self.target = frozen_copy(self.actor), frozen_copy(self.critics)

    def phases(self) -> list[Phase]:
        return [
            Phase(self.critic_loss, [self.critics]),
            Phase(self.actor_loss, [self.actor], lr=self.settings.actor_lr, period=self.settings.delay),
        ]

    def syncs(self) -> list[Sync]:
        rate, period = self.settings.target_rate, self.settings.delay
        return [
            Sync(self.critics, self.target, rate, period),
            Sync(self.actor, self.target_actor, rate, period),
        ]

    def critic_loss(self, batch: Batch) -> Terms:
        settings = self.settings
        with torch.no_grad():
            next_actions = self.actor.head.mean(self.target_actor(batch.next_observations))
            next_actions = smoothed(next_actions, settings.target_noise, settings.noise_clip)
            targets = backup(batch, self.next_value(batch, next_actions), settings.discount)
        values = self.critics(batch.observations, batch.actions)
        return {"bellman": twin_error(values, targets), "value": targets.mean()}

    def next_value(self, batch: Batch, next_actions: Tensor) -> Tensor:
        return self.bound(self.target(batch.next_observations, next_actions).amin(0))

    def actor_loss(self, batch: Batch) -> Terms:
        head, outputs = self.actor.head, self.actor(batch.observations)
        values = self.critics.expected(batch.observations, outputs, near=batch.actions)
        terms = self.balance(values, head.imitate(outputs, batch.actions).mean())
        return terms | head.guard_loss(outputs, batch.actions)

    def balance(self, values: Tensor, imitation: Tensor) -> Terms:
        """The actor's terms, from its actions' values [2, B] and its mean cost of imitation."""
        raise NotImplementedError


class TD3BCSettings(TD3Settings):
    alpha: NonNegativeFloat = 2.5  # the weight of value against imitation


@register("td3bc", TD3BCSettings, "continuous")
class TD3BC(TD3):
    paper = dict(
        steps=1_000_000,
        hidden=(256, 256),
        lr=3e-4,
        target_rate=0.005,
        schedule="constant",
        layer_norm=False,
        reward_scaling="none",
        modes=1,
        caution=0.0,
        bounded=False,
    )
    settings: TD3BCSettings

    def balance(self, values: Tensor, imitation: Tensor) -> Terms:
        return {
            "actor": -self.settings.alpha * relative_value(values[0], process_group().mean),
            "imitation": imitation,
        }
