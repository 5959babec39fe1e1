"""Scores of different tasks on one scale, and figures for them all, as in rliable (Agarwal et al. 2021)."""

from typing import NamedTuple

import numpy as np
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
    return float(_trimmed_mean(_checked(scores).ravel()))


def aggregate(scores: ArrayLike) -> Aggregate:
    """Normalised scores [tasks] or [runs, tasks] -> their mean and interquartile mean."""
    return Aggregate(float(_checked(scores).mean()), iqm(scores))


def bootstrap(scores: ArrayLike) -> tuple[Figure, Figure]:
    """Normalised scores [runs, tasks] -> their mean and IQM. Runs are redrawn within each task; tasks are fixed."""
    values, random = _checked(scores), np.random.default_rng(0)
    (runs, tasks), means, iqms = values.shape, [], []
    for _ in range(REPEATS // _AT_ONCE):
        drawn = values[random.integers(runs, size=(_AT_ONCE, runs, tasks)), np.arange(tasks)]
        means.append(drawn.mean((1, 2)))
        iqms.append(_trimmed_mean(drawn.reshape(_AT_ONCE, -1)))
    whole = aggregate(values)
    return _figure(whole.mean, means, runs), _figure(whole.iqm, iqms, runs)


def probability_of_improvement(ours: ArrayLike, theirs: ArrayLike) -> Figure:
    """Scores [n, tasks] and [m, tasks] -> the chance that our run beats theirs on a random task. A tie is half."""
    x, y, random = _checked(ours), _checked(theirs), np.random.default_rng(0)
    wins = (1 + np.sign(x.T[:, :, None] - y.T[:, None, :])) / 2  # [tasks, n, m]

    def shares(runs: int) -> NDArray[np.float64]:
        """Each run's share of each redrawn sample, [REPEATS, runs]."""
        return random.multinomial(runs, np.full(runs, 1 / runs), REPEATS) / runs

    drawn = np.mean([(shares(len(x)) @ task * shares(len(y))).sum(1) for task in wins], axis=0)
    return _figure(float(wins.mean()), drawn, min(len(x), len(y)))


def _figure(value: float, drawn: ArrayLike, runs: int) -> Figure:
    low, high = np.percentile(np.asarray(drawn), [2.5, 97.5])
    return Figure(value, (float(low), float(high)) if runs > 1 else None)


def _trimmed_mean(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Over the last axis."""
    quarter = (count := values.shape[-1]) // 4
    return np.sort(values)[..., quarter : count - quarter].mean(-1)


def _checked(scores: ArrayLike) -> NDArray[np.float64]:
    values = np.asarray(scores, dtype=np.float64)
    if not values.size or not np.isfinite(values).all():  # sorting would trim a NaN away unseen
        raise StitchError("An aggregate needs a finite normalised score for every task.")
    return values
