"""Per-decision weighted importance sampling, and the weighted doubly robust estimate (Thomas and Brunskill 2016)."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from stitchrl.data.dataset import Dataset
from stitchrl.estimation.fqe import FQE

Floats = NDArray[np.float64]
NEGLIGIBLE = 0.05  # steps that are discounted below this do not count towards the effective episodes


class Weighted(NamedTuple):
    sampled: Floats  # [K]
    doubly_robust: Floats  # [K]
    effective_episodes: float  # at the step where there are fewest


def usable_probabilities(data: Dataset) -> bool:
    probs, most = data.action_probs, 1 + 1e-4 if data.task.actions.kind == "discrete" else np.inf
    return probs is not None and bool(((probs > 0) & (probs < most)).all())


def reweigh(data: Dataset, fqe: FQE) -> Weighted:
    """Both estimates under each member's resample, with the critics' values past the end of a cut-off episode."""
    replay, evidence, discount = fqe.replay, fqe.evidence, fqe.settings.discount
    rows = replay.steps()
    taken, rewards = fqe.values(rows, replay.actions), replay.rewards[rows].double()
    backups = rewards + discount * replay.continues[rows] * fqe.values(rows + 1)
    backups = torch.where(torch.isin(rows, replay.transitions), backups, taken)
    earned = torch.where(replay.remaining[rows] == 1, backups, rewards).numpy()

    ratios, times = _log_ratios(data, fqe), replay.timesteps[rows].numpy()
    resamples = [step_weights(ratios, data.offsets, prior)[0] for prior in evidence.weights.numpy()]
    weights = np.stack(resamples) * discount**times
    direct = evidence.mean(fqe.values(evidence.first)).numpy()
    _, effective = step_weights(ratios, data.offsets, np.ones(data.episodes))
    return Weighted(
        sampled=(weights * earned).sum(1),
        doubly_robust=direct + (weights * (backups - taken).numpy()).sum(1),
        effective_episodes=float(effective[discount ** np.arange(len(effective)) >= NEGLIGIBLE].min()),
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


def _log_ratios(data: Dataset, fqe: FQE) -> Floats:
    """A continuous action never repeats exactly, so it counts by a Gaussian kernel (Kallus and Zhou 2018)."""
    assert data.action_probs is not None
    chosen = fqe.replay.scaling.unscale_actions(fqe.choices[fqe.replay.steps()]).numpy()
    if data.task.actions.kind == "discrete":
        likelihoods = np.where(chosen == data.actions, 0, -np.inf)
    else:
        # Scott's rule.
        widths = data.actions.std(0, dtype=np.float64) * data.episodes ** (-1 / (chosen.shape[1] + 4))
        gaps, widths = (chosen - data.actions)[:, widths > 0], widths[widths > 0]
        likelihoods = -(0.5 * np.square(gaps / widths) + np.log(widths * np.sqrt(2 * np.pi))).sum(1)
    return likelihoods - np.log(data.action_probs, dtype=np.float64)
