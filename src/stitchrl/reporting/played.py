"""Played episodes against logged ones.

A return grows with the length of its recording, so each side is first cut off as the other was.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.stats import ttest_ind_from_stats

from stitchrl.data.audit.audit import Audit
from stitchrl.data.dataset import Dataset
from stitchrl.estimation.results import Verdict
from stitchrl.evaluation.evaluate import Evaluation
from stitchrl.runs.cutoffs import cut_returns, cutoff_rates
from stitchrl.runs.logs import LogRecord

SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Sample:
    """Of returns."""

    mean: float
    deviation: float
    count: int

    @classmethod
    def of(cls, returns: NDArray[np.float64]) -> Self:
        return cls(float(returns.mean()), float(returns.std(ddof=min(1, len(returns) - 1))), len(returns))


@dataclass(frozen=True)
class Match:
    played: Sample
    logged: Sample
    cut: bool  # whether cutting changed either mean by enough to tell the reader

    @property
    def verdict(self) -> Verdict:
        """By Welch's test."""
        ours, theirs = self.played, self.logged
        if min(ours.count, theirs.count) < 2 or math.isclose(ours.mean, theirs.mean, rel_tol=1e-6):
            return "inconclusive"
        with np.errstate(all="ignore"):
            test = ttest_ind_from_stats(
                ours.mean, ours.deviation, ours.count, theirs.mean, theirs.deviation, theirs.count, False
            )
        if not test.pvalue < SIGNIFICANCE:
            return "inconclusive"
        return "better" if ours.mean > theirs.mean else "worse"


def match_log(score: Evaluation, data: Dataset) -> Match:
    kept = cut_returns(data.rewards, data.lengths, cutoff_rates(score.lengths, score.terminated))
    logged = Sample.of(kept if data.earlier_rewards is None else kept + data.earlier_rewards)
    return _match(score, cutoff_rates(data.lengths, data.terminated), logged, float(data.returns.mean()))


def match_record(score: Evaluation, record: LogRecord, audit: Audit) -> Match | None:
    """Without the log's rewards. None where they would be needed."""
    if min(cutoff_rates(score.lengths, score.terminated), default=math.inf) < audit.lengths.max:
        return None
    if record.cutoffs is None and audit.truncated and max(score.lengths) > audit.lengths.min:
        return None
    logged = Sample(audit.returns.mean, record.return_deviation, audit.episodes)
    return _match(score, record.cutoffs or {}, logged, logged.mean)


def _match(score: Evaluation, cutoffs: Mapping[int, float], logged: Sample, whole_logged: float) -> Match:
    played = Sample.of(cut_returns(np.concatenate(score.rewards), score.lengths, cutoffs))
    same = np.allclose([played.mean, logged.mean], [score.mean_return, whole_logged], rtol=0.01)
    return Match(played, logged, cut=not same)
