"""A first run that needs no download."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from stitchrl.collection.collect import collect
from stitchrl.console import stderr
from stitchrl.evaluation.evaluate import Evaluation, evaluate
from stitchrl.reporting.report import REPORT, report
from stitchrl.selection.train import train

ENV = "MountainCar-v0"
LOG_STEPS = 60_000
NOISE = 0.35
SMALL_AND_SHORT: dict[str, dict[str, Any]] = {
    "aem": {"steps": 15_000},
    "edt": {"steps": 2_000, "layers": 2},
}
QUICK_ESTIMATE: dict[str, Any] = {"members": 5, "steps": 1000, "target_rate": 0.2}


def rock(observation: Any) -> int:
    """Push the way that the car is already rolling."""
    _, velocity = observation
    return 2 if velocity > 0 else 0


def demo(
    out: str | os.PathLike[str] | None = None, page: str | os.PathLike[str] | None = None
) -> dict[str, Evaluation]:
    """Log a clumsy driver, train AEM and EDT on that log alone, and evaluate both.

    `out` keeps the runs, and `page` is a file for their report.
    """
    page = page and REPORT.check(page)
    stderr.print(f"Logging a driver on {ENV} whose actions are {NOISE:.0%} random.")
    log = collect(ENV, policy=rock, noise=NOISE, steps=LOG_STEPS)
    with TemporaryDirectory() as scratch:
        runs = {algo: Path(out or scratch, algo) for algo in SMALL_AND_SHORT}
        for algo, run in runs.items():
            stderr.print(f"Training {algo.upper()} on the log alone.")
            train(log, algo, out=run, **SMALL_AND_SHORT[algo])
        if page:
            stderr.print("Judging both from the log alone, and writing the report.")
            report(
                {algo.upper(): run for algo, run in runs.items()},
                page,
                data=log,
                quiet=True,
                **QUICK_ESTIMATE,
            )
        return {algo: evaluate(run, quiet=True) for algo, run in runs.items()}
