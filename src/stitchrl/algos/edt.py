"""Elastic Decision Transformer (Wu, Wang and Hamaya 2023).

Beside the action, it learns R̃: the best return that the log shows after each history. When acting, it keeps
the history with the highest R̃, and so can forget a poor past and join a better episode.
"""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from stitchrl.algos.dt import SEQUENCE_MULTITASK, SEQUENCE_PIXELS, SequenceSettings
from stitchrl.algos.losses import cross_entropy, expectile, imitation, masked_mean, squared
from stitchrl.policy.elastic import ElasticActor, ElasticConfig
from stitchrl.policy.returns import to_bins
from stitchrl.settings import Fraction, InnerFraction
from stitchrl.training.method import Method, Phase, Terms
from stitchrl.training.registry import register
from stitchrl.training.replay import Replay
from stitchrl.training.windows import Window, Windows


class EDTSettings(SequenceSettings, ElasticConfig):
    discount: Fraction = 1.0
    expectile: InnerFraction = 0.95
    return_weight: NonNegativeFloat = 0.001
    observation_weight: NonNegativeFloat = 1.0
    expectile_weight: NonNegativeFloat = 0.5
    discrete_action_weight: NonNegativeFloat = 1.0


@register("edt", EDTSettings)
class EDT(Method):
    paper = dict(
        steps=50_000,
        batch_size=256,
        layers=4,
        width=512,
        heads=4,
        context=20,
        dropout=0.1,
        lr=1e-4,
        schedule="constant",
        warmup=10_000,
        discrete_action_weight=0.01,
        binned_input=True,
        condition="sample",
        expectile=0.99,
    )
    pixels: ClassVar[dict[str, Any] | None] = dict(SEQUENCE_PIXELS, search_step=1, observation_weight=0.1)
    multitask: ClassVar[dict[str, Any] | None] = SEQUENCE_MULTITASK
    paper_pixels = dict(
        encoder="drq",
        features=768,
        shift=4,
        rotation=5.0,
        pretrained="openai-community/gpt2",
        width=768,
        heads=12,
        context=30,
        history="local",
    )
    replayable = True
    settings: EDTSettings
    actor: ElasticActor

    def __init__(self, replay: Replay, settings: EDTSettings) -> None:
        super().__init__(replay, settings)
        sizes = replay.sizes
        self.actor = ElasticActor(sizes, settings)
        self.observation_head = nn.Linear(settings.width + sizes.actions, sizes.observations)
        self.windows = Windows(replay, self.actor.transformer.context, settings.discount, by_life=True)
        self.actor.returns.fit(self.windows.to_go[self.windows.steps])

    def shared_modules(self) -> list[nn.Module]:
        return [self.actor.transformer.blocks]

    def sample(self) -> Window:
        return self.windows.sample(self.settings.batch_size)

    def phases(self) -> list[Phase]:
        return [Phase(self.loss, [self.actor, self.observation_head])]

    def loss(self, window: Window) -> Terms:
        """Equation 3."""
        actor, settings, sizes, valid = self.actor, self.settings, self.replay.sizes, window.valid
        to_go = actor.returns.scale(window.to_go)
        at_observation, at_return = actor(window.observations, to_go, window.actions, window.timesteps)

        returns = cross_entropy(actor.return_head(at_observation), to_bins(to_go, settings.bins))
        maximum = expectile(actor.expectile_head(at_observation)[..., 0], to_go, settings.expectile)
        actions = F.one_hot(window.actions, sizes.actions) if sizes.discrete else window.actions
        predicted = self.observation_head(torch.cat([at_return, actions], -1))
        observation = squared(predicted, window.next_observations).mean(-1)
        return {
            "return": settings.return_weight * masked_mean(returns, valid),
            "expectile": settings.expectile_weight * masked_mean(maximum, valid),
            **self.action_terms(actor.action_head(at_return), window),
            "observation": settings.observation_weight * masked_mean(observation, window.followed),
        }

    def action_terms(self, outputs: Tensor, window: Window) -> Terms:
        return {"action": masked_mean(self.imitation_costs(outputs, window), window.valid)}

    def imitation_costs(self, outputs: Tensor, window: Window) -> Tensor:
        weight = self.settings.discrete_action_weight if self.replay.sizes.discrete else 1
        return weight * imitation(outputs, window.actions, window.allowed)
