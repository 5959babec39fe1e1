"""Gathering the evidence about the runs of one log. What cannot be had becomes a note on the page."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError
from scipy.stats import t, ttest_ind_from_stats

from stitchrl.console import stderr
from stitchrl.data.audit.audit import Audit, inspect
from stitchrl.data.dataset import Dataset
from stitchrl.envs.simulators import is_driving
from stitchrl.errors import StitchError
from stitchrl.estimation.candidates import Candidate
from stitchrl.estimation.episodes import open_log
from stitchrl.estimation.estimate import estimate_open
from stitchrl.estimation.results import Estimate, Interval, PolicyEstimate, Verdict
from stitchrl.evaluation.evaluate import Evaluation, evaluate
from stitchrl.reporting import decisions
from stitchrl.reporting.runs import ReportedRun
from stitchrl.runs.logs import return_deviation

SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class ReportOptions:
    """`report`'s options."""

    data: Dataset | None
    env: str | None
    episodes: int
    estimate: bool
    clip: bool | None
    seed: int
    quiet: bool
    settings: dict[str, Any]


@dataclass
class Result:
    subject: ReportedRun
    estimate: PolicyEstimate | None = None
    score: Evaluation | None = None
    simulated: Verdict | None = None  # the score against the log's returns
    traces: list[decisions.Trace] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict | None:
        """A simulator measures what an estimate can only infer, so it goes first."""
        return self.simulated or (self.estimate.verdict if self.estimate else None)


class Comparison:
    """The runs of one log, the best first."""

    def __init__(self, subjects: list[ReportedRun], wishes: ReportOptions) -> None:
        self.results, self.wishes, self.notes = [Result(subject) for subject in subjects], wishes, list[str]()
        self.data = wishes.data
        self.estimate: Estimate | None = None
        self.clip: bytes | None = None
        if self.data is None:
            with self._optional("There is no estimate from the log."):
                self.data = open_log({subject.name: subject.log for subject in subjects})
        self.fingerprint = self.data.fingerprint if self.data else subjects[0].fingerprint
        self._describe_log(subjects[0])
        if self.data and wishes.estimate:
            with self._optional("There is no estimate from the log."):
                self._estimate(self.data)
        for result in self.results:
            self._watch(result)
        self.results.sort(key=self._rank, reverse=True)
        self._film(self.results[0])

    def _describe_log(self, first: ReportedRun) -> None:
        self.audit: Audit | None = None
        self.logged_return, self.deviation = first.policy.origin.logged_return, 0.0
        self.logged_interval: Interval | None = None
        if self.data:
            self.audit, self.deviation = inspect(self.data), return_deviation(self.data)
        elif first.log:
            try:
                self.audit = TypeAdapter(Audit).validate_python(first.log.audit)
                self.deviation = first.log.return_deviation
            except ValidationError:
                self.notes.append(f"The audit that {first.name} stored cannot be read.")
        if self.audit:
            self.logged_return = self.audit.mean_return
            if (count := self.audit.episodes) > 1:
                radius = t.ppf(1 - SIGNIFICANCE / 2, count - 1) * self.deviation / math.sqrt(count)
                self.logged_interval = (self.logged_return - radius, self.logged_return + radius)

    def _estimate(self, data: Dataset) -> None:
        wishes, subjects = self.wishes, [result.subject for result in self.results]
        runs = {subject.name: Candidate(subject.policy, subject.log) for subject in subjects}
        self.estimate = estimate_open(runs, data, wishes.settings, wishes.seed, wishes.quiet)
        self.notes += self.estimate.notes
        found = {policy.run: policy for policy in self.estimate.policies}
        for result in self.results:
            result.estimate = found[result.subject.name]

    def _watch(self, result: Result) -> None:
        wishes, policy = self.wishes, result.subject.policy
        if wishes.episodes and (wishes.env or policy.task.environment):
            with self._optional("There are no scores from a simulator.", needed=wishes.env is not None):
                result.score = evaluate(
                    policy, wishes.env, wishes.episodes, seed=wishes.seed, quiet=wishes.quiet
                )
                result.simulated = self._against_log(result.score)
        if decisions.has_notes(policy):
            with self._optional(f"The decisions of {result.subject.name} are not shown."):
                if result.score:
                    result.traces = decisions.in_simulator(policy, wishes.env, wishes.episodes)
                elif self.data and not policy.task.has_images:
                    result.traces = decisions.along_log(policy, self.data)

    def _against_log(self, score: Evaluation) -> Verdict | None:
        """Welch's test. A log of another simulator, or of loose transitions, has no returns to compare with."""
        audit, count = self.audit, len(score.returns)
        if not (audit and audit.sequential) or audit.environment not in (None, score.env):
            return None
        if min(count, audit.episodes) < 2:
            return "inconclusive"
        ours = (score.mean_return, np.std(score.returns, ddof=1), count)
        with np.errstate(all="ignore"):
            test = ttest_ind_from_stats(*ours, audit.mean_return, self.deviation, audit.episodes, False)
        if not test.pvalue < SIGNIFICANCE or math.isclose(score.mean_return, audit.mean_return, rel_tol=1e-6):
            return "inconclusive"
        return "better" if score.mean_return > audit.mean_return else "worse"

    def _rank(self, result: Result) -> tuple[float, ...]:
        score = result.score.mean_return if result.score else -math.inf
        return result.verdict == "better", score, result.estimate.value if result.estimate else -math.inf

    def _film(self, best: Result) -> None:
        wishes = self.wishes
        if best.score and (is_driving(best.score.env or "") if wishes.clip is None else wishes.clip):
            with (
                self._optional("There is no clip.", needed=bool(wishes.clip)),
                TemporaryDirectory() as scratch,
            ):
                file = Path(scratch, "clip.mp4")
                evaluate(best.subject.policy, wishes.env, 1, seed=wishes.seed, video=file, quiet=True)
                self.clip = file.read_bytes()

    @contextmanager
    def _optional(self, lack: str, needed: bool = False) -> Iterator[None]:
        try:
            yield
        except StitchError as error:
            if needed:
                raise
            if (note := f"{lack} {error}") not in self.notes:
                self.notes.append(note)
                stderr.print(note, style="yellow")
