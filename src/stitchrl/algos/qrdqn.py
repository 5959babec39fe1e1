"""QR-DQN (Dabney et al. 2018): the heads are quantiles of the return's distribution."""

import torch
from torch import Tensor

from stitchrl.algos.dqn import QLearning, QSettings
from stitchrl.algos.losses import backup, huber, taken
from stitchrl.training.method import Terms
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


@register("qrdqn", QSettings, "discrete")
class QRDQN(QLearning):
    def loss(self, batch: Batch) -> Terms:
        next_quantiles = self.next_values(batch)
        best = next_quantiles.mean(1).argmax(-1)
        targets = backup(batch, taken(next_quantiles, best), self.settings.discount)
        return {"bellman": quantile_huber(self.values(batch), targets).mean(), "value": targets.mean()}
