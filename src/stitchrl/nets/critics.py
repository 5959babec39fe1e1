"""Q functions of continuous actions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stitchrl.nets.mlp import mlp


class Critics(nn.Module):
    """Twin critics in one batched product: [..., D], [..., A] -> [2, ...]. The leading axes broadcast."""

    def __init__(
        self, observations: int, actions: int, hidden: Sequence[int], layer_norm: bool = False
    ) -> None:
        super().__init__()
        self.net = mlp(observations + actions, hidden, 1, members=2, layer_norm=layer_norm)

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        leading = actions.shape[:-1]
        pairs = torch.cat([observations.expand(*leading, -1), actions], -1)
        return self.net(pairs.flatten(0, -2)).view(2, *leading)
