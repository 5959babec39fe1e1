"""An audit, laid out for a terminal."""

import math
from collections import defaultdict
from typing import TYPE_CHECKING

from rich.console import Group
from rich.table import Table
from rich.text import Text

from stitchrl.console import PlainConsole
from stitchrl.data.audit.spread import Spread
from stitchrl.data.origin import count

if TYPE_CHECKING:
    from stitchrl.data.audit.audit import Audit

BARS = " ▁▂▃▄▅▆▇█"
STYLES = {"error": "bold red", "warning": "yellow", "note": "cyan"}
MOST_LISTED = 30


def render(audit: Audit) -> Group:
    """Every cell is a `Text`, so that brackets in users' names are not taken as markup."""
    rows = [
        count(audit.steps, "step"),
        *(f"{number:,} {reason}" for reason, number in audit.other_rows.items()),
    ]
    uses = defaultdict(list)
    for name, use in audit.columns.items():
        uses[use].append(name)
    facts = [
        ("Log", f"{audit.source} ({audit.format})"),
        *([("Environment", audit.environment)] if audit.environment else []),
        (
            "Rows",
            f"{audit.rows:,}" + (f" = {' + '.join(rows)}" if audit.other_rows else ", all of them steps"),
        ),
        ("Episodes", f"{audit.episodes:,} = {audit.terminated:,} terminated + {audit.truncated:,} truncated"),
        ("Observations", f"shape {audit.observation_shape}"),
        ("Actions", "mixed" if audit.action_kind == "mixed" else f"{len(audit.actions)} {audit.action_kind}"),
        *(
            ("" if index else "Columns", f"{_list(names)} → {use}")
            for index, (use, names) in enumerate(uses.items())
        ),
    ]
    head = _grid([(Text(label, style="bold"), Text(value)) for label, value in facts])

    spreads = Table(box=None, pad_edge=False)
    for title in ("", "mean", "min", "histogram", "max"):
        spreads.add_column(title, justify="left" if title in ("", "histogram") else "right", overflow="fold")
    taken = []
    for name, value in [
        ("return", audit.returns),
        ("length", audit.lengths),
        *list(audit.actions.items())[:MOST_LISTED],
    ]:
        if isinstance(value, Spread):
            bars = "".join(BARS[math.ceil(8 * number / max(value.histogram))] for number in value.histogram)
            mean, low, high = (f"{figure:,.5g}" for figure in (value.mean, value.min, value.max))
            spreads.add_row(*map(Text, (name, mean, low, bars, high)))
        elif isinstance(value, int):
            share = value / audit.steps
            taken.append(
                (Text(f"action {name}"), Text(f"{share:6.1%} {'█' * math.ceil(30 * share)} {value:,}"))
            )

    findings = [
        (Text(finding.severity, style=STYLES[finding.severity]), Text(finding.message))
        for finding in audit.findings
    ]
    coverage: list[Text | Table] = [Text(), _grid(taken)] if taken else []
    return Group(
        head, Text(), spreads, *coverage, Text(), _grid(findings) if findings else Text("No findings.")
    )


def as_text(audit: Audit) -> str:
    console = PlainConsole(width=100, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(render(audit))
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def _grid(rows: list[tuple[Text, Text]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column()
    grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*row)
    return grid


def _list(names: list[str]) -> str:
    more = len(names) - MOST_LISTED
    return ", ".join(names[:MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")
