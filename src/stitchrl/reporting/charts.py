"""The page's charts, as SVG images. Runs' names stay out of them, and in the page, where they can wrap."""

import base64
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from stitchrl.data.audit.spread import Spread

BLUE, ORANGE, GREY = "#3566a8", "#b45309", "#59636e"
MOST_POINTS = 300
STYLE: dict[Any, Any] = {
    "axes.edgecolor": "#c5ccd3",
    "axes.labelcolor": GREY,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "svg.fonttype": "none",
    "svg.hashsalt": "stitchrl",
    "xtick.color": GREY,
    "ytick.color": GREY,
}


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


class Chart:
    """Draw on `axes()`, then read `url`."""

    url: str

    @contextmanager
    def axes(self, across: str = "", up: str = "") -> Iterator[Axes]:
        with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
            figure, file = Figure((3.3, 2.0), layout="constrained"), io.BytesIO()
            axes = figure.add_subplot(xlabel=across, ylabel=up)
            axes.locator_params(nbins=5)
            yield axes
            figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        self.url = data_url("image/svg+xml", file.getvalue())


def curve(points: Sequence[tuple[float, float]]) -> str:
    parts = np.array_split(np.array(points), min(len(points), MOST_POINTS))
    steps, means = np.array([part.mean(0) for part in parts]).T
    with (chart := Chart()).axes("updates") as axes:
        axes.plot(
            steps, means, color=BLUE, linewidth=1.3, marker="o" if len(steps) < 10 else "", markersize=3
        )
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return chart.url


def spread(values: Spread, counted: str) -> str:
    edges = np.linspace(values.min, values.max, len(values.histogram) + 1)
    with (chart := Chart()).axes(up=counted) as axes:
        if values.max > values.min:
            axes.bar(edges[:-1], values.histogram, 0.9 * np.diff(edges), align="edge", color=BLUE)
        else:
            axes.bar(values.max, sum(values.histogram), 0.2, color=BLUE, tick_label=f"{values.max:g}")
            axes.set_xlim(values.max - 1, values.max + 1)
        axes.axvline(values.mean, color=ORANGE, linewidth=1.2)
    return chart.url


def history_lengths(lengths: NDArray[Any], context: int) -> str:
    shares = np.bincount(lengths, minlength=context + 1)[1:] / len(lengths)
    with (chart := Chart()).axes("steps of history", "decisions") as axes:
        axes.bar(np.arange(1, len(shares) + 1), shares, color=BLUE)
        axes.xaxis.set_major_locator(MaxNLocator(10, integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    return chart.url


def over_time(values: NDArray[Any], name: str, limit: float | None = None) -> str:
    with (chart := Chart()).axes("step of the episode", name) as axes:
        axes.plot(values[:MOST_POINTS], color=BLUE, linewidth=1, drawstyle="steps-mid")
        if limit is not None:
            axes.axhline(limit, color=ORANGE, linewidth=1.2)
        axes.set_ylim(bottom=0)
    return chart.url


def attention(weights: NDArray[Any]) -> str:
    """One episode's [T, K]."""
    with (chart := Chart()).axes("step of the episode", "head") as axes:
        image = axes.imshow(weights[:MOST_POINTS].T, "Blues", aspect="auto", origin="lower", vmin=0)
        image.set_interpolation("nearest")
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.figure.colorbar(image, format=PercentFormatter(1, 0))
    return chart.url


def disagreement(values: NDArray[Any], limit: float | None) -> str:
    with (chart := Chart()).axes("disagreement", "decisions") as axes:
        axes.hist(values.astype(np.float64), min(30, math.isqrt(len(values)) + 1), color=BLUE, rwidth=0.9)
        if limit is not None:
            axes.axvline(limit, color=ORANGE, linewidth=1.2)
    return chart.url
