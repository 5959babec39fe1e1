"""The run's record of its losses: JSON lines, and optionally TensorBoard."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stitchrl.errors import require
from stitchrl.files import write_errors
from stitchrl.outputs import Output, starts_with
from stitchrl.training.distributed import process_group
from stitchrl.training.method import Terms

METRICS_FILE = "metrics.jsonl"
_METRICS = Output("a run's metrics", starts_with(b'{"stage":'))

type Curves = dict[tuple[str, str], list[tuple[float, float]]]  # (stage, term) -> (update, mean)


class Means:
    """Averages the terms of several updates. They stay on the device until read."""

    def __init__(self) -> None:
        self._terms: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, terms: Terms) -> None:
        for name, term in terms.items():
            self._terms[name].append(term)

    def pop(self) -> dict[str, float]:
        means = {
            name: process_group().mean(torch.stack(terms).mean()).item()
            for name, terms in self._terms.items()
        }
        self._terms.clear()
        return means


class MetricsLog:
    def __init__(self, folder: Path, tensorboard: bool) -> None:
        self._path = _METRICS.check(folder / METRICS_FILE)
        self._tensorboard = require("torch.utils.tensorboard", "tensorboard") if tensorboard else None
        self._board: Any = None  # opened with the first line, so that a refused run leaves nothing
        self.size = 0  # bytes that stand. Checkpoints store it; lines past it came from a killed process

    def write(self, stage: str, step: int, means: dict[str, float]) -> None:
        with write_errors(self._path), self._path.open("ab") as file:
            file.truncate(min(self.size, file.tell()))
            file.write(json.dumps({"stage": stage, "step": step, **means}).encode() + b"\n")
        self.size = self._path.stat().st_size
        if self._tensorboard:
            self._board = self._board or self._tensorboard.SummaryWriter(self._path.with_name("tensorboard"))
            for name, mean in means.items():
                self._board.add_scalar(f"{stage}/{name}", mean, step)

    def stages(self) -> set[str]:
        return {stage for stage, _ in read_curves(self._path.parent)}

    def close(self) -> None:
        if self._board:
            self._board.close()


def read_curves(folder: Path) -> Curves:
    curves: Curves = defaultdict(list)
    path = folder / METRICS_FILE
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
