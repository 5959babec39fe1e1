"""The runs that a report covers, and what their folders hold."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stitchrl.errors import StitchError
from stitchrl.estimation.candidates import Runs, by_name
from stitchrl.policy.policy import POLICY_FILE, Policy, load_policies
from stitchrl.runs.folder import RUN_FILE, read_run
from stitchrl.runs.logs import LogRecord, run_folder
from stitchrl.studies.results import RESULTS_FILE, StudyResult, read_results
from stitchrl.studies.spec import output_folder, read_spec
from stitchrl.studies.table import StudyTable, study_table
from stitchrl.training.metrics import METRICS_FILE

Curves = dict[tuple[str, str], list[tuple[float, float]]]  # (stage, term) -> (update, mean)


@dataclass(frozen=True)
class ReportedRun:
    name: str
    policy: Policy
    log: LogRecord | None = None
    record: dict[str, Any] = field(default_factory=dict)  # run.json
    curves: Curves = field(default_factory=dict)

    @property
    def fingerprint(self) -> str | None:
        """Of its log. Older runs have only that of what they trained on."""
        if self.log:
            return self.log.fingerprint
        trained_on = self.record.get("identity", {}).get("data")
        return trained_on if isinstance(trained_on, str) else None


def subjects(
    runs: Runs, task: str | None, notes: list[str], tables: dict[str, StudyTable]
) -> list[ReportedRun]:
    """A study stands for its present runs, and any other folder for all under it. A multi-task run gives one a task.

    Studies' tables are added to `tables`, and what is left out to `notes`.
    """
    found: list[ReportedRun] = []
    for name, run in (named := by_name(runs)).items():
        if isinstance(run, Policy):
            found.append(ReportedRun(name, run.to("cpu")))
            continue
        path, results = _as_study(Path(run).expanduser())
        if results:
            tables[name] = study_table(results)
            titles = {
                line.run: f"{line.method} on {line.log}, seed {line.seed}" for line in reversed(results)
            }
            start = f"{name}: " if len(named) > 1 else ""
            folders = {start + titles[line.run]: path / line.run for line in results}
        elif not path.is_dir() or (path / POLICY_FILE).exists() or (path / RUN_FILE).exists():
            found += _open(name, path, task)
            continue
        else:
            inner = sorted(file.parent for file in path.rglob(RUN_FILE))
            folders = {str(Path(name, folder.relative_to(path))): folder for folder in inner}
        for title, folder in folders.items():
            try:
                found += _open(title, folder, task)
            except StitchError as error:  # one failed run must not hide the others
                notes.append(f"Left out: {error}")
    if not found:
        raise StitchError(" ".join([f"There is no trained run in {', '.join(named)}.", *notes[:1]]))
    return found


def _as_study(path: Path) -> tuple[Path, list[StudyResult]]:
    """A study's folder and results, from its file or its folder. Any other path has no results."""
    if path.suffix.lower() == ".toml" and not path.is_dir():
        folder = output_folder(path, read_spec(path))
        return folder, read_results(folder)
    try:
        return path, read_results(path / RESULTS_FILE)
    except StitchError:
        return path, []


def _open(name: str, path: Path, task: str | None) -> Iterator[ReportedRun]:
    opened, folder = load_policies(path, task), run_folder(path)
    record, curves = (read_run(folder) or {}, _curves(folder / METRICS_FILE)) if folder else ({}, {})
    if isinstance(opened, Policy):
        yield ReportedRun(name, opened, LogRecord.beside(path, task), record, curves)
    else:
        for own, policy in opened.items():
            yield ReportedRun(f"{name}: {own}", policy, LogRecord.beside(path, own), record, curves)


def _curves(path: Path) -> Curves:
    curves: Curves = defaultdict(list)
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        try:
            terms = json.loads(line)
            stage, step = str(terms.pop("stage")), float(terms.pop("step"))
            for term, mean in terms.items():
                point = (step, float(mean))
                curves[stage, term].append(point)
        except ValueError, KeyError, TypeError, AttributeError:  # a kill can leave half a line
            continue
    return curves
