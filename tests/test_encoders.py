"""The image encoders and augmentations, against plain versions."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch.testing import assert_close

from stitchrl import StitchError
from stitchrl.nets.augment import augment, move
from stitchrl.nets.encoders import Encoder


def images(*shape):
    torch.manual_seed(0)
    return torch.randint(256, shape, dtype=torch.uint8)


@pytest.mark.parametrize(("kind", "strides"), [("nature", (4, 2, 1)), ("drq", (2, 1, 1, 1))])
@pytest.mark.parametrize("shape", [(3, 4, 84, 84), (1, 1, 37, 50)])
def test_encoder_equals_a_plain_one(kind, strides, shape):
    batch = images(*shape).short() - 128
    encoder, x = Encoder(kind, *shape[1:], features=12), batch.float() / 64
    for convolution, stride in zip(encoder.convolutions[::2], strides, strict=True):
        x = F.conv2d(x, convolution.weight, convolution.bias, stride).relu()
    plain = F.layer_norm(encoder.linear(x.movedim(1, -1).flatten(1)), (12,)).tanh()
    assert_close(encoder.eval()(batch), plain, atol=1e-4, rtol=0)
    assert_close(mixed := encoder.train()(batch), plain, atol=0.08, rtol=0)

    weight = encoder.convolutions[0].weight
    slopes = [torch.autograd.grad(features[:, 0].sum(), weight)[0].flatten() for features in (mixed, plain)]
    assert F.cosine_similarity(*slopes, dim=0) > 0.95


@pytest.mark.parametrize(("kind", "side", "flat"), [("nature", 36, 64 * 7 * 7), ("drq", 15, 32 * 35 * 35)])
def test_encoder_sizes(kind, side, flat):
    assert Encoder(kind, 4, 84, 84, 5).linear.in_features == flat
    assert Encoder(kind, 3, side, side, 5)(images(2, 3, side, side)).shape == (2, 5)
    with pytest.raises(StitchError, match=f"too small.*{kind} needs {side}"):
        Encoder(kind, 3, 84, side - 1, 5)


def test_a_shift_is_a_crop_of_the_padded_sample():
    batch = images(200, 2, 3, 9, 12)
    moved, seen = augment(batch, shift=2).numpy(), set()
    padded = np.pad(batch.numpy(), [(0, 0)] * 3 + [(2, 2)] * 2, mode="edge")
    for sample, whole in zip(moved, padded, strict=True):
        (crop,) = [(y, x) for y, x in np.ndindex(5, 5) if (whole[..., y : y + 9, x : x + 12] == sample).all()]
        seen.add(crop)
    assert len(seen) == 25


def test_a_rotation_is_scipys():
    batch, degrees = images(4, 2, 20, 26), [0.0, 11.0, -37.0, 180.0]
    angles, shifts = torch.tensor(degrees).deg2rad(), torch.zeros(4, 2, dtype=torch.int64)
    for sample, turned, angle in zip(batch, move(batch, shifts, angles), degrees, strict=True):
        plain = ndimage.rotate(sample.numpy(), angle, (1, 2), reshape=False, order=0, mode="nearest")
        np.testing.assert_array_equal(turned, plain)
    shifts = torch.randint(-3, 4, (4, 2))
    assert torch.equal(move(batch, shifts, torch.zeros(4)), move(batch, shifts, None))


def test_strengths_and_seeds():
    dots = torch.zeros(100, 1, 81, 81, dtype=torch.uint8)
    dots[..., 39:42, 74:77] = 1
    _, _, y, x = (augment(dots, shift=0, degrees=20).nonzero() - 40).T
    assert -math.radians(23) < y.atan2(x).min() < -0.3 < 0.3 < y.atan2(x).max() < math.radians(23)
    assert augment(dots, shift=0) is dots
    assert torch.equal(augment(images(5, 2, 9, 9), 2, 30), augment(images(5, 2, 9, 9), 2, 30))
    # The meta device has no values, so anything that would wait for a GPU's fails on it.
    assert augment(dots.to("meta"), 4, 10).shape == dots.shape
