"""Multilayer perceptrons, alone or as an ensemble that runs in one batched product."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from stitchrl.settings import check_weights


class StackedLinear(nn.Module):
    """K independent linear layers: [B, I] or [K, B, I] -> [K, B, O]."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as nn.Linear
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x.expand(len(self.weight), -1, -1), self.weight)


def mlp(
    inputs: int, hidden: Sequence[int], outputs: int, *, members: int | None = None, layer_norm: bool = False
) -> nn.Sequential:
    """[B, inputs] -> [B, outputs], or [members, B, outputs]."""

    def linear(fan_in: int, fan_out: int) -> nn.Module:
        return nn.Linear(fan_in, fan_out) if members is None else StackedLinear(members, fan_in, fan_out)

    check_weights((members or 1) * sum(map(math.prod, pairwise([inputs, *hidden, outputs]))))
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise([inputs, *hidden]):
        layers.append(linear(fan_in, fan_out))
        if layer_norm:  # no gain or bias, which the members would share
            layers.append(nn.LayerNorm(fan_out, elementwise_affine=False))
        layers.append(nn.ReLU(inplace=not layer_norm))
    return nn.Sequential(*layers, linear(hidden[-1], outputs))
