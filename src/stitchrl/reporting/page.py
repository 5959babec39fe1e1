"""Filling the template. Jinja escapes every value, and the page has no scripts and loads nothing."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version

import jinja2
import numpy as np

from stitchrl.console import printable
from stitchrl.data.audit.audit import Audit
from stitchrl.data.audit.spread import Spread
from stitchrl.estimation.results import Interval
from stitchrl.evaluation.driving import LABELS
from stitchrl.reporting import charts
from stitchrl.reporting.measure import Comparison
from stitchrl.studies.table import StudyTable


@dataclass(frozen=True)
class Scale:
    """Places the figures of one table along its bars."""

    low: float
    high: float

    @staticmethod
    def over(values: Iterable[float | None], intervals: Iterable[Interval | None]) -> Scale:
        ends = [value for value in values if value is not None]
        ends += [end for interval in intervals for end in interval or ()]
        return Scale(min(ends), max(ends))

    def __call__(self, value: float) -> str:
        share = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return f"{4 + 92 * share:.1f}%"


def figure(value: float, signed: bool = False) -> str:
    """Four significant digits, without an exponent where the number is short enough."""
    sign = "+" if signed and value else ""
    if 1e-4 <= abs(value) < 1e12:
        text = f"{value:{sign},.{max(0, 3 - math.floor(math.log10(abs(value))))}f}"
    else:
        text = f"{value:{sign}.4g}"
    return text.replace("-", "−")


def logged_actions(audit: Audit) -> tuple[dict[str, dict[str, int]], dict[str, Spread]]:
    """Each discrete column's count of each label, and each continuous column's spread."""
    counts: dict[str, dict[str, int]] = {}
    for key, times in audit.actions.items():
        if isinstance(times, int):
            column, _, label = key.partition("=") if audit.action_kind == "mixed" else ("Actions", "", key)
            counts.setdefault(column, {})[label] = times
    return counts, {name: value for name, value in audit.actions.items() if isinstance(value, Spread)}


def render(comparisons: Sequence[Comparison], notes: Sequence[str], tables: Mapping[str, StudyTable]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stitchrl.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {"figure": figure, "count": "{:,}".format, "share": "{:.0%}".format}
    return environment.get_template("page.html.jinja").render(
        comparisons=comparisons,
        notes=notes,
        tables=tables,
        charts=charts,
        Scale=Scale,
        logged_actions=logged_actions,
        joined=lambda traces, name: np.concatenate([trace[name] for trace in traces]),
        driving_labels=LABELS,
        version=version("stitchrl"),
    )
