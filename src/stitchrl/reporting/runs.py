"""The runs that a report covers, and what their folders hold."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stitchrl.errors import StitchError
from stitchrl.estimation.candidates import Run, Runs, by_name
from stitchrl.policy.policy import POLICY_FILE, Policy, load_policies
from stitchrl.training.logs import LogRecord, run_folder
from stitchrl.training.metrics import METRICS_FILE
from stitchrl.training.run import RUN_FILE, read_run

Curves = dict[tuple[str, str], list[tuple[float, float]]]  # (stage, term) -> (update, mean)


@dataclass(frozen=True)
class Subject:
    name: str
    policy: Policy
    run: Run  # as `estimate` takes it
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


def subjects(runs: Runs, task: str | None, notes: list[str]) -> list[Subject]:
    """A folder of runs, such as a study's, stands for all that lie under it. A multi-task run gives one a task."""
    found: list[Subject] = []
    for name, run in by_name(runs).items():
        if isinstance(run, Policy):
            found.append(Subject(name, run.to("cpu"), run))
        elif (path := Path(run).expanduser()).suffix == ".toml":
            raise StitchError(f"{run} describes a study. Give the folder that holds its runs.")
        elif not path.is_dir() or (path / POLICY_FILE).exists() or (path / RUN_FILE).exists():
            found += _open(name, path, task)
        else:
            for folder in sorted(file.parent for file in path.rglob(RUN_FILE)):
                try:
                    found += _open(str(Path(name, folder.relative_to(path))), folder, task)
                except StitchError as error:  # one failed run must not hide a study's others
                    notes.append(f"Left out: {error}")
    if not found:
        raise StitchError(" ".join([f"There is no trained run in {', '.join(by_name(runs))}.", *notes[:1]]))
    return found


def _open(name: str, path: Path, task: str | None) -> Iterator[Subject]:
    opened, folder = load_policies(path, task), run_folder(path)
    record, curves = (read_run(folder) or {}, _curves(folder / METRICS_FILE)) if folder else ({}, {})
    if isinstance(opened, Policy):
        yield Subject(name, opened, opened if task else path, LogRecord.beside(path, task), record, curves)
    else:
        for own, policy in opened.items():
            yield Subject(f"{name}: {own}", policy, policy, LogRecord.beside(path, own), record, curves)


def _curves(path: Path) -> Curves:
    curves: Curves = defaultdict(list)
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        try:
            terms = json.loads(line)
            stage, step = str(terms.pop("stage")), float(terms.pop("step"))
            for term, mean in terms.items():
                point = (step, float(mean))
                curves[stage, term].append(point)
        except (ValueError, KeyError, TypeError, AttributeError):  # a kill can leave half a line
            continue
    return curves
