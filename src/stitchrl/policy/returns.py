"""Returns-to-go as a transformer sees them."""

import torch
from torch import Tensor, nn

from stitchrl.policy.actor import sample_top


class ReturnRange(nn.Module):
    """Maps the logged returns-to-go onto [-1, 1]."""

    middle: Tensor
    radius: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("middle", torch.zeros(()))
        self.register_buffer("radius", torch.ones(()))

    def fit(self, to_go: Tensor) -> None:
        low, high = to_go.min().item(), to_go.max().item()
        self.middle.fill_((high + low) / 2)
        self.radius.fill_((high - low) / 2 or 1)

    def scale(self, to_go: Tensor) -> Tensor:
        return (to_go - self.middle) / self.radius


def to_bins(scaled: Tensor, bins: int) -> Tensor:
    """Scaled returns -> the nearest of `bins` evenly spaced values, by index."""
    return ((scaled + 1) / 2 * (bins - 1)).round().clamp(0, bins - 1).long()


def from_bins(indices: Tensor, bins: int) -> Tensor:
    return indices * (2 / (bins - 1)) - 1


def sample_expert_bins(logits: Tensor, noise: Tensor, kappa: float, top: float) -> Tensor:
    """EDT's Equation 4: P(R | expert) ∝ exp(κR) P(R), with R in [0, 1], over the `top` share of the bins.

    Logits [..., bins] and uniform noise [..., 1] -> indices [...].
    """
    bins = logits.shape[-1]
    tilted = logits + torch.linspace(0, kappa, bins, device=logits.device)
    return sample_top(tilted, noise, top)
