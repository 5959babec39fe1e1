"""From a study's file to its runs. Whatever can be refused is refused here, before any of them starts."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from stitchrl.catalogue import Algorithm, choose
from stitchrl.device import seeded
from stitchrl.errors import StitchError, choices
from stitchrl.evaluation.aggregate import normalised
from stitchrl.studies.code import digest, package_digest, simulator_digest, source_digest
from stitchrl.studies.job import Job, Run, read_progress, read_score
from stitchrl.studies.logs import StudyLog, Tasks
from stitchrl.studies.results import StudyResult
from stitchrl.studies.scoring import Estimating, Playing, Scoring, check_estimator
from stitchrl.studies.spec import (
    MethodSpec,
    StudySpec,
    Values,
    error_context,
    expand,
    output_folder,
    read_spec,
)
from stitchrl.training.method import Settings
from stitchrl.training.trainer import Trainer

RUNS = "runs"
LONGEST_LABEL = 1000


class Training(NamedTuple):
    """One point of a method's grid."""

    key: str  # in the file
    method: MethodSpec
    label: str
    settings: Values
    variants: dict[str, Values]  # by their rows' labels


class Line(NamedTuple):
    """A line of the results file, and where its numbers will come from."""

    blank: StudyResult
    run: Run
    scoring: Scoring

    def result(self, failed: bool) -> StudyResult:
        progress = read_progress(self.run.folder)
        if not (score := read_score(self.run.folder, self.scoring)):
            status = "failed" if failed else "pending"
            return self.blank.model_copy(update={"status": status, "warnings": progress.warnings})
        mean, reference = score.mean_return, self.blank.reference_returns
        numbers = score.model_dump(exclude={"returns"}) | {
            "status": "done",
            "score": normalised(mean, reference) if reference and mean is not None else None,
            "mean_return": mean,
            "warnings": progress.warnings + score.warnings,
            "train_seconds": round(progress.seconds, 1),
        }
        return self.blank.model_copy(update=numbers)


@dataclass
class StudyPlan:
    path: Path
    spec: StudySpec
    folder: Path
    runs: dict[Path, Run] = field(default_factory=dict)  # rows that train alike share one
    lines: list[Line] = field(default_factory=list)

    @staticmethod
    def of(path: Path, out: Path | None = None) -> StudyPlan:
        spec = read_spec(path)
        plan = StudyPlan(path, spec, (out or output_folder(path, spec)).absolute())
        with error_context(path):
            check_estimator(spec.estimate)
            trainings = list(_trainings(spec))
            rows = {label: place for place, label in enumerate(_row_labels(spec, trainings))}
            for name, log_spec in spec.logs.items():
                if users := [each for each in trainings if name in (each.method.logs or spec.logs)]:
                    with error_context(f"logs.{name}"):
                        log, tasks = StudyLog.open(log_spec, path.absolute().parent)
                    for training in users:
                        with error_context(f"{training.key} on logs.{name}"):
                            plan._add(training, name, log, tasks)
        plan.lines.sort(key=lambda line: rows[line.blank.row])
        return plan

    def _add(self, training: Training, name: str, log: StudyLog, tasks: Tasks) -> None:
        spec, method, logs = self.spec, training.method, list(tasks.values())
        given = _for_log(training.settings, name, spec)
        variants = {row: _for_log(acting, name, spec) for row, acting in training.variants.items()}
        algorithm = choose(method.algo, logs, method.preset)
        settings = algorithm.resolve(method.preset, self._anchored(given), logs)
        with error_context("variants"):
            _check_acting(algorithm, settings, tasks, list(variants.values()))

        # The folder is named after all that decides the weights, so no change can meet an old result.
        options = settings.model_dump(mode="json") | {"device": spec.device}
        code = digest(package_digest(), source_digest(algorithm.method))
        identity = digest(log.identity, algorithm.name, options, code)
        home = Path(RUNS, _slug(name), f"{_slug(algorithm.name)}-{identity}")
        simulators, episodes = simulator_digest(log.simulators), method.episodes or spec.episodes
        options |= {
            "preset": method.preset,
            "env_settings": log.spec.env_settings,
            "holdout": log.spec.holdout,
        }
        for seed in method.seeds or spec.seeds:
            place, job = home / f"seed-{seed}", Job(algorithm, options | {"seed": seed}, log.simulators)
            title = f"{training.label} on {name}, seed {seed}"
            run = self.runs.setdefault(place, Run(title, self.folder / place, log, job))
            for (row, acting), task in product(variants.items(), tasks):
                played = task in log.references
                scoring = (
                    Playing(task, acting, episodes, spec.max_steps, simulators)
                    if played
                    else Estimating(task, acting, spec.estimate)
                )
                run.job.scorings.append(scoring)
                blank = StudyResult(
                    row=row,
                    log=name,
                    task=task,
                    seed=seed,
                    updates=settings.steps,
                    episodes=episodes if played else None,
                    reference_returns=log.references.get(task),
                    method=training.label,
                    algo=algorithm.name,
                    preset=method.preset,
                    settings=given,
                    acting=acting,
                    baseline=row == spec.baseline,
                    data=log.records[task].fingerprint,
                    code=digest(code, simulators),
                    run=place.as_posix(),
                )
                self.lines.append(Line(blank, run, scoring))

    def _anchored(self, settings: Values) -> Values:
        """`pretrained` is a path or a model's name."""
        if not isinstance(source := settings.get("pretrained"), str):
            return settings
        path = self.path.absolute().parent / expand(source)
        return settings | {"pretrained": str(path) if path.exists() else expand(source)}


