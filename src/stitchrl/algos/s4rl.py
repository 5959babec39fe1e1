"""S4RL (Sinha, Mandlekar and Garg 2021): CQL whose Bellman error sees slightly perturbed states."""

from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from stitchrl.algos.cql import CQL, CQLSettings, conservative
from stitchrl.algos.losses import backup, twin_error
from stitchrl.algos.sac import SAC
from stitchrl.training.method import Terms
from stitchrl.training.registry import register
from stitchrl.training.replay import Batch


class S4RLSettings(CQLSettings):
    augmentation: Literal["gaussian", "adversarial"] = "gaussian"
    copies: PositiveInt = 2
    noise: NonNegativeFloat = 3e-4  # σ, in standard deviations of each column
    adversarial_step: NonNegativeFloat = 1e-4  # ε


@register("s4rl", S4RLSettings, "continuous")
class S4RL(SAC):
    paper = CQL.paper
    settings: S4RLSettings

    def critic_loss(self, batch: Batch) -> Terms:
        """Q and its target are each averaged over the copies. CQL's term sees the clean states."""
        copies, (_, term) = self.settings.copies, conservative(self, batch, self.settings)
        values = self.critics(self.augment(batch.observations), batch.actions.repeat(copies, 1))
        next_values = self.next_value(self.augment(batch.next_observations))
        targets = backup(batch, next_values.view(copies, -1).mean(0), self.settings.discount)
        return {
            "bellman": twin_error(values.view(2, copies, -1).mean(1), targets),
            "value": targets.mean(),
        } | term

    def augment(self, observations: Tensor) -> Tensor:
        """[B, D] -> [copies·B, D]."""
        states = observations.repeat(self.settings.copies, 1)
        if self.settings.augmentation == "gaussian":
            return states + self.settings.noise * torch.randn_like(states)
        states.requires_grad_()
        values = self.critics(states, self.draw(states)[0]).amin(0)
        (slope,) = torch.autograd.grad(values.sum(), states)
        return states.detach() + self.settings.adversarial_step * slope
