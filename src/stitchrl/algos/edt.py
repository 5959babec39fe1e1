"""Elastic Decision Transformer (Wu, Wang and Hamaya 2023).

Beside the action, it learns R̃: the best return that the log shows after each history. When acting, it keeps
the history with the highest R̃, and so can forget a poor past and join a better episode.
"""

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from stitchrl.algos.dt import SequenceSettings
from stitchrl.algos.losses import cross_entropy, expectile, squared, weighted_sum
from stitchrl.policy.elastic import ElasticActor, ElasticConfig
from stitchrl.policy.returns import to_bins
from stitchrl.settings import Fraction, InnerFraction
from stitchrl.training.method import MODES, Method, Phase, Terms
from stitchrl.training.registry import ANY_ACTIONS, register
from stitchrl.training.replay import Replay
from stitchrl.training.windows import Window, WindowSampler


class EDTSettings(SequenceSettings, ElasticConfig):
    modes: PositiveInt = MODES
    guarded: bool = True
    margin: NonNegativeFloat = (
        0.1  # without it, the search follows whichever history errs most on the hopeful side
    )
    discount: Fraction = 1.0
    expectile: InnerFraction = 0.95
    return_weight: NonNegativeFloat = 0.001
    observation_weight: NonNegativeFloat = 1.0
    expectile_weight: NonNegativeFloat = 0.5
    discrete_action_weight: NonNegativeFloat = 1.0


class ElasticMethod(Method):
    """EDT's networks and losses. Each variant gives its own loss for the action."""

    replayable = True
    settings: EDTSettings
    actor: ElasticActor

    def __init__(self, replay: Replay, settings: EDTSettings) -> None:
        super().__init__(replay, settings)
        sizes = replay.sizes
        self.actor = ElasticActor(sizes, settings)
        self.observation_head = nn.Linear(settings.width + self.actor.head.features, sizes.observations)
        self.windows = WindowSampler(replay, self.actor.transformer.context, settings.discount, by_life=True)
        self.actor.returns.fit(self.windows.to_go[self.windows.steps])

    def shared_modules(self) -> list[nn.Module]:
        return [self.actor.transformer.blocks]

    def sample(self) -> Window:
        return self.windows.sample(self.settings.batch_size)

    def phases(self) -> list[Phase]:
        return [Phase(self.loss, [self.actor, self.observation_head])]

    def loss(self, window: Window) -> Terms:
        """Equation 3."""
        actor, settings, weights = self.actor, self.settings, window.weights
        to_go = actor.returns.scale(window.to_go)
        at_observation, at_return = actor(window.observations, to_go, window.actions, window.timesteps)

        returns = cross_entropy(actor.return_head(at_observation), to_bins(to_go, settings.bins))
        maximum = expectile(actor.expectile_head(at_observation)[..., 0], to_go, settings.expectile)
        outputs = actor.action_head(at_return)
        costs = actor.head.imitate(outputs, window.actions, window.allowed)
        costs = costs if actor.head.numbers else settings.discrete_action_weight * costs
        predicted = self.observation_head(torch.cat([at_return, actor.head.embed(window.actions)], -1))
        observation = squared(predicted, window.next_observations).mean(-1)
        return {
            "return": settings.return_weight * weighted_sum(returns, weights),
            "expectile": settings.expectile_weight * weighted_sum(maximum, weights),
            **self.action_terms(outputs, costs, window),
            **actor.head.guard_loss(outputs, window.actions, weights),
            "observation": settings.observation_weight * weighted_sum(observation, window.next_weights),
        }

    def action_terms(self, outputs: Tensor, costs: Tensor, window: Window) -> Terms:
        """From the action head's outputs [B, T, outputs], and their costs of imitation [B, T]."""
        raise NotImplementedError


@register("edt", EDTSettings, ANY_ACTIONS)
class EDT(ElasticMethod):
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
        modes=1,
        margin=0.0,
    )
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

    def action_terms(self, outputs: Tensor, costs: Tensor, window: Window) -> Terms:
        return {"action": weighted_sum(costs, window.weights)}
