"""The run's record of its losses: JSON lines, and optionally TensorBoard."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stitchrl.errors import require
from stitchrl.training.distributed import process_group
from stitchrl.training.method import Terms

METRICS_FILE = "metrics.jsonl"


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
        self._path = folder / METRICS_FILE
        self._board: Any = None
        if tensorboard:
            self._board = require("torch.utils.tensorboard", "tensorboard").SummaryWriter(
                folder / "tensorboard"
            )
        self.size = 0  # bytes that stand. Checkpoints store it; lines past it came from a killed process

    def write(self, stage: str, step: int, means: dict[str, float]) -> None:
        with self._path.open("ab") as file:
            file.truncate(min(self.size, file.tell()))
            file.write(json.dumps({"stage": stage, "step": step, **means}).encode() + b"\n")
        self.size = self._path.stat().st_size
        if self._board:
            for name, mean in means.items():
                self._board.add_scalar(f"{stage}/{name}", mean, step)

    def close(self) -> None:
        if self._board:
            self._board.close()
