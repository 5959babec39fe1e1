"""Which steps of a log are kept out of training."""

import math

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.combine import random_episodes, select
from stitchrl.data.dataset import Dataset
from stitchrl.data.pieces import pieces
from stitchrl.errors import StitchError
from stitchrl.models.trips import FEWEST_TRIPS, STRETCHES

USUAL_SHARE, LARGEST_SHARE = 0.2, 1 / 3
FEWEST_STEPS = 10_000  # in a few long episodes, for stretches of them to be held out


def default_share(data: Dataset) -> float:
    """A fifth, or as much more as a verdict needs. None where there can be no verdict, so nothing is wasted."""
    if data.task.has_images or not data.sequential:
        return 0.0
    if data.continuing:
        return USUAL_SHARE * (USUAL_SHARE * data.steps >= (FEWEST_TRIPS + 2) * STRETCHES[-1])
    if (share := max(USUAL_SHARE, FEWEST_TRIPS / data.episodes)) <= LARGEST_SHARE:
        return share
    return USUAL_SHARE * bool(data.steps >= FEWEST_STEPS and data.terminated.sum() <= 1)


def hold_out(data: Dataset, share: float, by_time: bool = True) -> tuple[Dataset, NDArray[np.bool_]]:
    """The part to train on, and which of the log's steps it has. A run's seed plays no part.

    An unbroken record keeps back its end, as do episodes that are too few to share out. Runs of formats 1 and 2
    did not hold out `by_time`.
    """
    if not (isinstance(share, int | float) and 0 <= share < 1):
        raise StitchError(f"holdout is a share of the episodes, from 0 to under 1, not {share!r}.")
    if not share:
        return data, np.ones(data.steps, bool)
    if by_time and (data.continuing or data.episodes * share < 1) and not data.task.has_images:
        end = math.ceil((1 - share) * data.steps)
        nearest = data.offsets[np.abs(data.offsets - end).argmin()]
        end = nearest if abs(nearest - end) <= share * data.steps / 10 else end
        return pieces(data, np.array([0]), np.array([end])), np.arange(data.steps) < end
    episodes = random_episodes(data, 1 - share)
    return select(data, np.flatnonzero(episodes)), np.repeat(episodes, data.lengths)
