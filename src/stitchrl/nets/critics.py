"""Q functions of continuous actions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stitchrl.nets.mlp import mlp

CHUNK = 1024  # rows whose activations stay in a CPU's cache, and need no fresh pages from the system


class Critics(nn.Module):
    """K critics in one batched product: [..., D], [..., A] -> [K, ...]. The leading axes broadcast."""

    def __init__(
        self,
        observations: int,
        actions: int,
        hidden: Sequence[int],
        layer_norm: bool = False,
        members: int = 2,
    ) -> None:
        super().__init__()
        self.net = mlp(observations + actions, hidden, 1, members=members, layer_norm=layer_norm)

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        leading = actions.shape[:-1]
        pairs = torch.cat([observations.expand(*leading, -1), actions], -1)
        rows = pairs.flatten(0, -2)
        if rows.is_cpu and len(rows) > CHUNK:
            return torch.cat([self.net(chunk) for chunk in rows.split(CHUNK)], 1).view(-1, *leading)
        return self.net(rows).view(-1, *leading)
