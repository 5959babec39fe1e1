"""Dropout that is cheap on a CPU."""

import math

import torch
from torch import Tensor, nn

LEVELS = 2**16


class Dropout(nn.Dropout):
    """PyTorch's draws a number for each element, on one thread. This cuts each 64-bit draw into four."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        if not input.is_cpu:
            return super().forward(input)
        draws = input.new_empty(math.ceil(input.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
        levels = draws.view(torch.int16)[: input.numel()].view(input.shape)
        dropped = int(self.p * LEVELS)
        # 1 from the first kept level on, and 0 below it. Comparing and converting would be several times slower.
        first = dropped - LEVELS // 2
        kept = levels.clamp_(first - 1, first).sub_(first - 1) if dropped else torch.ones_like(levels)
        return input * kept.to(input.dtype) * (LEVELS / (LEVELS - dropped))