def _trainings(spec: StudySpec) -> Iterator[Training]:
    for place, method in enumerate(spec.methods):
        key = f"methods[{place}]"
        with error_context(key):
            for name in method.logs or ():
                _check_log_name(name, spec)
            for name in method.grid.keys() & method.settings.keys():
                raise StitchError(f"{name!r} is in both `settings` and `grid`. Keep one.")
            for point in _points(method.grid):
                label = _label(method.label or method.algo or "default", point)
                variants: dict[str, Values] = {}
                for row, acting in (
                    each for variant in method.variants for each in _variants(label, variant)
                ):
                    if variants.setdefault(row, acting) is not acting:
                        raise StitchError(f"Two variants are called {row!r}. Give each its own `label`.")
                yield Training(key, method, label, spec.settings | method.settings | point, variants)


def _variants(label: str, variant: Values) -> Iterator[tuple[str, Values]]:
    """A list among a variant's values gives a row for each of its items."""
    acting = {key: value for key, value in variant.items() if key != "label"}
    lists = {key: value for key, value in acting.items() if isinstance(value, list)}
    if [] in lists.values():
        raise StitchError("A variant has an empty list.")
    for point in _points(lists):
        own = acting | point
        yield _label(f"{label}, {variant['label']}", point) if "label" in variant else _label(label, own), own


def _points(grid: Mapping[str, list[Any]]) -> Iterator[Values]:
    return (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))


def _label(start: str, values: Values) -> str:
    def show(value: Any) -> str:
        return "/".join(map(show, value.values())) if isinstance(value, dict) else str(value)

    label = ", ".join([start, *(f"{key}={show(value)}" for key, value in values.items())])
    if len(label) > LONGEST_LABEL:
        raise StitchError(f"The row {label[:40]!r}... has a label of over {LONGEST_LABEL:,} characters.")
    return label


def _row_labels(spec: StudySpec, trainings: list[Training]) -> list[str]:
    """Entries may share a label if they cover different logs: they then fill one row."""
    cells: dict[str, set[str]] = {}
    for training in trainings:
        logs = set(training.method.logs or spec.logs)
        for row in training.variants:
            if cells.setdefault(row, set()) & logs:
                raise StitchError(f"{training.key}: Two rows are called {row!r}. Give each its own `label`.")
            cells[row] |= logs
    if spec.baseline and spec.baseline not in cells:
        raise StitchError(f"baseline: There is no row {spec.baseline!r}. {choices(spec.baseline, cells)}")
    return list(cells)


def _for_log(values: Values, log: str, spec: StudySpec) -> Values:
    """A setting whose value is a table has one value for each log."""
    chosen = dict(values)
    for key, value in values.items():
        if isinstance(value, dict):
            with error_context(key):
                for name in value:
                    _check_log_name(name, spec)
                if log not in value:
                    raise StitchError(f"There is no value for the log {log!r}. Give one for each log.")
            chosen[key] = value[log]
    return chosen


def _check_log_name(name: str, spec: StudySpec) -> None:
    if name not in spec.logs:
        raise StitchError(f"There is no log {name!r}. {choices(name, spec.logs)}")


def _check_acting(algorithm: Algorithm, settings: Settings, tasks: Tasks, variants: list[Values]) -> None:
    """Only an actor knows its acting settings, so ask an untrained one."""
    if any(variants):
        with seeded(0, cpu := torch.device("cpu")):
            policy = Trainer(algorithm, settings, tasks, cpu).policy(0)
        for acting in variants:
            policy.adjust(**acting)


def _slug(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name)[:50]
