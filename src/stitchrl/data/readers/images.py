"""Frames that a log holds as JPEG or PNG."""

import io
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from stitchrl.errors import require


def decode(data: bytes, shape: tuple[int, ...], kind: Literal["JPEG", "PNG"]) -> NDArray[np.uint8]:
    image = require("PIL.Image", "images").open(io.BytesIO(data), formats=[kind])
    if (image.height, image.width) != shape[:2]:
        raise ValueError(f"a frame is {image.height} by {image.width}, not {shape}")
    if image.mode not in ("L", "RGB", "CMYK"):  # such as indices into a palette
        raise ValueError(f"a frame's pixels are of the kind {image.mode!r}")
    return np.asarray(image).reshape(shape)
