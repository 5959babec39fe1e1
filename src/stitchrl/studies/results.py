"""The results file: JSON Lines that name no path outside the study's folder, so that it can be committed."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

from pydantic import ConfigDict, JsonValue, field_validator, model_validator

from stitchrl.errors import StitchError, check_version
from stitchrl.outputs import Output
from stitchrl.spaces import Record

FORMAT_VERSION = 1
RESULTS_FILE = "results.jsonl"

type Measure = Literal["score", "return", "gain"]


class StudyResult(Record):
    """One run, acting as one variant, in one task."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    row: str
    log: str
    task: str | None = None  # of a multi-task log
    seed: int
    status: Literal["done", "failed", "pending"] = "pending"
    score: float | None = None  # normalised; None without reference returns
    mean_return: float | None = None
    gain: float | None = None  # over the logger, as estimated, where there is no simulator
    verdict: str | None = None  # that estimate's
    warnings: list[str] = []
    train_seconds: float | None = None
    updates: int
    episodes: int | None  # played; None where there is no simulator
    driving: dict[str, float] = {}
    reference_returns: tuple[float, float] | None = None
    method: str  # the row's label without its variant
    algo: str
    preset: str | None = None
    settings: dict[str, JsonValue] = {}  # those that the file gave
    acting: dict[str, JsonValue] = {}
    baseline: bool = False
    data: str  # the log's fingerprint
    code: str | None = None  # a fingerprint of the code that gave it
    run: str  # its folder, within the study's
    format_version: int = FORMAT_VERSION

    @property
    def column(self) -> str:
        return f"{self.log}: {self.task}" if self.task else self.log

    @property
    def measure(self) -> Measure:
        """What its table shows."""
        return "gain" if self.episodes is None else "score" if self.reference_returns else "return"

    @property
    def value(self) -> float | None:
        return {"score": self.score, "return": self.mean_return, "gain": self.gain}[self.measure]

    @field_validator("task")
    @classmethod
    def _empty_is_none(cls, task: str | None) -> str | None:
        return task or None  # as earlier releases wrote it

    @model_validator(mode="after")
    def _done_has_a_value(self) -> Self:
        if (self.status == "done") == (self.value is None):
            raise ValueError("its status does not fit its numbers")
        return self


def write_results(folder: Path, results: Iterable[StudyResult]) -> None:
    RESULTS.write(folder / RESULTS_FILE, "".join(line.model_dump_json() + "\n" for line in results).encode())


def read_results(path: Path) -> list[StudyResult]:
    """From the file, or from the folder that holds it."""
    path = path / RESULTS_FILE if path.is_dir() else path
    if not path.is_file():
        raise StitchError(f"There are no results at {path}. Run `stitchrl study` first.")
    results = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            check_version(path, fields := json.loads(line), FORMAT_VERSION)
            results.append(StudyResult.model_validate(fields))
        except StitchError:
            raise
        except ValueError, KeyError, TypeError, RecursionError:
            raise StitchError(f"{path}, line {number} is not a study's result.") from None
    if not results:
        raise StitchError(f"{path} holds no results.")
    return results


RESULTS = Output("a study's results", read_results)
