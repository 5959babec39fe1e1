"""Scores of different tasks on one scale, and one figure for them all."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stitchrl.errors import StitchError


class Aggregate(NamedTuple):
    mean: float
    iqm: float


def normalised(score: float, reference: tuple[float, float]) -> float:
    """0 at the first reference return and 100 at the second: on Atari, random play's and a human's."""
    low, high = reference
    if low == high:
        raise StitchError(f"The two reference returns must differ, but both are {low:g}.")
    return 100 * (score - low) / (high - low)


def iqm(scores: ArrayLike) -> float:
    """The mean without the lowest and the highest quarter, which is rounded down, as in rliable."""
    ordered = np.sort(_checked(scores))
    quarter = len(ordered) // 4
    return float(ordered[quarter : len(ordered) - quarter].mean())


def aggregate(scores: ArrayLike) -> Aggregate:
    """Normalised scores [tasks] or [runs, tasks] -> their mean and interquartile mean."""
    return Aggregate(float(_checked(scores).mean()), iqm(scores))


def _checked(scores: ArrayLike) -> NDArray[np.float64]:
    values = np.asarray(scores, dtype=np.float64).ravel()
    if not len(values) or not np.isfinite(values).all():  # sorting would trim a NaN away unseen
        raise StitchError("An aggregate needs a finite normalised score for every task.")
    return values
