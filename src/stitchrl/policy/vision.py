"""From frames to the features that an actor takes for its observation."""

from typing import Any

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from stitchrl.errors import StitchError
from stitchrl.nets.encoders import Encoder, Kind
from stitchrl.settings import Config

BACKGROUND_FRAMES = 1000
MOST_CHANNELS = 4  # a last axis this short holds colours. Otherwise the first does


class VisionConfig(Config):
    encoder: Kind = "nature"
    features: PositiveInt = 128
    frame_stack: PositiveInt = 4
    reward_clip: PositiveFloat | None = None


class Vision(nn.Module):
    """The last S frames [B, S, C, H, W] -> features [B, F]. Frames from before the episode are black."""

    background: Tensor

    def __init__(self, shape: tuple[int, ...], config: VisionConfig) -> None:
        super().__init__()
        if len(shape) not in (2, 3):
            raise StitchError(f"An image has a height, a width and perhaps colours, not the shape {shape}.")
        self.config = VisionConfig(**{key: getattr(config, key) for key in VisionConfig.model_fields})
        self.grey, self.colours_last = len(shape) == 2, shape[-1] <= MOST_CHANNELS
        channels, height, width = self.planes(torch.empty(shape, device="meta")).shape
        self.stack_shape = (config.frame_stack, channels, height, width)
        self.register_buffer("background", torch.zeros(channels, height, width, dtype=torch.int16))
        self.encoder = Encoder(config.encoder, config.frame_stack * channels, height, width, config.features)

    def fit(self, frames: Any) -> None:
        """Take the background from a log's frames [N, *shape]. Left in, it drowns a ball of a few pixels."""
        rows = np.unique(np.linspace(0, len(frames) - 1, BACKGROUND_FRAMES).astype(np.int64))
        self.background.copy_(self.planes(torch.from_numpy(np.asarray(frames[rows]).mean(0).round())))

    def forward(self, stacks: Tensor) -> Tensor:
        return self.encode(stacks - self.background)

    def encode(self, foregrounds: Tensor) -> Tensor:
        return self.encoder(foregrounds.flatten(1, 2))

    def planes(self, frames: Tensor) -> Tensor:
        """Frames as logged [..., *shape] -> [..., C, H, W]."""
        if self.grey:
            return frames.unsqueeze(-3)
        return frames.movedim(-1, -3) if self.colours_last else frames

    def blank_stacks(self, batch: int) -> Tensor:
        return torch.zeros(batch, *self.stack_shape, dtype=torch.uint8)

    def push(self, stacks: Tensor, frames: Tensor, time: Tensor) -> Tensor:
        """The stacks after new frames [B, *shape], at the episodes' times [B]."""
        earlier = torch.where(
            time.view(-1, 1, 1, 1, 1) > 0, stacks[:, 1:].float(), 0
        )  # ONNX cannot pick bytes
        return torch.cat([earlier.to(torch.uint8), self.planes(frames)[:, None]], 1)
