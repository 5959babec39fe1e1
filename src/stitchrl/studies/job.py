"""One run's work, wherever it is done: train if need be, then score each variant that has no score yet."""

import io
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import gymnasium
import torch
from gymnasium.envs.registration import EnvSpec
from pydantic import ValidationError
from rich.text import Text

from stitchrl.catalogue import Algorithm
from stitchrl.console import stderr
from stitchrl.data.audit.audit import check
from stitchrl.envs.simulators import register
from stitchrl.errors import StitchError
from stitchrl.files import atomic
from stitchrl.policy.policy import POLICY_FILE
from stitchrl.runs.folder import RUN_FILE
from stitchrl.selection.train import train
from stitchrl.spaces import Record
from stitchrl.studies.code import digest, package_digest
from stitchrl.studies.logs import StudyLog, Tasks
from stitchrl.studies.scoring import Score, Scoring

NOTES = "study"  # the folder, inside a run's, for what a study adds
_PROGRESS = Path(NOTES, "clock.json")
TICK = 2.0  # seconds between notes of the training time


class Progress(Record):
    """Of a run's training, over all attempts."""

    seconds: float = 0.0
    finished: bool = False
    warnings: list[str] = []


@dataclass(frozen=True)
class Job:
    """All that a worker is told. It names no path on the driver."""

    algorithm: Algorithm  # unpickling it imports, and so registers, a method from outside the package
    options: dict[str, Any]  # of `train`
    simulators: list[EnvSpec]
    scorings: list[Scoring] = field(default_factory=list)
    package: str = field(default_factory=package_digest)

    def register_simulators(self) -> None:
        for simulator in self.simulators:
            register(simulator.id)
            gymnasium.registry[simulator.id] = simulator


@dataclass(frozen=True, eq=False)
class Run:
    title: str
    folder: Path
    log: StudyLog
    job: Job

    @property
    def finished(self) -> bool:
        return all(read_score(self.folder, scoring) for scoring in self.job.scorings)


class JobOutcome(NamedTuple):
    run: Run
    errors: list[str]
    died: bool = False  # the worker did, so another attempt may succeed


class Scheduler(Protocol):
    def submit(self, run: Run) -> None: ...
    def wait(self) -> JobOutcome: ...
    def close(self) -> None: ...


def work(job: Job, tasks: Tasks, folder: Path, errors: list[str]) -> None:
    """In a worker's process. What goes wrong is added to `errors`."""
    torch.set_num_threads(1)  # sums depend on the number of threads
    with noting(errors):
        if package_digest() != job.package:
            raise StitchError(
                "Its worker has other code than the study began with. Give every node the same stitchrl, "
                "PyTorch, NumPy and Gymnasium, and run the study again."
            )
        job.register_simulators()
        with _caught_warnings(tasks) as warned:
            if not (read_progress(folder).finished and (folder / POLICY_FILE).exists()):
                with _noting_progress(folder, warned):
                    train(tasks.get(None, tasks), job.algorithm.name, out=folder, quiet=True, **job.options)
            for scoring in job.scorings:
                if not read_score(folder, scoring):
                    with noting(errors):
                        earlier = len(warned())
                        score = scoring.score(folder, tasks[scoring.task], job.options["seed"])
                        score = score.model_copy(update={"warnings": score.warnings + warned()[earlier:]})
                        _write_note(score, _score_file(folder, scoring))


@contextmanager
def noting(errors: list[str]) -> Iterator[None]:
    try:
        yield
    except (StitchError, OSError) as error:
        errors.append(str(error))
    except Exception:
        errors.append(traceback.format_exc().strip())


@contextmanager
def _caught_warnings(tasks: Tasks) -> Iterator[Callable[[], list[str]]]:
    """Yield a function that gives the warnings printed so far, but for the audit's, which the driver has shown."""

    def lines() -> list[str]:
        return [
            line for line in Text.from_ansi(said.getvalue()).plain.splitlines() if line.startswith("Warning")
        ]

    stderr.quiet, stderr.file = False, (said := io.StringIO())  # a worker's console is its own
    for data in tasks.values():
        check(data)
    audit = set(lines())
    yield lambda: [line for line in lines() if line not in audit]


@contextmanager
def _noting_progress(folder: Path, warned: Callable[[], list[str]]) -> Iterator[None]:
    """Note the time and the warnings as they come, so that a killed attempt's count too."""
    before, began, over = read_progress(folder), time.monotonic(), threading.Event()

    def note(finished: bool) -> None:
        if (folder / RUN_FILE).exists():  # until then, `train` wants an empty folder
            seconds, warnings = (
                before.seconds + time.monotonic() - began,
                dict.fromkeys(before.warnings + warned()),
            )
            _write_note(
                Progress(seconds=seconds, finished=finished, warnings=list(warnings)), folder / _PROGRESS
            )

    def tick() -> None:
        while not over.wait(TICK):
            note(False)

    (ticker := threading.Thread(target=tick, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        ticker.join()
    note(True)


def read_progress(folder: Path) -> Progress:
    return _read_note(Progress, folder / _PROGRESS) or Progress()


def read_score(folder: Path, scoring: Scoring) -> Score | None:
    return _read_note(Score, _score_file(folder, scoring))


def _score_file(folder: Path, scoring: Scoring) -> Path:
    return folder / NOTES / f"score-{digest(*scoring)}.json"


def _read_note[R: Record](kind: type[R], path: Path) -> R | None:
    """None if it is missing or damaged: its work is then done again."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except FileNotFoundError, NotADirectoryError, ValidationError:
        return None


def _write_note(note: Record, path: Path) -> None:
    with atomic(path) as partial:
        partial.write_bytes(note.model_dump_json().encode() + b"\n")
