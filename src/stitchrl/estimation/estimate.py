"""Is a policy better than the one that wrote the log?"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from stitchrl.data.audit.audit import check
from stitchrl.data.dataset import Dataset
from stitchrl.device import memory_errors, seeded
from stitchrl.errors import StitchError, check_at_least
from stitchrl.estimation.candidates import Candidate, Runs, candidates
from stitchrl.estimation.episodes import choose_trips, open_log, seen_steps
from stitchrl.estimation.results import Estimate, PolicyEstimate, SelfCheck, Witness
from stitchrl.estimation.settings import EstimateSettings, check_settings
from stitchrl.estimation.verdict import judge, model_passes
from stitchrl.estimation.witnesses import Baseline, Testimony, Witnesses
from stitchrl.models.behaviour import usable_probabilities
from stitchrl.models.units import CPU, refuse_unfit, scaled_replay
from stitchrl.policy.translation import Translation


def estimate(
    policies: Runs,
    data: Any = None,
    *,
    checkpoints: bool = False,
    task: str | None = None,
    seed: int = 0,
    quiet: bool = False,
    **settings: Any,
) -> Estimate:
    """Compare policies with the logger on episodes that they have not seen, without a simulator.

    Args:
        policies: Policies or runs' folders: one, a list, or a dict by name.
        data: A dataset, or anything that `load` opens. By default, the log that the runs remember.
        checkpoints: Also rank the earlier policies that each run kept.
        task: The task to judge, of a multi-task run.
        seed: Equal seeds give equal estimates.
        quiet: Show no progress.
        settings: The estimator's settings, such as `discount`.
    """
    return estimate_open(candidates(policies, task, checkpoints), data, settings, seed, quiet, checkpoints)


@memory_errors()
def estimate_open(
    runs: dict[str, Candidate],
    data: Any,
    settings: dict[str, Any],
    seed: int,
    quiet: bool,
    checkpoints: bool = False,
) -> Estimate:
    """`estimate`, for policies that are already open."""
    resolved = check_settings(settings)
    check_at_least(0, seed=seed)
    log = open_log({name: run.log for name, run in runs.items()}, data)
    found = Hearing(runs, log, resolved, seed, quiet).estimate(runs)
    found.notes.extend(
        f"{name} is unfinished: {origin.steps:,} of {origin.planned_steps:,} updates."
        for name, run in runs.items()
        if (origin := run.policy.origin).steps < origin.planned_steps and not checkpoints
    )
    return found


def allowance(policies: int) -> float:
    """How much wider each interval must be for all of them to hold at once, by Šidák's rule."""
    return float(ndtri(0.975 ** (1 / policies)) / ndtri(0.975))


class Hearing:
    """The witnesses, fitted for the episodes that these policies have not seen."""

    def __init__(
        self, runs: dict[str, Candidate], log: Dataset, settings: EstimateSettings, seed: int, quiet: bool
    ) -> None:
        refuse_unfit(log, "estimate")
        check(log)
        self.log, self.settings, self.seed = log, settings, seed
        seen = [self.seen(name, run) for name, run in runs.items()]
        with seeded(seed, CPU):
            replay = scaled_replay(log)
            self.trips, self.stretch = choose_trips(log, replay, seen, settings.members, settings.stretch)
            if self.trips.members < 3:
                raise StitchError(
                    "Fewer than 3 episodes cannot show how much returns vary. Give a longer log."
                )
            settings = settings.model_copy(update={"members": self.trips.members})
            self.witnesses = Witnesses(log, replay, self.trips, self.stretch, settings, quiet)
        self.judged = np.searchsorted(replay.steps().numpy(), self.trips.steps()[0].numpy())

    def seen(self, name: str, run: Candidate) -> NDArray[np.bool_]:
        with _fitting(name):
            return seen_steps(run, self.log, Translation(run.policy.task, self.log.task))

    def hear(self, name: str, run: Candidate) -> Testimony:
        with (
            seeded(self.seed + 1, CPU),
            _fitting(name),
        ):  # afresh, so that it does not depend on the runs before it
            return self.witnesses.hear(run.policy, self.seed)

    def estimate(self, runs: dict[str, Candidate]) -> Estimate:
        baseline, notes = self.witnesses.baseline, []
        widening = allowance(sum(run.policy.origin.chosen_among for run in runs.values()))
        found = [
            _estimated(
                name,
                run,
                self.hear(name, run),
                baseline,
                not self.seen(name, run)[self.judged].any(),
                widening,
            )
            for name, run in runs.items()
        ]
        if self.log.action_probs is not None and not usable_probabilities(self.log):
            notes.append(
                "The action probabilities are not used, because some are not above 0, or are above 1."
            )
        return Estimate(
            discount=self.settings.discount,
            horizon=baseline.horizon,
            stretch=self.stretch,
            logged_value=baseline.value.value,
            logged_interval=baseline.value.interval,
            self_check=SelfCheck(
                known=baseline.value.value,
                predicted=baseline.value.value + baseline.replayed.gain.value,
                converged=baseline.converged,
                passed=model_passes(baseline),
            ),
            episodes=baseline.episodes,
            steps=self.witnesses.judged.steps,
            held_out=all(policy.held_out for policy in found),
            notes=notes,
            policies=sorted(found, key=lambda policy: (policy.verdict != "better", -policy.value)),
        )


@contextmanager
def _fitting(name: str) -> Iterator[None]:
    try:
        yield
    except StitchError as error:
        raise StitchError(f"{name} does not fit this log. {error}") from error


def _estimated(
    name: str, run: Candidate, heard: Testimony, baseline: Baseline, unseen: bool, widening: float
) -> PolicyEstimate:
    ruling, logged, imagined = judge(heard, baseline, unseen, widening), baseline.value, heard.imagined
    gain, radius = ruling.gain, logged.high - logged.value
    value = logged.value + gain.value
    below, above = (math.hypot(end - gain.value, radius) for end in gain.interval)
    return PolicyEstimate(
        run=name,
        algo=run.policy.origin.algo,
        value=value,
        value_interval=ruling.interval and (value - below, value + above),
        gain=gain.value,
        gain_interval=ruling.interval,
        verdict=ruling.verdict,
        reason=ruling.reason,
        held_out=unseen,
        imagined=Witness(imagined.gain.value, imagined.gain.interval, ruling.model_trusted),
        fitted_q=Witness(heard.fitted.value, heard.fitted.interval, ruling.fqe_trusted),
        unsupported=heard.untried,
        leaving=max(imagined.leaving),
        converged=heard.converged,
        backups=baseline.horizon,
        importance=heard.importance,
    )
