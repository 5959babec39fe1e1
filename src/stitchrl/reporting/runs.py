"""The runs that a report covers, and what their folders hold."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any

from stitchrl.errors import StitchError
from stitchrl.estimation.candidates import Run, Runs, by_name
from stitchrl.policy.policy import POLICY_FILE, Policy, load_policies
from stitchrl.reporting.notes import Notes
from stitchrl.runs.folder import RUN_FILE, read_run, trained_in
from stitchrl.runs.logs import LogRecord, run_folder
from stitchrl.studies.results import RESULTS_FILE, StudyResult, read_results
from stitchrl.studies.spec import output_folder, read_spec
from stitchrl.studies.table import StudyTable, study_table
from stitchrl.training.metrics import Curves, read_curves


@dataclass(frozen=True)
class ReportedRun:
    name: str
    policy: Policy
    log: LogRecord | None = None
    record: dict[str, Any] = field(default_factory=dict)  # run.json
    curves: Curves = field(default_factory=dict)

    @property
    def settings(self) -> dict[str, Any]:
        """A setting that is a path, such as `pretrained`, keeps only its last part."""
        settings = self.record.get("settings") or self.policy.actor.config.model_dump()
        paths = {key: PureWindowsPath(value) for key, value in settings.items() if isinstance(value, str)}
        return settings | {key: path.name for key, path in paths.items() if _leaves(path)}

    @property
    def fingerprint(self) -> str | None:
        """Of its log. Older runs have only that of what they trained on."""
        if self.log:
            return self.log.fingerprint
        trained_on = self.record.get("identity", {}).get("data")
        return trained_on if isinstance(trained_on, str) else None


def find_runs(runs: Runs, task: str | None, notes: Notes, tables: dict[str, StudyTable]) -> list[ReportedRun]:
    """A study stands for its present runs, and any other folder for all under it. A multi-task run gives one a task.

    Studies' tables are added to `tables`, and what is left out to `notes`.
    """
    found: list[ReportedRun] = []
    for name, run in (named := _page_names(runs)).items():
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
            runs_under = {file.parent for file in path.rglob(RUN_FILE)}
            inner = sorted(folder for folder in runs_under if runs_under.isdisjoint(folder.parents))
            folders = {str(Path(name, folder.relative_to(path))): folder for folder in inner}
        for title, folder in folders.items():
            try:
                found += _open(title, folder, task)
            except StitchError as error:  # one failed run must not hide the others
                lack = "cannot be opened" if (folder / POLICY_FILE).exists() else "has no policy yet"
                notes.add(f"Left out: {title} {lack}.", error)
    if not found:
        raise StitchError(f"There is no trained run in {', '.join(by_name(runs))}.")
    return found


def _page_names(runs: Runs) -> dict[str, Run]:
    """The caller's own names. A path that leaves the working folder keeps just enough of its end to be distinct."""
    named = by_name(runs)
    outside = {
        name: Path(run).expanduser().resolve().parts[1:]
        for name, run in named.items()
        if not isinstance(runs, Mapping) and not isinstance(run, Policy) and _leaves(Path(run).expanduser())
    }
    paths = set(outside.values())
    kept = next(size for size in count(1) if len({parts[-size:] for parts in paths}) == len(paths))
    short: dict[str, Run] = {}
    for name, run in named.items():
        title = "/".join(outside[name][-kept:]) if name in outside else name
        short[f"{title} ({len(short) + 1})" if title in short else title] = run
    return short


def _leaves(path: PurePath) -> bool:
    return bool(path.anchor) or ".." in path.parts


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
    record, curves = (read_run(own := trained_in(folder)) or {}, read_curves(own)) if folder else ({}, {})
    if isinstance(opened, Policy):
        yield ReportedRun(name, opened, LogRecord.beside(path, task), record, curves)
    else:
        for each, policy in opened.items():
            yield ReportedRun(f"{name}: {each}", policy, LogRecord.beside(path, each), record, curves)
