"""One run's work, wherever it is done: train if need be, then score each variant that has no score yet."""

import math
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import gymnasium
import torch
from gymnasium.envs.registration import EnvSpec
from pydantic import ValidationError

from stitchrl.console import stderr
from stitchrl.envs.simulators import is_driving, register
from stitchrl.errors import StitchError
from stitchrl.evaluation.evaluate import evaluate
from stitchrl.files import atomic
from stitchrl.policy.policy import POLICY_FILE, load_policy
from stitchrl.runs.folder import RUN_FILE
from stitchrl.runs.train import train
from stitchrl.spaces import Record
from stitchrl.studies.logs import StudyLog, Tasks, digest
from stitchrl.training.registry import Algorithm

NOTES = "study"  # the folder, inside a run's, for what a study adds
TICK = 2.0  # seconds between notes of the training time


class Clock(Record):
    seconds: float = 0.0  # over all attempts
    finished: bool = False


class Score(Record):
    returns: list[float]
    driving: dict[str, float]


class Scoring(NamedTuple):
    task: str
    acting: dict[str, Any]
    episodes: int
    max_steps: int | None

    def file(self, folder: Path) -> Path:
        return folder / NOTES / f"score-{digest(*self)}.json"


@dataclass(frozen=True)
class Job:
    """All that a worker is told. It names no path on the driver."""

    algorithm: Algorithm  # unpickling it imports, and so registers, a method from outside the package
    options: dict[str, Any]  # of `train`
    simulators: list[EnvSpec]
    scorings: list[Scoring] = field(default_factory=list)

    def register_simulators(self) -> None:
        for simulator in self.simulators:
            if not register(simulator.id):
                gymnasium.registry[simulator.id] = simulator


@dataclass(frozen=True, eq=False)
class Run:
    title: str
    folder: Path
    log: StudyLog
    job: Job

    @property
    def finished(self) -> bool:
        return all(read_note(Score, scoring.file(self.folder)) for scoring in self.job.scorings)


class Outcome(NamedTuple):
    run: Run
    errors: list[str]
    died: bool = False  # the worker did, so another attempt may succeed


class Scheduler(Protocol):
    def submit(self, run: Run) -> None: ...
    def wait(self) -> Outcome: ...
    def close(self) -> None: ...


def work(job: Job, tasks: Tasks, folder: Path, errors: list[str]) -> None:
    """In a worker's process. What goes wrong is added to `errors`."""
    torch.set_num_threads(1)  # sums depend on the number of threads
    stderr.quiet = True  # the driver has shown the audit
    with noting(errors):
        job.register_simulators()
        if not (read_clock(folder).finished and (folder / POLICY_FILE).exists()):
            with _timed(folder):
                data = tasks.get("", tasks)
                train(data, job.algorithm.name, out=folder, quiet=True, **job.options)
        for scoring in job.scorings:
            if not read_note(Score, scoring.file(folder)):
                with noting(errors):
                    _write_note(_score(folder, scoring, job.options["seed"]), scoring.file(folder))


@contextmanager
def noting(errors: list[str]) -> Iterator[None]:
    try:
        yield
    except (StitchError, OSError) as error:
        errors.append(str(error))
    except Exception:
        errors.append(traceback.format_exc().strip())


def _score(folder: Path, scoring: Scoring, seed: int) -> Score:
    policy = load_policy(folder, scoring.task or None, **scoring.acting)
    assert policy.task.environment
    # The default follows the machine's cores, and with it the batches of episodes.
    workers = int(is_driving(policy.task.environment.id))
    played = evaluate(
        policy, None, scoring.episodes, seed=seed, max_steps=scoring.max_steps, workers=workers, quiet=True
    )
    if not math.isfinite(played.mean_return):
        raise StitchError(f"The simulator gave a mean return of {played.mean_return}.")
    return Score(
        returns=played.returns, driving={name: metric.mean for name, metric in played.driving.items()}
    )


@contextmanager
def _timed(folder: Path) -> Iterator[None]:
    """Note the time as it passes, so that a killed attempt's counts too."""
    began, over = time.monotonic() - read_clock(folder).seconds, threading.Event()

    def note(finished: bool) -> None:
        if (folder / RUN_FILE).exists():  # until then, `train` wants an empty folder
            _write_note(Clock(seconds=time.monotonic() - began, finished=finished), _clock_file(folder))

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


def _clock_file(folder: Path) -> Path:
    return folder / NOTES / "clock.json"


def read_clock(folder: Path) -> Clock:
    return read_note(Clock, _clock_file(folder)) or Clock()


def read_note[R: Record](kind: type[R], path: Path) -> R | None:
    """None if it is missing or damaged: its work is then done again."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except FileNotFoundError, ValidationError:
        return None


def _write_note(note: Record, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    with atomic(path) as partial:
        partial.write_text(note.model_dump_json() + "\n")
