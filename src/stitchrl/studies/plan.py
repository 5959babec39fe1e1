"""From a study's file to its runs. Whatever can be refused is refused here, before any of them starts."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from stitchrl.device import seeded
from stitchrl.errors import StitchError, choices
from stitchrl.evaluation.aggregate import normalised
from stitchrl.studies.job import Job, Run, Score, Scoring, read_clock, read_note
from stitchrl.studies.logs import StudyLog, Tasks, digest
from stitchrl.studies.results import StudyResult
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
from stitchrl.training.registry import Algorithm, choose
from stitchrl.training.trainer import Trainer

RUNS = "runs"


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
        if not (score := read_note(Score, self.scoring.file(self.run.folder))):
            return self.blank.model_copy(update={"status": "failed" if failed else "pending"})
        mean, reference = fmean(score.returns), self.blank.reference_returns
        numbers = {
            "status": "done",
            "score": normalised(mean, reference) if reference else None,
            "mean_return": mean,
            "driving": score.driving,
            "train_seconds": round(read_clock(self.run.folder).seconds, 1),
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
            trainings = list(_trainings(spec))
            rows = _row_labels(spec, trainings)
            for name, log_spec in spec.logs.items():
                if users := [each for each in trainings if name in (each.method.logs or spec.logs)]:
                    with error_context(f"logs.{name}"):
                        log, tasks = StudyLog.open(log_spec, path.absolute().parent)
                    for training in users:
                        with error_context(f"{training.key} on logs.{name}"):
                            plan._add(training, name, log, tasks)
        plan.lines.sort(key=lambda line: rows.index(line.blank.row))
        return plan

    def _add(self, training: Training, name: str, log: StudyLog, tasks: Tasks) -> None:
        spec, method, logs = self.spec, training.method, list(tasks.values())
        given = _for_log(training.settings, name, spec)
        variants = {row: _for_log(acting, name, spec) for row, acting in training.variants.items()}
        algorithm = choose(method.algo, logs, method.preset)
        settings = algorithm.resolve(method.preset, self._anchored(given), [data.task for data in logs])
        with error_context("variants"):
            _check_acting(algorithm, settings, tasks, list(variants.values()))

        # The folder is named after all that decides the weights, so no change can meet an old result.
        options = settings.model_dump(mode="json") | {"device": spec.device}
        home = Path(
            RUNS, _slug(name), f"{_slug(algorithm.name)}-{digest(log.identity, algorithm.name, options)}"
        )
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
                scoring = Scoring(task, acting, method.episodes or spec.episodes, spec.max_steps)
                run.job.scorings.append(scoring)
                blank = StudyResult(
                    row=row,
                    log=name,
                    task=task,
                    seed=seed,
                    updates=settings.steps,
                    episodes=scoring.episodes,
                    reference_returns=log.references[task],
                    method=training.label,
                    algo=algorithm.name,
                    preset=method.preset,
                    settings=given,
                    acting=acting,
                    baseline=row == spec.baseline,
                    data=log.records[task].fingerprint,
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

    return ", ".join([start, *(f"{key}={show(value)}" for key, value in values.items())])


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
