"""Convolutional encoders of stacked frames."""

from typing import Literal

import torch
from torch import Tensor, nn

from stitchrl.device import has_bfloat16
from stitchrl.errors import StitchError, choices

Kind = Literal["nature", "drq"]

# Each convolution's channels, kernel and stride.
LAYERS = {
    "nature": ((32, 8, 4), (64, 4, 2), (64, 3, 1)),  # Mnih et al. 2015
    "drq": ((32, 3, 2), (32, 3, 1), (32, 3, 1), (32, 3, 1)),  # DrQ-v2, Yarats et al. 2021
}


class Encoder(nn.Module):
    """Images less their background, in grey levels [B, C, H, W] -> float32 features [B, features] in (-1, 1)."""

    def __init__(
        self, kind: Kind, channels: int, height: int, width: int, features: int, mixed_precision: bool = True
    ) -> None:
        super().__init__()
        if kind not in LAYERS:
            raise StitchError(f"There is no encoder {kind!r}. {choices(kind, LAYERS)}")
        if min(height, width) < smallest_image(kind):
            sizes = " and ".join(f"{name} needs {smallest_image(name)}" for name in LAYERS)
            raise StitchError(
                f"Images of {height} by {width} are too small for the {kind} encoder. On each side, {sizes} pixels."
            )
        self.mixed_precision = mixed_precision
        self.convolutions = nn.Sequential()
        for outputs, kernel, stride in LAYERS[kind]:
            convolution = nn.Conv2d(channels, outputs, kernel, stride)
            self.convolutions.extend([_orthogonal(convolution, gain=2**0.5), nn.ReLU(inplace=True)])
            channels, height, width = outputs, (height - kernel) // stride + 1, (width - kernel) // stride + 1
        self.linear = _orthogonal(nn.Linear(height * width * channels, features), gain=1)
        self.norm = nn.LayerNorm(features)

    def forward(self, images: Tensor) -> Tensor:
        mixed = self.training and self.mixed_precision and has_bfloat16(images.device)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=mixed):
            # Channels last is the layout that the kernels work in. Changing to it is cheapest on integers.
            pixels = images.contiguous(memory_format=torch.channels_last)
            pixels = pixels.to(torch.bfloat16 if mixed else torch.float32, copy=True).div_(64)  # exact
            features = self.linear(self.convolutions(pixels).permute(0, 2, 3, 1).flatten(1))
        return self.norm(features.float()).tanh()


def smallest_image(kind: str) -> int:
    side = 1
    for _, kernel, stride in reversed(LAYERS[kind]):
        side = (side - 1) * stride + kernel
    return side


def _orthogonal(layer: nn.Conv2d | nn.Linear, gain: float) -> nn.Module:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
