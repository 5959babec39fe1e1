"""Scoring one variant of a run: in its simulator, or without one, by `estimate` on held-out episodes."""

import math
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from stitchrl.data.dataset import Dataset
from stitchrl.envs.simulators import is_driving
from stitchrl.errors import StitchError
from stitchrl.estimation.estimate import estimate
from stitchrl.estimation.settings import check_settings
from stitchrl.evaluation.evaluate import evaluate
from stitchrl.policy.policy import load_policy
from stitchrl.spaces import Record

SEEN = "Warning: Too few episodes were held out, so the gain is judged on those that were trained on."


class Score(Record):
    returns: list[float] = []
    driving: dict[str, float] = {}
    gain: float | None = None
    verdict: str | None = None
    warnings: list[str] = []

    @property
    def mean_return(self) -> float | None:
        return fmean(self.returns) if self.returns else None


class Playing(NamedTuple):
    task: str | None
    acting: dict[str, Any]
    episodes: int
    max_steps: int | None
    simulators: str  # a digest

    def score(self, folder: Path, data: Dataset, seed: int) -> Score:
        assert data.task.environment
        played = evaluate(
            load_policy(folder, self.task, **self.acting),
            episodes=self.episodes,
            seed=seed,
            max_steps=self.max_steps,
            # The default follows the machine's cores, and with it the batches of episodes.
            workers=int(is_driving(data.task.environment.id)),
            quiet=True,
        )
        if not math.isfinite(played.mean_return):
            raise StitchError(f"The simulator gave a mean return of {played.mean_return}.")
        driving = {name: metric.mean for name, metric in played.driving.items()}
        return Score(returns=played.returns, driving=driving)


class Estimating(NamedTuple):
    task: str | None
    acting: dict[str, Any]
    settings: dict[str, Any]  # the estimator's

    def score(self, folder: Path, data: Dataset, seed: int) -> Score:
        run = load_policy(folder, self.task, **self.acting) if self.acting else folder
        task = None if self.acting else self.task
        estimated = estimate(run, data, task=task, seed=seed, quiet=True, **self.settings)
        [found] = estimated.policies
        if not math.isfinite(found.gain):
            raise StitchError(f"The estimate gave a gain of {found.gain}.")
        return Score(gain=found.gain, verdict=found.verdict, warnings=[] if estimated.held_out else [SEEN])


type Scoring = Playing | Estimating


def check_estimator(settings: dict[str, Any]) -> None:
    check_settings(settings)
