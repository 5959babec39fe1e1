"""Per-decision weighted importance sampling, and the weighted doubly robust estimate (Thomas and Brunskill 2016)."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stitchrl.data.dataset import Dataset
from stitchrl.estimation.fqe import FQE, Values
from stitchrl.estimation.results import Gain, Importance

type Floats = NDArray[np.float64]
NEGLIGIBLE = 0.05  # steps that are discounted below this do not count towards the effective episodes
RESAMPLES = 30


def reweigh(data: Dataset, fqe: FQE, values: Values, choices: Tensor) -> Importance:
    """`data` holds the steps of the FQE's trips, and `choices` the policy's actions at all the replay's rows."""
    replay, trips, rows, discount = fqe.replay, fqe.trips, fqe.rows, fqe.discount
    times = np.arange(data.steps) - np.repeat(data.offsets[:-1], data.lengths)
    left, firsts = (
        trips.horizons.repeat_interleave(trips.lengths) - torch.from_numpy(times),
        data.offsets[:-1],
    )
    later = replay.continues[rows] * fqe.action_values(values, fqe.next_rows, choices, left - 1)
    errors = replay.rewards[rows] + discount * later - fqe.action_values(values, rows, replay.actions, left)
    direct = fqe.action_values(values, trips.first, choices, trips.horizons).numpy()
    ratios = _log_ratios(data, replay.scaling.unscale_actions(choices[rows]).numpy())
    known = np.add.reduceat(discount**times * data.rewards, firsts)

    def estimates(prior: Floats) -> tuple[float, float, float]:
        weights = step_weights(ratios, data.offsets, prior)[0] * discount**times
        robust = np.average(direct, weights=prior) + weights @ errors.numpy()
        return weights @ data.rewards, robust, robust - np.average(known, weights=prior)

    sampled, robust, gain = estimates(even := np.ones(data.episodes))
    priors = torch.empty(RESAMPLES, data.episodes, dtype=torch.float64).exponential_().numpy()
    variance = np.var([estimates(prior)[2] for prior in priors], ddof=1)
    _, effective = step_weights(ratios, data.offsets, even)
    fewest = float(effective[discount ** np.arange(len(effective)) >= NEGLIGIBLE].min())
    return Importance(
        weighted=float(sampled) if fewest else None,
        doubly_robust=float(robust),
        doubly_robust_gain_interval=Gain.of([gain], [(variance, RESAMPLES - 1)]).interval,
        effective_episodes=fewest,
    )


def step_weights(log_ratios: Floats, offsets: NDArray[np.int64], prior: Floats) -> tuple[Floats, Floats]:
    """Each step's ratio [N] -> its normalised weight [N], and the effective number of episodes at each time [T].

    An episode that has ended keeps its last weight in the later times' totals, and earns nothing more.
    """
    lengths = np.diff(offsets)
    times = np.arange(len(log_ratios)) - np.repeat(offsets[:-1], lengths)

    def so_far(values: Floats) -> Floats:
        totals = np.cumsum(values)
        return totals - np.repeat((totals - values)[offsets[:-1]], lengths)

    def totals(logs: Floats) -> Floats:
        running, ended = np.full((2, lengths.max() + 1), -np.inf)
        np.logaddexp.at(running, times, logs)
        np.logaddexp.at(ended, lengths, logs[offsets[1:] - 1])
        return np.logaddexp(running, np.logaddexp.accumulate(ended))[:-1]

    never = np.isinf(log_ratios)
    logs = so_far(np.where(never, 0, log_ratios)) + np.repeat(np.log(prior), lengths)
    logs[so_far(never.astype(float)) > 0] = -np.inf
    with np.errstate(invalid="ignore"):  # 0 / 0, once no episode is left that the policy would have played
        weights, effective = np.exp(logs - totals(logs)[times]), np.exp(2 * totals(logs) - totals(2 * logs))
    return np.nan_to_num(weights), np.nan_to_num(effective)


def _log_ratios(data: Dataset, chosen: NDArray[np.generic]) -> Floats:
    """A continuous action never repeats exactly, so it counts by a Gaussian kernel (Kallus and Zhou 2018)."""
    assert data.action_probs is not None
    logged, labelled = data.actions.reshape(data.steps, -1), np.array(data.task.actions.label_counts) > 0
    gaps = chosen.reshape(logged.shape).astype(np.float64) - logged
    widths = logged.std(0, dtype=np.float64) * data.episodes ** (-1 / (np.sum(~labelled) + 4))  # Scott's rule
    smooth = ~labelled & (widths > 0)
    kernels = 0.5 * np.square(gaps[:, smooth] / widths[smooth]) + np.log(widths[smooth] * np.sqrt(2 * np.pi))
    likelihoods = np.where(gaps[:, labelled].any(1), -np.inf, -kernels.sum(1))
    return likelihoods - np.log(data.action_probs, dtype=np.float64)
