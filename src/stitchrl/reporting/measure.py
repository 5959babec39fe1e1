"""Measuring the runs of one log. What cannot be had becomes a note on the page."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import TypeAdapter, ValidationError
from scipy.stats import t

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
from stitchrl.reporting.notes import Notes
from stitchrl.reporting.played import SIGNIFICANCE, Match, match_log, match_record
from stitchrl.reporting.runs import ReportedRun
from stitchrl.runs.logs import return_deviation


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
class MeasuredRun:
    run: ReportedRun
    estimate: PolicyEstimate | None = None
    score: Evaluation | None = None
    match: Match | None = None  # the score against the log's returns
    traces: list[decisions.Trace] = field(default_factory=list)

    @property
    def simulated(self) -> Verdict | None:
        return self.match.verdict if self.match else None

    @property
    def verdict(self) -> Verdict | None:
        """A simulator measures what an estimate can only infer, so it goes first."""
        return self.simulated or (self.estimate.verdict if self.estimate else None)


class Comparison:
    """The runs of one log, the best first."""

    def __init__(self, runs: list[ReportedRun], options: ReportOptions) -> None:
        self.results, self.options, self.notes = [MeasuredRun(run) for run in runs], options, Notes()
        self.data = options.data
        self.estimate: Estimate | None = None
        self.clip: bytes | None = None
        if self.data is None:
            with self._optional(_unread_log(runs[0])):
                self.data = open_log({run.name: run.log for run in runs})
        self.fingerprint = self.data.fingerprint if self.data else runs[0].fingerprint
        self._describe_log(runs[0])
        if self.data and options.estimate:
            with self._optional("There is no estimate from the log."):
                self._estimate(self.data)
        for result in self.results:
            self._watch(result)
        self.results.sort(key=self._rank, reverse=True)
        self._film(self.results[0])

    def _describe_log(self, first: ReportedRun) -> None:
        self.audit: Audit | None = None
        self.logged_return: float | None = first.policy.origin.logged_return
        self.logged_interval: Interval | None = None
        if self.data:
            self.audit, deviation = inspect(self.data).anonymous(), return_deviation(self.data)
        elif first.log:
            try:
                self.audit = TypeAdapter(Audit).validate_python(first.log.audit).anonymous()
                deviation = first.log.return_deviation
            except ValidationError:
                self.notes.add(f"The audit that {first.name} stored cannot be read.")
        if self.audit:
            self.logged_return = self.audit.returns.mean if self.audit.sequential else None
            if self.logged_return is not None and (count := self.audit.episodes) > 1:
                radius = t.ppf(1 - SIGNIFICANCE / 2, count - 1) * deviation / math.sqrt(count)
                self.logged_interval = (self.logged_return - radius, self.logged_return + radius)

    def _estimate(self, data: Dataset) -> None:
        options = self.options
        runs = {result.run.name: Candidate(result.run.policy, result.run.log) for result in self.results}
        self.estimate = estimate_open(runs, data, options.settings, options.seed, options.quiet)
        for note in self.estimate.notes:
            self.notes.add(note)
        found = {policy.run: policy for policy in self.estimate.policies}
        for result in self.results:
            result.estimate = found[result.run.name]

    def _watch(self, result: MeasuredRun) -> None:
        options, policy = self.options, result.run.policy
        if options.episodes and (options.env or policy.task.environment):
            with self._optional("There are no scores from a simulator.", needed=options.env is not None):
                result.score = evaluate(
                    policy, options.env, options.episodes, seed=options.seed, quiet=options.quiet
                )
                result.match = self._against_log(result.score, result.run)
        if decisions.has_notes(policy):
            with self._optional(f"The decisions of {result.run.name} are not shown."):
                if result.score:
                    result.traces = decisions.in_simulator(policy, options.env, options.episodes)
                elif self.data and not policy.task.has_images:
                    result.traces = decisions.along_log(policy, self.data)

    def _against_log(self, score: Evaluation, run: ReportedRun) -> Match | None:
        """A log of another simulator, or of loose transitions, has no returns to compare with."""
        audit = self.audit
        if not (audit and audit.sequential) or audit.environment not in (None, score.env):
            return None
        if self.data:
            return match_log(score, self.data)
        if not (match := match_record(score, run.log, audit) if run.log else None):
            self.notes.add(
                "The played and the logged episodes were cut off at different lengths. To compare their returns, "
                "give the log with --data."
            )
        return match

    def _rank(self, result: MeasuredRun) -> tuple[float, ...]:
        score = result.score.mean_return if result.score else -math.inf
        return result.verdict == "better", score, result.estimate.value if result.estimate else -math.inf

    def _film(self, best: MeasuredRun) -> None:
        options = self.options
        if best.score and (is_driving(best.score.env or "") if options.clip is None else options.clip):
            with (
                self._optional("There is no clip.", needed=bool(options.clip)),
                TemporaryDirectory() as scratch,
            ):
                file = Path(scratch, "clip.mp4")
                evaluate(best.run.policy, options.env, 1, seed=options.seed, video=file, quiet=True)
                self.clip = file.read_bytes()

    @contextmanager
    def _optional(self, lack: str, needed: bool = False) -> Iterator[None]:
        try:
            yield
        except StitchError as error:
            if needed:
                raise
            self.notes.add(lack, error)


def _unread_log(run: ReportedRun) -> str:
    if not (run.log and run.log.source.names):
        return f"There is no estimate, because {run.name} does not remember where its log is. Give it with --data."
    name = PureWindowsPath(run.log.source.names[0]).name
    return (
        f"There is no estimate, because {name} has moved, has changed or needs options. Give it with --data."
    )
