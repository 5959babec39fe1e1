"""What a world model says of itself: its held-out errors, in words, numbers and a plot."""

import io
from typing import Any

import numpy as np
from tabulate import tabulate

from stitchrl.models.accuracy import HORIZONS, Forecasts
from stitchrl.policy.scaling import Scaling
from stitchrl.spaces import Record

MOST_SHOWN, EXAMPLES = 12, 3  # columns, and trajectories of each
PLOT_MARK = "stitchrl world model"


class ColumnErrors(Record):
    """Root mean square errors in the log's units, one for each horizon."""

    name: str
    model: tuple[float, ...]
    no_change: tuple[float, ...]


class ActionEvidence(Record):
    name: str
    evidence: float  # steps' worth of choices that the history does not explain
    known: bool  # the log can tell what it does


class Card(Record):
    episodes: int
    horizon: int  # the most steps in one of its episodes
    memory: int  # the earlier steps that it sees
    reward: str  # "expression" or "learnt"
    horizons: tuple[int, ...]
    columns: tuple[ColumnErrors, ...]
    actions: tuple[ActionEvidence, ...]

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def __str__(self) -> str:
        rows = [
            [
                column.name,
                *(
                    f"{own:.3g} ({still:.3g})"
                    for own, still in zip(column.model, column.no_change, strict=True)
                ),
            ]
            for column in self.columns
        ]
        unknown = [
            f"The log cannot tell what {action.name!r} does: the logger's choice of it follows from the observations. "
            "Log some random changes to it."
            for action in self.actions
            if not action.known
        ]
        return "\n".join(
            [
                f"A model of {self.episodes:,} episodes of up to {self.horizon:,} steps. It remembers {self.memory} "
                f"steps, and its reward is {'the expression' if self.reward == 'expression' else 'learnt'}.",
                "Held-out error so many steps ahead, and in brackets that of predicting no change:",
                tabulate(rows, ["", *map(str, self.horizons)], disable_numparse=True),
                *unknown,
            ]
        )


def in_log_units(forecasts: Forecasts, scaling: Scaling) -> Forecasts:
    def unscaled(values: Any) -> Any:
        values = values.clone()
        values[..., :-1] = scaling.unscale_observations(values[..., :-1])
        return values

    return Forecasts(unscaled(forecasts.predicted), unscaled(forecasts.logged), forecasts.valid)


def column_errors(forecasts: Forecasts, names: list[str]) -> tuple[tuple[int, ...], tuple[ColumnErrors, ...]]:
    horizons = tuple(horizon for horizon in HORIZONS if horizon <= len(forecasts.valid))
    model, still = np.array(
        [[own.numpy() for own in forecasts.errors(horizon)] for horizon in horizons]
    ).swapaxes(0, 1)
    return horizons, tuple(
        ColumnErrors(name=name, model=own.tolist(), no_change=other.tolist())
        for name, own, other in zip(names, model.T, still.T, strict=True)
    )


def plot(forecasts: Forecasts, names: list[str]) -> bytes:
    """A PNG of predicted beside logged trajectories, for the first columns and the reward."""
    from matplotlib.figure import Figure

    columns = [*range(min(len(names), MOST_SHOWN) - 1), len(names) - 1]
    lengths = forecasts.valid.sum(0)
    longest = (lengths == lengths.max()).nonzero()[:, 0]
    starts, steps = (
        longest[np.linspace(0, len(longest) - 1, EXAMPLES, dtype=int).tolist()],
        int(lengths.max()),
    )
    figure = Figure(figsize=(10, 0.8 + 1.2 * len(columns)), layout="constrained")
    panels = figure.subplots(len(columns), EXAMPLES, sharex=True, sharey="row", squeeze=False)
    for column, row in zip(columns, panels, strict=True):
        row[0].set_ylabel(names[column][:24], parse_math=False, fontsize=8)
        for start, panel in zip(starts, row, strict=True):
            panel.plot(
                range(1, steps + 1), forecasts.logged[1 : steps + 1, start, column], ".-", color="0.5", ms=3
            )
            panel.plot(
                range(1, steps + 1), forecasts.predicted[:steps, start, column], ".-", color="C0", ms=3
            )
    figure.legend(
        panels[0, 0].lines,
        ["Logged", "Predicted from the actions alone"],
        loc="outside upper center",
        ncols=2,
    )
    figure.supxlabel("Steps ahead")
    figure.savefig(image := io.BytesIO(), format="png", metadata={"Software": PLOT_MARK})
    return image.getvalue()
