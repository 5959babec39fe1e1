"""Is a policy better than the one that wrote the log?"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import stdtrit
from torch import Tensor

from stitchrl.data.audit.audit import check
from stitchrl.data.dataset import Dataset
from stitchrl.device import seeded
from stitchrl.errors import StitchError
from stitchrl.estimation.candidates import Candidate, Runs, candidates
from stitchrl.estimation.episodes import in_stretches, open_log, unseen_part
from stitchrl.estimation.fqe import FQE, Evidence, FQESettings
from stitchrl.estimation.importance import reweigh, usable_probabilities
from stitchrl.estimation.results import Estimate, Findings, Importance, Interval, PolicyEstimate, SelfCheck
from stitchrl.estimation.shadow import shadow, with_actions_of
from stitchrl.estimation.support import Behaviour
from stitchrl.estimation.verdict import judge
from stitchrl.nets.transformer import TransformerConfig
from stitchrl.policy.policy import Policy
from stitchrl.policy.scaling import Scaling
from stitchrl.settings import parse
from stitchrl.training.loop import Loop
from stitchrl.training.replay import Replay
from stitchrl.training.returns import fold_ahead

CPU = torch.device("cpu")
ROUNDING = 1e-6  # a relative gain this small is float32's, not the policy's
LARGEST_MISS = 0.25  # of the self-check, as a share of the returns' spread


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
    """Compare policies with the logger by fitted Q evaluation, without a simulator.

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


def estimate_open(
    runs: dict[str, Candidate],
    data: Any,
    settings: dict[str, Any],
    seed: int,
    quiet: bool,
    checkpoints: bool = False,
) -> Estimate:
    """`estimate`, for policies that are already open."""
    resolved = parse(FQESettings, settings, "estimate")
    whole = open_log({name: run.log for name, run in runs.items()}, data)
    _refuse_unfit(whole, resolved.discount)
    log, notes = unseen_part(whole, [run.log for run in runs.values()])
    held_out = log is not whole
    log, more_notes = in_stretches(replace(log, life_lost=None))
    notes += more_notes
    if log.episodes < 2:
        raise StitchError("One short episode cannot show how much returns vary. Give a longer log.")
    if log.action_probs is not None and not usable_probabilities(log):
        notes.append("The action probabilities are not used, because some are not above 0, or are above 1.")

    for name, run in runs.items():
        try:
            log = with_actions_of(log, run.policy)
        except StitchError as error:
            raise StitchError(f"{name} does not fit this log. {error}") from error
        if (origin := run.policy.origin).steps < origin.planned_steps and not checkpoints:
            notes.append(f"{name} is unfinished: {origin.steps:,} of {origin.planned_steps:,} updates.")

    with seeded(seed, CPU):
        baseline = Baseline(log, resolved, quiet)
    estimates = []
    for name, run in runs.items():
        with seeded(seed + 1, CPU):  # afresh, so that no estimate depends on the runs before it
            found = baseline.measure(name, run.policy, seed)
        verdict, reason = judge(found, baseline.check, log.episodes)
        algo = run.policy.origin.algo
        estimates.append(PolicyEstimate(**vars(found), run=name, algo=algo, verdict=verdict, reason=reason))
    if any(policy.verdict == "better" for policy in estimates):
        notes += _short_sight(log, resolved.discount)
    return Estimate(
        discount=resolved.discount,
        logged_value=baseline.possible(baseline.values.mean()),
        logged_interval=interval(baseline.values),
        self_check=baseline.check,
        episodes=log.episodes,
        steps=log.steps,
        held_out=held_out,
        notes=notes,
        policies=sorted(estimates, key=lambda policy: -policy.value),
    )


def _refuse_unfit(data: Dataset, discount: float) -> None:
    if data.task.has_images:
        raise StitchError("estimate needs observations that are vectors, and this log's are images.")
    if not data.sequential:
        raise StitchError(
            "This log's rows are shuffled transitions, so it has no first states to start from and no known return "
            "to check against. Give whole episodes."
        )
    if discount == 1 and not data.terminated.all():
        raise StitchError("With discount=1, an episode that was cut off has no finite value. Set it below 1.")
    check(data)


