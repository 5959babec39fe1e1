"""A first run that needs no download: from a plant's CSV to a verdict, which the plant itself then checks."""

import os
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stitchrl.console import stderr
from stitchrl.data.load import load
from stitchrl.outputs import Output, marked
from stitchrl.policy.policy import Policy, load_policy
from stitchrl.reporting.report import REPORT, report
from stitchrl.runs.folder import CANDIDATES
from stitchrl.selection.candidates import CRITIC
from stitchrl.selection.train import train

DAY, DAYS = 48, 250  # half hours, and the length of the log
POWER = {"off": 0.0, "low": 1.5, "high": 3.0}
REWARD = "-abs(inside - 21)"
STEPS, EDT = 12_000, dict(steps=1_000, layers=2)
ESTIMATE: dict[str, Any] = {"steps": 1000}
_LOG = Output("the demo's log", marked(b"time,inside,outside,heater\n2026-01-01T00:00:00"))

type Columns = dict[str, NDArray[Any]]


def greenhouses(control: Callable[[Columns], Any], count: int, steps: int, seed: int) -> Iterator[Columns]:
    """The heater's pipes warm the air one step late. The weather drifts, and follows the sun."""
    random = np.random.default_rng(seed)
    inside, weather, heat = random.normal(19, 1, count), random.normal(0, 2, count), np.zeros(count)
    for step in range(steps):
        seen = dict(inside=inside, outside=8 + weather - 4 * np.cos(2 * np.pi * step / DAY))
        heater = control(seen)
        yield seen | {"heater": heater}
        inside = inside + 0.1 * (seen["outside"] - inside) + heat + random.normal(0, 0.2, count)
        heat = np.array([POWER[setting] for setting in heater])
        weather = 0.99 * weather + random.normal(0, 0.3, count)


def operator() -> Callable[[Columns], Any]:
    """Reacts late, and is often careless."""
    random = np.random.default_rng(0)

    def control(seen: Columns) -> Any:
        careless = random.random(count := len(seen["inside"])) < 0.4
        return np.where(
            careless, random.choice(list(POWER), count), np.where(seen["inside"] < 19, "high", "off")
        )

    return control


def daily_return(policy: Policy | None) -> float:
    """In the plant, which no method has seen. None is the operator."""
    control = policy.start(200).act if policy else operator()
    return -DAY * float(np.mean([abs(row["inside"] - 21) for row in greenhouses(control, 200, 2 * DAY, 1)]))


def demo(
    out: str | os.PathLike[str] | None = None, page: str | os.PathLike[str] | None = None
) -> dict[str, float]:
    """Log an operator, and learn from that CSV by the default `train`, which tries AEM, and by EDT.

    `out` keeps the CSV and the runs, and `page` is a file for their report. Returns each one's true return a day.
    """
    page = page and REPORT.check(page)
    with TemporaryDirectory() as scratch:
        folder = Path(out or scratch).expanduser()
        stderr.print(f"Logging {DAYS} days of a greenhouse that is run by hand. The reward is {REWARD}.")
        table = pl.concat(map(pl.DataFrame, greenhouses(operator(), 1, DAYS * DAY, 0)))
        time = datetime(2026, 1, 1) + pl.duration(minutes=30 * pl.int_range(pl.len()))
        with _LOG.writing(csv := folder / "greenhouse.csv") as partial:
            table.select(time.alias("time"), pl.all()).write_csv(partial, float_precision=2)

        log = load(csv, actions="heater", reward=REWARD, cut="1d")
        policies = {"Chosen": train(log, steps=STEPS, out=folder / "default")}
        policies["AEM"] = load_policy(folder / "default" / CANDIDATES / CRITIC)
        stderr.print("Training EDT on the same log.")
        policies["EDT"] = train(log, "edt", out=folder / "edt", **EDT)
        if page:
            stderr.print("Writing the report.")
            runs = {
                "Chosen": folder / "default",
                "AEM": folder / "default" / CANDIDATES / CRITIC,
                "EDT": folder / "edt",
            }
            report(runs, page, data=log, quiet=True, **ESTIMATE)
    return {name: daily_return(policy) for name, policy in {"The operator": None, **policies}.items()}
