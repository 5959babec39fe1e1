"""How well a car was driven."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stitchrl.envs.telemetry import Telemetry
from stitchrl.evaluation.statistics import mean_interval, share_interval

LABELS = {
    "success": "Success",
    "crash": "Crash",
    "collision": "  collision",
    "off_road": "  off the road",
    "route_completion": "Route completion",
    "speed": "Speed, m/s",
    "acceleration": "Acceleration, m/s²",
    "jerk": "Jerk, m/s³",
}


class Metric(NamedTuple):
    mean: float  # over episodes
    interval: tuple[float, float] | None  # 95%


def driving_metrics(drives: Sequence[Sequence[Telemetry]]) -> dict[str, Metric]:
    outcomes, metrics = [summarise(drive) for drive in drives], {}
    for name in LABELS:
        values = [outcome[name] for outcome in outcomes if name in outcome]
        if values:
            interval = share_interval if isinstance(values[0], bool) else mean_interval
            metrics[name] = Metric(float(np.mean(values)), interval(values))
    return metrics


def summarise(drive: Sequence[Telemetry]) -> dict[str, float]:
    """One episode's figures. Comfort is the root mean square of acceleration and of jerk, before any impact."""
    collision, off_road = any(now.collision for now in drive), any(now.off_road for now in drive)
    outcome: dict[str, float] = {
        "success": bool(drive[-1].arrived) and not (collision or off_road),
        "crash": collision or off_road,
        "collision": collision,
        "off_road": off_road,
        "route_completion": float(drive[-1].progress),
        "speed": float(np.linalg.norm([now.velocity for now in drive], axis=1).mean()),
    }
    smooth = drive[: next((step for step, now in enumerate(drive) if now.collision), None)]
    times, changes = np.array([now.time for now in smooth]), np.array([now.velocity for now in smooth])
    for name in ("acceleration", "jerk"):
        if len(times) > 1:
            times, changes = (times[1:] + times[:-1]) / 2, np.diff(changes, axis=0) / np.diff(times)[:, None]
            outcome[name] = float(np.sqrt(np.square(changes).sum(1).mean()))
    return outcome
