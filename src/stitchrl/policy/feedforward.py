"""Actors that map the present observation straight to an action."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from stitchrl.nets.heads import normal_log_density
from stitchrl.nets.mlp import mlp
from stitchrl.policy.actor import Actor, HeadConfig, Memory, Sizes, Step
from stitchrl.settings import Config, Widths


class LayersConfig(Config):
    hidden: Widths = (256, 256)


class DirectConfig(LayersConfig, HeadConfig):
    pass


class DirectActor(Actor, kind="direct"):
    """One network gives the head's outputs."""

    Config = DirectConfig
    adjustable = ("top_actions",)

    def __init__(self, sizes: Sizes, config: DirectConfig) -> None:
        super().__init__(sizes, config)
        self.net = mlp(sizes.observations, config.hidden, self.head.outputs)
        self.head.initialise(self.net[-1])

    @property
    def noise_size(self) -> int:  # type: ignore[override]
        return int(bool(self.config.top_actions))

    def forward(self, observations: Tensor) -> Tensor:
        """[B, D] -> [B, outputs]."""
        return self.net(observations)

    def act(self, step: Step, memory: Memory) -> tuple[Tensor, Memory]:
        return self.choose(self(step.observations), step), memory


class GaussianConfig(LayersConfig):
    stochastic: bool = False  # act on a draw, in place of the mean


class GaussianActor(Actor, kind="gaussian"):
    """SAC's actor: the tanh of a Gaussian."""

    Config = GaussianConfig
    adjustable = ("stochastic",)

    def __init__(self, sizes: Sizes, config: GaussianConfig) -> None:
        super().__init__(sizes, config)
        self.noise_size = sizes.actions
        self.net = mlp(sizes.observations, config.hidden, 2 * sizes.actions)

    def forward(self, observations: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """[B, D] and standard normal noise [..., B, A] -> actions [..., B, A] and their log densities [..., B]."""
        mean, log_std = self.net(observations).chunk(2, -1)
        log_std = log_std.clamp(-5, 2)
        raw = mean + log_std.exp() * noise
        log_slope = 2 * (math.log(2) - raw - F.softplus(-2 * raw))  # log(1 − tanh²), without its overflow
        return raw.tanh(), (normal_log_density(noise, log_std) - log_slope).sum(-1)

    def act(self, step: Step, memory: Memory) -> tuple[Tensor, Memory]:
        noise = torch.special.ndtri(step.noise.clamp(min=1e-7)) * self.config.stochastic
        return self(step.observations, noise)[0], memory
