"""A first run that needs no download."""

import os
from pathlib import Path
from typing import Any

from stitchrl.collection.collect import collect
from stitchrl.console import stderr
from stitchrl.evaluation.evaluate import Evaluation, evaluate
from stitchrl.training.train import train

ENV = "MountainCar-v0"
LOG_STEPS = 60_000
NOISE = 0.35
SMALL_AND_SHORT: dict[str, dict[str, Any]] = {
    "aem": {"steps": 15_000},
    "edt": {"steps": 2_000, "layers": 2},
}


def rock(observation: Any) -> int:
    """Push the way that the car is already rolling."""
    _, velocity = observation
    return 2 if velocity > 0 else 0


def demo(out: str | os.PathLike[str] | None = None) -> dict[str, Evaluation]:
    """Log a clumsy driver, train AEM and EDT on that log alone, and evaluate both. `out` keeps the runs."""
    stderr.print(f"Logging a driver on {ENV} whose actions are {NOISE:.0%} random.")
    log = collect(ENV, policy=rock, noise=NOISE, steps=LOG_STEPS)
    results = {}
    for algo, settings in SMALL_AND_SHORT.items():
        stderr.print(f"Training {algo.upper()} on the log alone.")
        policy = train(log, algo, out=out and Path(out, algo), **settings)
        results[algo] = evaluate(policy, quiet=True)
    return results
