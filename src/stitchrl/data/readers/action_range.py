"""Logged amounts against the range that the simulator accepts."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.options import Options
from stitchrl.data.origin import Finding, listed
from stitchrl.data.readers import actions
from stitchrl.data.steps import Steps
from stitchrl.errors import StitchError

SLACK = 1.01


def fit[D: Steps](data: D, space: Any, options: Options) -> D:
    """Report actions that do not fit the Gymnasium action `space`, or rescale them if that is asked for."""
    names, table = _limits(data, space)
    low, high = table[:, 0], table[:, 1]
    bounded = np.flatnonzero(np.isfinite(high - low) & (high > low) & (table[:, 2] == 0))
    if not len(bounded):
        if options.rescale_actions:
            raise StitchError(
                "Rescaling actions needs an --env whose simulator is installed, with bounded actions."
            )
        return data
    values: NDArray[np.float32] = data.actions[:, bounded]
    centre, reach = (low + high)[bounded] / 2, (high - low)[bounded] / 2
    is_unit = np.abs(values).max() <= SLACK

    def describe(index: Any) -> str:
        column, place = values[:, index], bounded[index]
        return (
            f"{names[place]!r} runs from {column.min():.4g} to {column.max():.4g}, and the simulator's range is "
            f"{low[place]:g} to {high[place]:g}"
        )

    if options.rescale_actions:
        if not is_unit:
            raise StitchError(
                f"Only actions within ±1 can be rescaled, but {describe(np.abs(values).max(0).argmax())}."
            )
        encoded = data.actions.copy()
        encoded[:, bounded] = centre + reach * values.clip(-1, 1)
        space, encoded = actions.refit([replace(data, actions=encoded)])
        densities = None if data.action_probs is None else data.action_probs / np.float32(reach.prod())
        return replace(
            data,
            task=data.task.model_copy(update={"actions": space}),
            actions=encoded,
            action_probs=densities,
        )

    distance = np.abs(values - centre) / reach  # 1 at the bounds
    outside, far = (distance > SLACK).mean(axis=0), (distance > 1.5).mean(axis=0)
    rescale = "If the log holds them scaled to ±1, pass --rescale-actions."
    if outside.any():
        # Exploration noise that was logged before it was clipped leaves the range too, but seldom by much.
        is_grave = far.max() > 0.1 or outside.max() > 0.5
        message = (
            f"Actions leave the simulator's range in {outside.max():.1%} of the steps: "
            f"{listed([describe(index) for index in np.flatnonzero(outside)], 1)}. "
            f"{rescale if is_unit else 'Check their units, and that the log is of this simulator.'}"
        )
        return data.noted([Finding("actions_out_of_range", message, "error" if is_grave else "warning")])
    if is_unit and np.abs(values).max() > 0.9 and (centre + reach).max() > 1.2:
        message = f"The actions fill ±1 and no more: {describe(reach.argmax())}. {rescale}"
        return data.noted([Finding("unit_actions", message)])
    return data


def _limits(data: Steps, space: Any) -> tuple[list[str], NDArray[np.float64]]:
    """Each column's name, and its least and greatest value and whether it is a choice, [A, 3]. Empty if unknown."""
    names, table = list[str](), list[tuple[float, float, bool]]()
    if space is not None and data.task.actions.kind != "discrete":
        parts = actions.logged(data)
        with suppress(StitchError):  # the user has overruled the simulator's kind of action
            for name, limits in actions.limits_of(parts, space, data.source.places.name).items():
                names += actions.column_names(name, parts[name])
                table += limits
    return names, np.array(table, dtype=np.float64).reshape(-1, 3)
