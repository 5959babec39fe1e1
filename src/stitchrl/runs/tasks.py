"""The logs given to `train`: whether they are one task or several, and what each task trains on."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.console import stderr
from stitchrl.data.audit.audit import check
from stitchrl.data.dataset import Dataset
from stitchrl.data.load import load
from stitchrl.envs.catalog import traits
from stitchrl.envs.simulators import configure
from stitchrl.errors import DifferentTasks, StitchError
from stitchrl.runs.holdout import default_share, hold_out
from stitchrl.runs.logs import LogRecord, LogSource
from stitchrl.runs.marks import marks_of

Reader = Callable[[Any, str | None], Dataset]  # of a log, or a list of one task's logs, and its environment


@dataclass(frozen=True, eq=False)
class TaskLog:
    whole: Dataset
    training: Dataset  # less the episodes that are held out
    trained: NDArray[np.bool_]  # which of the whole log's steps those are
    holdout: float
    source: LogSource

    @cached_property
    def record(self) -> LogRecord:
        return LogRecord.of(self.whole, self.source, self.holdout)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """For a policy's provenance."""
        if not self.whole.sequential:
            return {}
        marks = None if self.whole.task.has_images else marks_of(self.whole, self.trained)
        return {"logged_return": float(self.whole.returns.mean()), "episode_marks": marks}


type TaskLogs = Mapping[str | None, TaskLog]  # by the task's name, which is None for the only task


def read_logs(
    data: Any,
    env: str | Sequence[str] | None = None,
    env_settings: Mapping[str, Any] | None = None,
    holdout: float | None = None,
    source: LogSource | None = None,
    earlier: Mapping[str, Any] | None = None,
) -> TaskLogs:
    """Open, audit and split the logs. The arguments are those of `train`, and the run that it resumes."""
    logs, tasks = {}, load_tasks(data, env, lambda log, own: load(log, env=own))
    if holdout is None:
        holdout = (
            earlier["identity"].get("holdout", 0.0) if earlier else min(map(default_share, tasks.values()))
        )
    for name, read in tasks.items():
        whole = _with_settings(read, env_settings)
        training, trained = hold_out(whole, holdout, by_time=not earlier or "id" in earlier)
        check(whole)
        logs[name] = TaskLog(whole, training, trained, holdout, _source(name, whole, data, env, source))
    return logs


def load_tasks(source: Any, env: str | Sequence[str] | None, read: Reader) -> dict[str | None, Dataset]:
    """Each task's log, by name. Logs that can be joined are one task, whose name is None."""
    envs = [env] if isinstance(env, str) else list(env or ())
    if isinstance(source, Mapping) and source and all(map(_is_log, source.values())):
        names = [None if name in (None, "") else str(name) for name in source]
        if None in names and len(names) > 1:
            raise StitchError("A task's name cannot be empty.")
        each = _each(envs, len(names))
        return {name: read(log, own) for name, log, own in zip(names, source.values(), each, strict=True)}
    logs = list(source) if isinstance(source, list | tuple) and all(map(_is_log, source)) else [source]
    if len(envs) < 2:
        try:
            return {None: read(source, envs[0] if envs else None)}
        except DifferentTasks as error:
            if envs or len(logs) < 2:
                raise
            stderr.print(f"Note: {error}")

    groups: dict[str, list[Dataset]] = {}
    for index, (log, own) in enumerate(zip(logs, _each(envs, len(logs)), strict=True)):
        data = read([log], own)
        if data.task.environment:
            name = data.task.environment.id
        else:  # equal sizes do not make one task: Walker2d and HalfCheetah have the same
            name = f"task{index}" if isinstance(log, Dataset) else Path(log).stem
            name = f"{name}-{index}" if name in groups else name
        groups.setdefault(name, []).append(data)
    if len(groups) == 1:
        return {None: Dataset.join(groups[name])}
    stderr.print(f"Note: These logs are {len(groups)} tasks: {', '.join(groups)}.")
    return {name: parts[0] if len(parts) == 1 else Dataset.join(parts) for name, parts in groups.items()}


def _is_log(value: Any) -> bool:
    return isinstance(value, Dataset | str | os.PathLike)


def _each(envs: Sequence[str], count: int) -> Sequence[str | None]:
    if len(envs) > 1 and len(envs) != count:
        raise StitchError(
            f"Give one environment, or one for each log: there are {len(envs)} for {count} log(s)."
        )
    return envs if len(envs) > 1 else [envs[0] if envs else None] * count


def _with_settings(data: Dataset, settings: Mapping[str, Any] | None) -> Dataset:
    if not settings:
        return data
    if not data.task.environment:
        raise StitchError("Simulator settings need a simulator. Name it with --env.")
    traits(environment := configure(data.task.environment, settings))  # refuses a setting that it has not
    return replace(data, task=data.task.model_copy(update={"environment": environment}))


def _source(task: str | None, log: Dataset, given: Any, env: object, command: LogSource | None) -> LogSource:
    """How the log was read. One of several tasks has the command's options, but its own files and environment."""
    own = LogSource.guess(log if task else given, log, env if isinstance(env, str) else None)
    if command and task:
        return LogSource(names=own.names, options=command.options | {"env": own.options.get("env")})
    return command or own
