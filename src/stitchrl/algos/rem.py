"""Random Ensemble Mixture (Agarwal et al. 2020): every convex mixture of the heads must satisfy Bellman."""

import torch
from torch import Tensor

from stitchrl.algos.dqn import QLearning, QSettings
from stitchrl.algos.losses import backup
from stitchrl.policy.ensemble import mix
from stitchrl.training.registry import register
from stitchrl.training.replay import Batch


def mixed_backup(
    batch: Batch, weights: Tensor, values: Tensor, next_values: Tensor, discount: float
) -> tuple[Tensor, Tensor]:
    """Mix first, then take the maximum. [B or 1, K], [B, K], [B, K, A] -> the value and its target, [B] each."""
    return (weights * values).sum(1), backup(batch, mix(weights, next_values).amax(-1), discount)


@register("rem", QSettings, "discrete")
class REM(QLearning):
    def bellman(self, batch: Batch, values: Tensor, next_values: Tensor) -> Tensor:
        draws = 1 - torch.rand(1, self.settings.members, device=batch.rewards.device)  # never all 0
        mixed = mixed_backup(batch, draws / draws.sum(), values, next_values, self.settings.discount)
        return self.penalty(*mixed).mean()