def _short_sight(data: Dataset, discount: float) -> list[str]:
    length = data.lengths.mean()
    if not data.terminated.any() or length * (1 - discount) <= 1:
        return []
    return [
        f"The discount weighs about the first {1 / (1 - discount):,.0f} steps, and episodes last {length:,.0f}. A "
        "policy that gains early and fails later can be better by this measure, yet earn less in all. If the total "
        "is what counts, raise --discount."
    ]


class Baseline:
    """The logger, measured once, in the same way as each policy that is then set against it."""

    def __init__(self, data: Dataset, settings: FQESettings, quiet: bool) -> None:
        self.data, self.quiet = data, quiet
        scaling = Scaling(data.task)
        scaling.fit(data.observations, 1.0)
        replay = Replay(data, scaling, CPU)
        replay.sample(1)  # refuses a log with too few steps to back up
        self.evidence = evidence = Evidence(replay, settings)
        self.behaviour = Behaviour(evidence)
        Loop(quiet=quiet).fit("the logger's habits", self.behaviour)
        logger = FQE(evidence, self.behaviour.logged_choices(evidence.last + 1), remembers=True)
        self.values, _, converged = logger.converge("the logger", quiet)

        # What a cut-off episode would have earned later is not known, so it is taken out of the prediction.
        first, last, discount = evidence.first, evidence.last, settings.discount
        ends = torch.where(
            torch.isin(last, replay.transitions),
            discount * replay.continues[last] * logger.values(last + 1),
            logger.values(last) - replay.rewards[last],
        )
        self.tails = evidence.mean(discount ** (last - first).double() * ends)
        earned = fold_ahead(replay, replay.rewards.double(), torch.add, discount)[first]
        self.known = evidence.mean(earned)
        self.miss = (self.values - self.tails - self.known).mean().item()
        known = earned.mean().item()
        self.check = SelfCheck(
            known, known + self.miss, converged, abs(self.miss) <= LARGEST_MISS * evidence.spread
        )

    def measure(self, name: str, policy: Policy, seed: int) -> Findings:
        try:
            actions = shadow(policy, self.data, partial(policy.start, seed=seed))
        except StitchError as error:
            raise StitchError(f"{name} does not fit this log. {error}") from error
        choices = self.evidence.replay.scaling.actions(actions)
        fqe = FQE(self.evidence, choices, remembers=isinstance(policy.actor.config, TransformerConfig))
        values, backups, converged = fqe.converge(name, self.quiet)
        value, logged = self.possible(values.mean()), self.possible(self.values.mean())
        # A gain must hold against the logger's known return as well as against its estimate.
        low, high = interval(values - self.values, around=value - logged)
        rounding = ROUNDING * abs(logged)
        low, high = low + min(self.miss, -rounding), high + max(self.miss, rounding)
        return Findings(
            value=value,
            value_interval=interval(values, around=value),
            gain=value - logged,
            gain_interval=(low, high),
            converged=converged,
            backups=backups,
            unsupported=self.behaviour.unsupported(choices),
            importance=self._importance(fqe) if usable_probabilities(self.data) else None,
        )

    def possible(self, value: Tensor) -> float:
        """No value lies beyond what the best or the worst logged reward would give at every step."""
        return value.clamp(*self.evidence.bounds).item()

    def _importance(self, fqe: FQE) -> Importance:
        sampled, robust, effective = reweigh(self.data, fqe)
        return Importance(
            weighted=float(sampled.mean()) if effective else None,
            doubly_robust=float(robust.mean()),
            doubly_robust_gain_interval=interval(robust - (self.known + self.tails).numpy()),
            effective_episodes=effective,
        )


def interval(members: ArrayLike, around: float | None = None) -> Interval:
    """95%, from the members' spread. Each is a refit on a resample, so the spread is not divided by their number."""
    values = np.asarray(members)
    middle = values.mean() if around is None else around
    radius = stdtrit(len(values) - 1, 0.975) * values.std(ddof=1)
    return float(middle - radius), float(middle + radius)
