"""Which steps of a log are kept out of training."""

import math

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.combine import random_episodes, select
from stitchrl.data.dataset import Dataset
from stitchrl.data.pieces import pieces
from stitchrl.errors import StitchError
from stitchrl.models.trips import FEWEST_TRIPS, STRETCHES, is_record

USUAL_SHARE, LARGEST_SHARE = 0.2, 1 / 3


def default_share(data: Dataset) -> float:
    """A fifth, or as much more as a verdict needs. None where there can be no verdict, so nothing is wasted."""
    if data.task.has_images or not data.sequential:
        return 0.0
    # Stretches of ordinary episodes cannot stand for them: a policy would never play one from its start to its end.
    long = USUAL_SHARE * data.steps >= (FEWEST_TRIPS + 2) * STRETCHES[-1] * (
        1 if data.continuing else data.episodes
    )
    if is_record(data.terminated, data.continuing, data.episodes):
        return USUAL_SHARE * long
    share = max(USUAL_SHARE, FEWEST_TRIPS / data.episodes)
    return share * (share <= LARGEST_SHARE)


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
