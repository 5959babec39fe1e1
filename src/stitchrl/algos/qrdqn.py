"""QR-DQN (Dabney et al. 2018): the heads are quantiles of the return's distribution."""

from typing import Literal

import torch
from torch import Tensor

from stitchrl.algos.dqn import QLearning, QSettings
from stitchrl.algos.losses import backup, huber, taken
from stitchrl.training.registry import register
from stitchrl.training.replay import Batch


def quantile_huber(quantiles: Tensor, targets: Tensor) -> Tensor:
    """[B, N], [B, N] -> [B]: the sum over quantiles of the mean over targets."""
    count = quantiles.shape[1]
    levels = (torch.arange(count, device=quantiles.device)[:, None] + 0.5) / count
    quantiles, targets = torch.broadcast_tensors(quantiles[:, :, None], targets[:, None])
    return (torch.where(targets < quantiles, 1 - levels, levels) * huber(quantiles, targets)).sum(
        (1, 2)
    ) / count


class QRDQNSettings(QSettings):
    penalty: Literal["huber"] = "huber"  # squares would give expectiles


@register("qrdqn", QRDQNSettings, "discrete")
class QRDQN(QLearning):
    def bellman(self, batch: Batch, values: Tensor, next_values: Tensor) -> Tensor:
        best = next_values.mean(1).argmax(-1)
        targets = backup(batch, taken(next_values, best), self.settings.discount)
        return quantile_huber(values, targets).mean()
