"""Random crops and rotations of a batch of images, in one gather."""

import math

import torch
from torch import Tensor


def augment(images: Tensor, shift: int = 4, degrees: float = 0.0) -> Tensor:
    """[B, ..., H, W] -> the same, each sample moved by up to `shift` pixels and turned by up to `degrees`.

    A sample's channels and timesteps share its draw. As in DrQ, the edge's pixels fill what comes into view.
    """
    if not shift and not degrees:
        return images
    batch, device = len(images), images.device
    shifts = torch.randint(-shift, shift + 1, (batch, 2), device=device)
    angles = (2 * torch.rand(batch, device=device) - 1) * math.radians(degrees) if degrees else None
    return move(images, shifts, angles)


def move(images: Tensor, shifts: Tensor, angles: Tensor | None) -> Tensor:
    """Crop [B, ..., H, W] at offsets [B, 2] down and right, and turn it anticlockwise by radians [B].

    Each pixel is copied from its nearest source, so uint8 stays uint8 and a two-pixel ball is not blurred.
    """
    batch, *_, height, width = images.shape
    rows = torch.arange(height, device=images.device)[:, None]
    columns = torch.arange(width, device=images.device)
    down, right = shifts.T[..., None, None]  # [B, 1, 1] each
    if angles is None:
        sources = (rows + down).clamp(0, height - 1) * width + (columns + right).clamp(0, width - 1)
    else:
        cos, sin = angles.cos()[:, None, None], angles.sin()[:, None, None]
        y, x = rows - (height - 1) / 2, columns - (width - 1) / 2
        # The small terms are summed first, and the rest is in place: [B, H, W] is allocated only three times.
        rows = ((cos * y + down + (height - 1) / 2) + sin * x).round_().clamp_(0, height - 1)
        columns = ((cos * x + right + (width - 1) / 2) - sin * y).round_().clamp_(0, width - 1)
        sources = columns.add_(rows, alpha=width).long()
    planes = images.reshape(batch, -1, height * width)
    return planes.gather(2, sources.view(batch, 1, -1).expand_as(planes)).view(images.shape)
