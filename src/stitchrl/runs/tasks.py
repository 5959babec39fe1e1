"""Whether the logs given to `train` are one task or several."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from stitchrl.console import stderr
from stitchrl.data.dataset import Dataset
from stitchrl.errors import DifferentTasks, StitchError

Reader = Callable[[Any, str | None], Dataset]  # of a log, or a list of one task's logs, and its environment


def load_tasks(source: Any, env: str | Sequence[str] | None, read: Reader) -> dict[str, Dataset]:
    """Each task's log, by name. Logs that can be joined are one task, whose name is empty."""
    envs = [env] if isinstance(env, str) else list(env or ())
    if isinstance(source, Mapping) and source and all(map(_is_log, source.values())):
        if "" in source and len(source) > 1:
            raise StitchError("A task's name cannot be empty.")
        each = _each(envs, len(source))
        return {str(name): read(log, own) for (name, log), own in zip(source.items(), each, strict=True)}
    logs = list(source) if isinstance(source, list | tuple) and all(map(_is_log, source)) else [source]
    if len(envs) < 2:
        try:
            return {"": read(source, envs[0] if envs else None)}
        except DifferentTasks:
            if envs or len(logs) < 2:
                raise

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
        return {"": Dataset.join(groups[name])}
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
