"""What a log holds, and what is wrong with it."""

from dataclasses import asdict, dataclass, replace
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from stitchrl.console import stderr
from stitchrl.data.audit import anonymous, checks
from stitchrl.data.audit.spread import Spread
from stitchrl.data.dataset import Dataset
from stitchrl.data.load import load
from stitchrl.data.options import ERROR_KINDS
from stitchrl.data.origin import Finding
from stitchrl.errors import StitchError


@dataclass(frozen=True, repr=False)
class Audit:
    """Print it for a summary."""

    source: str
    format: str
    environment: str | None
    rows: int  # the steps and the other rows
    other_rows: dict[str, int]
    steps: int
    episodes: int
    terminated: int
    truncated: int
    sequential: bool
    mean_return: float
    returns: Spread
    lengths: Spread
    observation_shape: tuple[int, ...]
    action_kind: str
    actions: dict[str, int | Spread]  # how often each label was taken, and each continuous column's spread
    columns: dict[str, str]
    findings: list[Finding]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def anonymous(self) -> Audit:
        """For pages and files that are passed on: the findings name no row or value, the source no folder."""
        name = PureWindowsPath(self.source).name  # which splits at both kinds of slash
        return replace(self, source=name, findings=anonymous.reword(self.findings))

    def __repr__(self) -> str:
        from stitchrl.data.audit import summary

        return summary.as_text(self)


def inspect(source: Any, **options: Any) -> Audit:
    """Audit a Dataset, or any log that `load` reads with the same options."""
    data = load(source, **options)
    origin, space = data.source, data.task.actions
    actions: dict[str, int | Spread] = {}
    for name, labels, values in checks.action_columns(data):
        if labels is None:
            actions[name] = Spread.of(values)
        else:
            prefix = f"{name}=" if space.kind == "mixed" else ""
            counts = np.bincount(values.astype(np.intp), minlength=len(labels)).tolist()
            actions |= {f"{prefix}{label}": times for label, times in zip(labels, counts, strict=True)}
    categories = {
        c.name: f" ({len(c.categories)} categories)" for c in data.task.observations.columns if c.categories
    }
    return Audit(
        source=origin.places.name,
        format=origin.format,
        environment=data.task.environment.id if data.task.environment else None,
        rows=data.steps + sum(origin.other_rows.values()),
        other_rows=origin.other_rows,
        steps=data.steps,
        episodes=data.episodes,
        terminated=int(data.terminated.sum()),
        truncated=int((~data.terminated).sum()),
        sequential=data.sequential,
        mean_return=float(data.returns.mean()),
        returns=Spread.of(data.returns),
        lengths=Spread.of(data.lengths),
        observation_shape=data.task.observations.shape,
        action_kind=space.kind,
        actions=actions,
        columns={name: use + categories.get(name, "") for name, use in origin.columns.items()},
        findings=findings(data),
    )


def findings(data: Dataset) -> list[Finding]:
    """All that the reader and the checks noticed, the gravest first."""
    found = []
    for finding in (*data.source.findings, *checks.run(data)):
        if finding.severity == "error" and finding.kind in data.source.allowed:
            finding = replace(finding, severity="warning")
        elif finding.severity == "error" and finding.kind in ERROR_KINDS:
            finding = replace(
                finding, message=f"{finding.message} To train regardless, pass --allow {finding.kind}."
            )
        found.append(finding)
    return sorted(found, key=lambda finding: ("error", "warning", "note").index(finding.severity))


def check(data: Dataset) -> None:
    """Print the findings, and refuse a dataset on which training would go wrong."""
    found = findings(data)
    if errors := [finding.message for finding in found if finding.severity == "error"]:
        raise StitchError("\n".join(errors[:5]))
    if columns := [column.name for column in data.task.observations.columns[:30]]:
        more = ", ..." if len(data.task.observations.columns) > 30 else ""
        stderr.print(f"The policy sees: {', '.join(columns)}{more}", style="dim")
    for finding in found:
        style = "yellow" if finding.severity == "warning" else "dim"
        stderr.print(f"{finding.severity.capitalize()}: {finding.message}", style=style)
