"""Scores of different tasks on one scale, and figures for them all, as in rliable (Agarwal et al. 2021)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy  # which loads `stats` on first use
from numpy.typing import ArrayLike, NDArray

from stitchrl.errors import StitchError

REPEATS = 50_000  # of a bootstrap
_AT_ONCE = 1_000


class Figure(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # 95%; None with a single run, which shows no spread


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
    return float(scipy.stats.trim_mean(_checked(scores).ravel(), 0.25))


def aggregate(scores: ArrayLike) -> Aggregate:
    """Normalised scores [tasks] or [runs, tasks] -> their mean and interquartile mean."""
    return Aggregate(float(_checked(scores).mean()), iqm(scores))


def bootstrap(scores: ArrayLike) -> tuple[Figure, Figure]:
    """Normalised scores [runs, tasks] -> their mean and IQM. Runs are redrawn within each task; tasks are fixed."""

    def both(*tasks: NDArray[np.float64], axis: int) -> NDArray[np.float64]:
        pooled = np.concatenate(tasks, axis)
        return np.stack([pooled.mean(axis), scipy.stats.trim_mean(pooled, 0.25, axis)])

    mean, middle = _figures(both, list(_checked(scores).T))
    return mean, middle


def probability_of_improvement(ours: ArrayLike, theirs: ArrayLike) -> Figure:
    """Scores [n, tasks] and [m, tasks] -> the chance that our run beats theirs on a random task. A tie is half."""
    x, y = _checked(ours), _checked(theirs)

    def share(*tasks: NDArray[np.float64], axis: int) -> NDArray[np.float64]:
        first, second = np.stack(tasks[: x.shape[1]]), np.stack(tasks[x.shape[1] :])
        wins = scipy.stats.mannwhitneyu(first, second, axis=axis, method="asymptotic").statistic
        return wins.mean(0, keepdims=True) / (len(x) * len(y))

    return _figures(share, [*x.T, *y.T])[0]


def _figures(
    statistic: Callable[..., NDArray[np.float64]], samples: list[NDArray[np.float64]]
) -> list[Figure]:
    """`statistic` gives its figures along the first axis. Each sample is redrawn apart."""
    values = statistic(*samples, axis=-1).tolist()
    if min(map(len, samples)) < 2:
        return [Figure(value, None) for value in values]
    low, high = scipy.stats.bootstrap(
        samples, statistic, n_resamples=REPEATS, batch=_AT_ONCE, method="percentile", rng=0
    ).confidence_interval
    return [
        Figure(value, ends)
        for value, ends in zip(values, zip(low.tolist(), high.tolist(), strict=True), strict=True)
    ]


def _checked(scores: ArrayLike) -> NDArray[np.float64]:
    values = np.asarray(scores, dtype=np.float64)
    if not values.size or not np.isfinite(values).all():  # sorting would trim a NaN away unseen
        raise StitchError("An aggregate needs a finite normalised score for every task.")
    return values
