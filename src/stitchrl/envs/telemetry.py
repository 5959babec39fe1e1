"""What a driving simulator tells of its car, in `info["driving"]`, at each reset and step."""

from typing import NamedTuple


class Telemetry(NamedTuple):
    time: float  # seconds since the episode began
    velocity: tuple[float, float]  # m/s, along the map's axes
    progress: float  # the share of the route that lies behind
    collision: bool
    off_road: bool
    arrived: bool
