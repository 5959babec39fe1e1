"""Implicit Q-learning (Kostrikov, Nair and Levine 2022): value only logged actions, and imitate the good ones."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from stitchrl.algos.losses import backup, check_same_shape, expectile, twin_error
from stitchrl.errors import StitchError
from stitchrl.nets.critics import QFunction
from stitchrl.nets.heads import Bounded, normal_log_density
from stitchrl.nets.mlp import mlp
from stitchrl.policy.feedforward import DirectActor, DirectConfig
from stitchrl.settings import InnerFraction
from stitchrl.training.edges import with_tolls
from stitchrl.training.method import MODES, CriticSettings, Handover, Phase, Sync, Terms, frozen_copy
from stitchrl.training.registry import ANY_ACTIONS, register
from stitchrl.training.replay import Batch, Replay
from stitchrl.training.values import ValueMethod


class IQLSettings(CriticSettings, DirectConfig):
    modes: PositiveInt = MODES
    guarded: bool = True
    caution: NonNegativeFloat = 1.0  # the toll at the log's edge, in usual rewards
    expectile: InnerFraction = 0.7  # τ
    beta: NonNegativeFloat = 3.0
    max_weight: PositiveFloat = 100.0


def advantage_weighted(costs: Tensor, advantages: Tensor, beta: float, max_weight: float) -> Tensor:
    """The actor's loss: [B], [B] -> a scalar."""
    check_same_shape(costs, advantages)
    return ((beta * advantages).exp().clamp(max=max_weight) * costs).mean()


@register("iql", IQLSettings, ANY_ACTIONS)
class IQL(ValueMethod):
    paper = dict(
        steps=1_000_000,
        hidden=(256, 256),
        lr=3e-4,
        target_rate=0.005,
        schedule="constant",
        reward_scaling="returns",
        modes=1,
        caution=0.0,
        bounded=False,
    )
    replayable = True
    settings: IQLSettings
    actor: DirectActor

    def __init__(self, replay: Replay, settings: IQLSettings) -> None:
        super().__init__(with_tolls(replay, settings.caution), settings)
        sizes = replay.sizes
        self.actor = DirectActor(sizes, settings)
        # The paper's actor is a normal one, whose deviations are the same in every state.
        normal = isinstance(self.actor.head, Bounded)
        self.spread = nn.ParameterDict({"log_std": torch.zeros(sizes.actions)} if normal else {})
        self.value = mlp(sizes.observations, settings.hidden, 1)
        self.critics = QFunction(sizes.observations, self.actor.head, settings.hidden)
        self.target = frozen_copy(self.critics)

    def shared_modules(self) -> list[nn.Module]:
        if len(self.settings.hidden) < 2:
            raise StitchError(
                "Tasks share the layers between the first and the last, so hidden needs two widths."
            )
        nets = self.actor.net, self.value, self.critics.net, self.target.net
        return [nn.ModuleList([*net][1:-1]) for net in nets]

    def phases(self) -> list[Phase]:
        return [
            Phase(self.critic_loss, [self.value, self.critics]),
            Phase(self.actor_loss, [self.actor, self.spread], lr=self.settings.actor_lr, schedule="cosine"),
        ]

    def syncs(self) -> list[Sync]:
        return [Sync(self.critics, self.target, self.settings.target_rate)]

    def critic_loss(self, batch: Batch) -> Handover:
        with torch.no_grad():
            logged = self.target(batch.observations, batch.actions).amin(0)
            targets = backup(
                batch, self.bound(self.value(batch.next_observations)[:, 0]), self.settings.discount
            )
        values = self.value(batch.observations)[:, 0]
        terms = {
            "expectile": expectile(values, logged, self.settings.expectile).mean(),
            "bellman": twin_error(self.critics(batch.observations, batch.actions), targets),
            "value": targets.mean(),
        }
        return Handover(terms, (logged - values.detach(),))

    def actor_loss(self, batch: Batch, advantages: Tensor) -> Terms:
        outputs = self.actor(batch.observations)
        if self.spread:
            log_std = self.spread["log_std"].clamp(-5, 2)
            costs = -normal_log_density((batch.actions - outputs.tanh()) / log_std.exp(), log_std).sum(1)
        else:
            costs = self.actor.head.imitate(outputs, batch.actions, batch.allowed)
        return {
            "actor": advantage_weighted(costs, advantages, self.settings.beta, self.settings.max_weight)
        } | self.actor.head.guard_loss(outputs, batch.actions)
