"""Running a study."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from stitchrl.console import stderr
from stitchrl.device import choose_device
from stitchrl.errors import StitchError, check_at_least
from stitchrl.files import atomic
from stitchrl.runs.folder import RUN_FILE
from stitchrl.studies.cluster import RayScheduler
from stitchrl.studies.job import Outcome, Run, Scheduler
from stitchrl.studies.local import LocalScheduler
from stitchrl.studies.plan import RUNS, StudyPlan
from stitchrl.studies.results import RESULTS_FILE, StudyResult, read_results, write_results
from stitchrl.studies.spec import error_context
from stitchrl.studies.table import TABLE_FILES, StudyTable, study_table
from stitchrl.workers import usable_cores

ATTEMPTS = 3  # of a run whose workers die
FAILURES_FILE = "failures.txt"


@dataclass(frozen=True)
class Study:
    folder: Path
    failures: dict[str, str]  # what went wrong, by the run's title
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
    _refuse_foreign_files(plan.folder)
    say: Callable[[str], None] = (lambda text: None) if quiet else stderr.print
    todo = [run for run in plan.runs.values() if not run.finished]
    say(f"{len(plan.runs)} runs, of which {len(plan.runs) - len(todo)} are finished.")
    failures: dict[Run, str] = {}
    results = [line.result(False) for line in plan.lines]

    def save() -> None:
        results[:] = [line.result(line.run in failures) for line in plan.lines]
        write_results(plan.folder, results)

    if check:
        table = study_table(results)
    else:
        pool = _open_workers(plan, workers, ray) if todo else LocalScheduler(0)
        with closing(pool), _locked(plan.folder):
            _keep_results_without_runs(plan.folder, say)
            try:
                save()
                for done, (run, errors, _) in enumerate(_outcomes(pool, todo, say), 1):
                    if not run.finished:
                        failures[run] = "\n".join(dict.fromkeys(errors)) or "It ended without a score."
                    say(
                        f"[{done}/{len(todo)}] {run.title}: {f'FAILED. {failures[run]}' if run in failures else 'done'}"
                    )
                    _record_log(run)
                    save()
            finally:  # after Ctrl-C too, so that no table is older than the results beside it
                save()
                (table := study_table(results)).save(plan.folder)
                _write_failures(plan.folder / RUNS / FAILURES_FILE, failures)
    return Study(plan.folder, {run.title: why for run, why in failures.items()}, results, table)


def _open_workers(plan: StudyPlan, count: int | None, ray: str | None) -> Scheduler:
    gpu = plan.spec.device == "cuda"
    if ray is not None:
        return RayScheduler(ray, gpu)
    with error_context(f"{plan.path}: device"):
        choose_device(plan.spec.device)
    return LocalScheduler(count or (1 if gpu else usable_cores()))


def _outcomes(pool: Scheduler, runs: list[Run], say: Callable[[str], None]) -> Iterator[Outcome]:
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


def _refuse_foreign_files(folder: Path) -> None:
    if folder.is_file():
        raise StitchError(f"{folder} is a file. Choose another `out`.")
    if any((folder / name).exists() for name in (RESULTS_FILE, *TABLE_FILES)):
        try:
            read_results(folder)
        except StitchError as error:
            if (folder / RESULTS_FILE).exists() or not (folder / RUNS).is_dir():
                raise StitchError(
                    f"The study would overwrite files in {folder} that it did not write. Remove them, or choose "
                    "another `out`."
                ) from error


def _keep_results_without_runs(folder: Path, say: Callable[[str], None]) -> None:
    """The results file is about to be rebuilt from `runs/`, and may be the only copy of some scores."""
    path = folder / RESULTS_FILE
    if path.exists() and any(
        result.status == "done" and not (folder / result.run).exists() for result in read_results(folder)
    ):
        with (kept := path.with_suffix(".previous.jsonl")).open("ab") as file:
            file.write(path.read_bytes())
        say(f"The runs behind the earlier results are not here. Those results are kept in {kept}.")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    (folder / RUNS).mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / RUNS / ".lock").acquire(timeout=0)
    except Timeout:
        raise StitchError(f"Another process is running a study in {folder}.") from None
    with held:
        yield


def _write_failures(path: Path, failures: dict[Run, str]) -> None:
    """Apart from the results, because messages name this machine's paths."""
    path.unlink(missing_ok=True)
    if failures:
        with atomic(path) as partial:
            text = "".join(f"{run.title}\n{why}\n\n" for run, why in failures.items())
            partial.write_text(text, encoding="utf-8", errors="replace")
