"""Cutting a log at any steps."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.combine import select
from stitchrl.data.dataset import Dataset
from stitchrl.data.steps import PER_EPISODE


def pieces(data: Dataset, starts: NDArray[np.int64], ends: NDArray[np.int64]) -> Dataset:
    """The steps in these ranges, which are in order. Each end of a range is the end of an episode."""
    offsets = np.unique(np.concatenate([data.offsets, starts, ends]))
    owners = np.searchsorted(data.offsets, offsets[:-1], "right") - 1
    inner = offsets[1:] < data.offsets[owners + 1]
    each = {name: array[owners] for name in PER_EPISODE if (array := getattr(data, name)) is not None}
    each["terminated"] &= ~inner
    each["has_final"] |= inner
    each["final_observations"][inner] = data.observations[offsets[1:][inner]]
    ranges = np.searchsorted(starts, offsets[:-1], "right") - 1
    kept = np.flatnonzero((ranges >= 0) & (offsets[:-1] < ends[ranges]))
    return select(replace(data, offsets=offsets, **each), kept)
