"""Running a study."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from stitchrl.console import printable, stderr
from stitchrl.device import choose_device
from stitchrl.errors import StitchError, check_at_least
from stitchrl.files import write_errors
from stitchrl.outputs import Output
from stitchrl.runs.folder import RUN_FILE
from stitchrl.studies.cluster import RayScheduler
from stitchrl.studies.job import JobOutcome, Run, Scheduler
from stitchrl.studies.local import LocalScheduler
from stitchrl.studies.plan import RUNS, StudyPlan
from stitchrl.studies.results import RESULTS, RESULTS_FILE, StudyResult, read_results, write_results
from stitchrl.studies.spec import error_context
from stitchrl.studies.table import StudyTable, check_tables, study_table
from stitchrl.workers import usable_cores

ATTEMPTS = 3  # of a run whose workers die
FAILURES_FILE = Path(RUNS, "failures.txt")
_FAILURES = Output(
    "a list of failed runs",
    lambda path: re.match(rb"(?=.+ on ).+, seed \d+\r?\n(?s:.+)\n\r?\n\Z", path.read_bytes()),
)


@dataclass(frozen=True)
class Study:
    folder: Path
    failures: dict[str, str]  # what went wrong, by the run's title
    warnings: dict[str, list[str]]  # likewise
    results: list[StudyResult] = field(repr=False)
    table: StudyTable = field(repr=False)


def study(
    path: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    ray: str | None = None,
    check: bool = False,
    quiet: bool = False,
) -> Study:
    """Train and score all that a study's file lists and its folder lacks, and write the results and tables.

    A failed run raises nothing: see `Study.failures`.

    Args:
        path: The TOML file.
        out: The folder to write in. By default, the file's `out`.
        workers: How many runs go at once on this machine. By default one per core, or one on a GPU.
        ray: The HOST:PORT of a Ray cluster's head, or "auto", to run there instead.
        check: Only check the file and say how much is left to do. Nothing is run or written.
        quiet: Show no progress.
    """
    if workers is not None:
        check_at_least(1, workers=workers)
        if ray is not None:
            raise StitchError("--workers is for this machine. With --ray, the cluster's size decides.")
    plan = StudyPlan.of(Path(path).expanduser(), None if out is None else Path(out).expanduser())
    _check_outputs(plan.folder)
    say: Callable[[str], None] = (lambda text: None) if quiet else stderr.print
    todo = [run for run in plan.runs.values() if not run.finished]
    say(f"{len(plan.runs)} runs, of which {len(plan.runs) - len(todo)} are finished.")
    failures: dict[Run, str] = {}
    results = [line.result(False) for line in plan.lines]

    def save(changed: Run | None = None) -> None:
        for place, line in enumerate(plan.lines):
            if changed in (None, line.run):
                results[place] = line.result(line.run in failures)
        write_results(plan.folder, results)

    if check:
        table = study_table(results)
    else:
        pool = _scheduler(plan, workers, ray) if todo else LocalScheduler(0)
        with closing(pool), _locked(plan.folder):
            _keep_earlier_results(plan.folder, results, say)
            try:
                save()
                for done, (run, errors, _) in enumerate(_outcomes(pool, todo, say), 1):
                    if not run.finished:
                        failures[run] = "\n".join(dict.fromkeys(errors)) or "It ended without a score."
                    say(
                        f"[{done}/{len(todo)}] {run.title}: {f'FAILED. {failures[run]}' if run in failures else 'done'}"
                    )
                    _record_log(run)
                    save(run)
            finally:  # after Ctrl-C too, so that no table is older than the results beside it
                save()
                (table := study_table(results)).save(plan.folder)
                _write_failures(plan.folder / FAILURES_FILE, failures)
    warnings: dict[str, list[str]] = {}
    for line, result in zip(plan.lines, results, strict=True):
        for warning in result.warnings:
            if warning not in (own := warnings.setdefault(line.run.title, [])):
                own.append(warning)
                stderr.print(f"{line.run.title}: {warning}", style="yellow")
    return Study(plan.folder, {run.title: why for run, why in failures.items()}, warnings, results, table)


def _scheduler(plan: StudyPlan, workers: int | None, ray: str | None) -> Scheduler:
    gpu = plan.spec.device == "cuda"
    if ray is not None:
        return RayScheduler(ray, gpu)
    with error_context(f"{plan.path}: device"):
        choose_device(plan.spec.device)
    return LocalScheduler(workers or (1 if gpu else usable_cores()))


def _outcomes(pool: Scheduler, runs: list[Run], say: Callable[[str], None]) -> Iterator[JobOutcome]:
    """Each run's last."""
    for run in runs:
        pool.submit(run)
    deaths = Counter[Run]()
    for _ in runs:
        while (outcome := pool.wait()).died and deaths[outcome.run] < ATTEMPTS - 1:
            deaths[outcome.run] += 1
            say(f"{outcome.run.title}: {outcome.errors[0]} It resumes on another.")
            pool.submit(outcome.run)
        yield outcome


def _record_log(run: Run) -> None:
    """Its worker was given the data without its files' names."""
    if (run.folder / RUN_FILE).exists():
        for task, record in run.log.records.items():
            record.save(run.folder, task)


def _check_outputs(folder: Path) -> None:
    if folder.is_file():
        raise StitchError(f"{folder} is a file. Choose another `out`.")
    RESULTS.check(folder / RESULTS_FILE)
    check_tables(folder)
    _FAILURES.check(folder / FAILURES_FILE)


def _keep_earlier_results(folder: Path, now: list[StudyResult], say: Callable[[str], None]) -> None:
    """The results file is about to be rebuilt from `runs/`, which cannot give those of lost runs or other code."""
    if not RESULTS.is_ours(path := folder / RESULTS_FILE):
        return
    done, codes = [line for line in read_results(path) if line.status == "done"], {line.code for line in now}
    if all(line.code in codes and (folder / line.run).exists() for line in done):
        return
    names = (f"results.previous{f'-{number}' * (number > 1)}.jsonl" for number in count(1))
    RESULTS.write(
        kept := next(folder / name for name in names if not (folder / name).exists()), path.read_bytes()
    )
    say(f"The study can no longer give some of its earlier results. They are kept in {kept}.")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with write_errors(folder):
        (folder / RUNS).mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / RUNS / ".lock").acquire(timeout=0)
    except Timeout:
        raise StitchError(f"Another process is running a study in {folder}.") from None
    with held:
        yield


def _write_failures(path: Path, failures: dict[Run, str]) -> None:
    """Apart from the results, because messages name this machine's paths."""
    if failures:
        text = "".join(f"{printable(run.title)}\n{why}\n\n" for run, why in failures.items())
        _FAILURES.write(path, text.encode(errors="replace"))
    else:
        _FAILURES.remove(path)
