"""What a run remembers of its log: where it is, how it was read, and which episodes were held out."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

from pydantic import Field, JsonValue, ValidationError

from stitchrl.data.audit.audit import inspect
from stitchrl.data.dataset import Dataset
from stitchrl.data.load import load
from stitchrl.data.options import Options
from stitchrl.errors import StitchError
from stitchrl.outputs import RUN_FILE, Output, marked
from stitchrl.runs.cutoffs import cutoff_rates
from stitchrl.spaces import Record

_LOG_RECORD = Output("a log's record", marked(b'"return_deviation":'))


class LogSource(Record):
    """The arguments of `load`, such that they serve from any working directory."""

    names: tuple[str, ...] = ()  # none for a log that was made in memory
    options: dict[str, JsonValue] = {}

    @classmethod
    def of(cls, names: Sequence[str | os.PathLike[str]], options: Mapping[str, Any]) -> Self:
        changed = {key: value for key, value in options.items() if value != getattr(Options, key)}
        return cls(names=tuple(map(_anchored, map(str, names))), options=json.loads(json.dumps(changed)))

    @classmethod
    def guess(cls, given: Any, data: Dataset, env: str | None) -> Self:
        """A dataset knows its files but not its options. The fingerprint tells later whether it needed any."""
        files = [source.name for source in data.source.places.sources if Path(source.name).exists()]
        env = env or (data.task.environment.id if data.task.environment else None)
        return cls.of([given] if isinstance(given, str | os.PathLike) else files, {"env": env})

    def load(self, source: Any = None, **changes: Any) -> Dataset:
        """The log, or another one read in the same way."""
        known = {option.name for option in fields(Options)}
        options: dict[str, Any] = {key: value for key, value in self.options.items() if key in known}
        if ":" in str(options.get("env")):  # Gymnasium would import the module that a file names
            del options["env"]
        return load(list(self.names) if source is None else source, **options | changes)


class LogRecord(Record):
    source: LogSource
    fingerprint: str  # of the whole log, held-out episodes included
    holdout: float = Field(ge=0, lt=1)
    return_deviation: float  # between episodes
    masked: bool = False  # it says which actions were allowed
    cutoffs: dict[int, float] | None = None  # as `cutoff_rates` gives them. Older runs have none
    audit: dict[str, JsonValue]

    @classmethod
    def of(cls, data: Dataset, source: LogSource, holdout: float) -> Self:
        return cls(
            source=source,
            fingerprint=data.fingerprint,
            holdout=holdout,
            return_deviation=return_deviation(data),
            masked=data.action_masks is not None,
            cutoffs=cutoff_rates(data.lengths, data.terminated),
            audit=json.loads(json.dumps(inspect(data).anonymous().as_dict())),
        )

    def save(self, folder: Path, task: str | None) -> None:
        _LOG_RECORD.write(folder / _file_name(task), self.model_dump_json().encode() + b"\n")

    @classmethod
    def beside(cls, run: str | os.PathLike[str], task: str | None = None) -> Self | None:
        """The record of a run's folder or of a policy file in one. Older runs have none."""
        if not ((folder := run_folder(run)) and (path := folder / _file_name(task)).is_file()):
            return None
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise StitchError(
                f"{path} is damaged. Delete it, and repeat the run's `train` command."
            ) from None


def return_deviation(data: Dataset) -> float:
    return float(data.returns.std(ddof=min(1, data.episodes - 1)))


def run_folder(run: str | os.PathLike[str]) -> Path | None:
    """The folder that `train` wrote this policy in, if it did."""
    path = Path(run).expanduser()
    folder = path.parent if path.match("policy*.safetensors") else path
    return folder if (folder / RUN_FILE).is_file() else None


def _file_name(task: str | None) -> str:
    return f"log-{hashlib.sha256(task.encode()).hexdigest()[:12]}.json" if task else "log.json"


def _anchored(name: str) -> str:
    """Paths and globs become absolute. Ids, such as Minari's, stay as they are."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() or set(name) & set("*?[") else name
