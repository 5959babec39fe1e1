"""A study's logs: finding them, checking them, and telling when they have changed."""

import glob
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, get_type_hints

from gymnasium.envs.registration import EnvSpec
from pydantic import ValidationError, create_model

from stitchrl.data.audit.audit import check
from stitchrl.data.dataset import Dataset
from stitchrl.data.load import load
from stitchrl.data.options import Options
from stitchrl.data.origin import Places
from stitchrl.data.readers.minari import folder_of_id
from stitchrl.envs.make import open_envs
from stitchrl.envs.simulators import register
from stitchrl.errors import StitchError, choices
from stitchrl.runs.holdout import hold_out
from stitchrl.runs.logs import LogRecord, LogSource
from stitchrl.runs.tasks import load_tasks
from stitchrl.studies.code import digest
from stitchrl.studies.spec import LogSpec, describe, expand

HOLDOUT = 0.2  # of the episodes of a log with no simulator

type Tasks = dict[str | None, Dataset]  # by name, which a lone task has not


@dataclass(frozen=True, eq=False)
class StudyLog:
    """What is kept of a log between planning and training, so that only those in use take memory."""

    spec: LogSpec  # with its paths made absolute
    identity: str
    records: dict[str | None, LogRecord]
    references: dict[str | None, tuple[float, float] | None]  # of the tasks that have a simulator
    simulators: list[EnvSpec]  # a worker has not seen the caller's own registrations

    @classmethod
    def open(cls, spec: LogSpec, folder: Path) -> tuple[Self, Tasks]:
        """Refuse a log that could not be trained on or scored. Its paths are relative to `folder`."""
        _check_options(spec)
        spec = spec.model_copy(update={"data": _locate(spec.data, folder)})
        tasks, records, references, simulators = _read(spec), {}, {}, list[EnvSpec]()
        given = spec.reference_returns
        for task in given if isinstance(given, dict) else ():
            if task not in tasks:
                raise StitchError(
                    f"reference_returns names no task of this log: {task!r}. {choices(task, filter(None, tasks))}"
                )
        played = all(data.task.environment for data in tasks.values())
        if spec.holdout is None:
            spec = spec.model_copy(update={"holdout": 0.0 if played else HOLDOUT})
        if not (played or spec.holdout):
            raise StitchError(
                "A log with no simulator is scored on held-out episodes. Give a holdout above 0."
            )
        for name, data in tasks.items():
            check(data)
            hold_out(data, holdout := spec.holdout or 0.0)
            records[name] = LogRecord.of(data, _source(spec, name, data), holdout)
            own = given.get(name or "") if isinstance(given, dict) else given
            if environment := data.task.environment:
                with open_envs(None, 1, data.task, settings=spec.env_settings, workers=0):
                    simulators += filter(None, [register(environment.id)])
                references[name] = (own[0], own[1]) if own else environment.reference_returns
            elif own or spec.env_settings:
                raise StitchError("reference_returns and env_settings need a simulator. Name it with `env`.")
        return cls(spec, _identity(spec, tasks), records, references, simulators), tasks

    def reopen(self) -> Tasks:
        """The same data again, without the names of its files, which mean nothing on another machine."""
        if _identity(self.spec, tasks := _read(self.spec)) != self.identity:
            raise StitchError("The log has changed since the study started. Run the study again.")
        return {
            name: replace(data, origin=replace(data.source, places=Places.count("the arrays", data.steps)))
            for name, data in tasks.items()
        }


def _identity(spec: LogSpec, tasks: Tasks) -> str:
    each = [(name, data.fingerprint, data.task.model_dump(mode="json")) for name, data in tasks.items()]
    return digest(each, spec.env_settings, spec.holdout)


def _read(spec: LogSpec) -> Tasks:
    return load_tasks(spec.data, spec.env, lambda log, env: load(log, env=env, **spec.model_extra or {}))


def _check_options(spec: LogSpec) -> None:
    given, kinds = spec.model_extra or {}, get_type_hints(Options)
    fields: dict[str, Any] = {key: (kinds[key], ...) for key in given}
    try:
        create_model("Options", **fields).model_validate(given, strict=True)
    except ValidationError as error:
        raise StitchError(describe(error, given)) from None
    for env in [spec.env] if isinstance(spec.env, str) else spec.env or ():
        if ":" in env:  # Gymnasium would import the module, and a file must never choose code to run
            raise StitchError(
                f"env={env!r} imports a module. Register the environment, and give its id alone."
            )


def _locate(data: Any, folder: Path) -> Any:
    if isinstance(data, dict):
        return {task: _locate(name, folder) for task, name in data.items()}
    if isinstance(data, list):
        return [_locate(name, folder) for name in data]
    name = expand(data)
    if name.startswith(("d4rl:", "minari:")):
        return name
    if not (path := folder / name).exists():
        if set(name) & set("*?["):
            return str(Path(glob.escape(str(folder)), name))
        if folder_of_id(name):
            return f"minari:{name}"
    return str(path)


def _source(spec: LogSpec, task: str | None, data: Dataset) -> LogSource:
    """For `estimate` and `report` to find the log again."""
    guessed = LogSource.guess(data, data, None)
    names = guessed.names if task else [spec.data] if isinstance(spec.data, str) else list(spec.data)
    return LogSource.of(names, guessed.options | (spec.model_extra or {}))
