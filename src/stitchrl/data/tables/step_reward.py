"""A dataset's reward expression, for steps that are not in the log."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.readers import roles
from stitchrl.data.steps import Steps
from stitchrl.data.tables.reward import Expression
from stitchrl.errors import StitchError

type Columns = Mapping[str, Any]  # each [N]: numbers, or categories and labels as the log has them


class StepReward:
    """Parsed once. Each list names the columns that the expression reads from there.

    Attributes:
        observations: By the names in `task.observations.columns`.
        next_observations: By the same names, so "temp" for the log's "next_temp".
        actions: By the log's names.
        others: Columns that are none of these. With any, the reward of a new step cannot be computed.
    """

    def __init__(self, data: Steps) -> None:
        if data.reward_expression is None:
            raise StitchError(f"The rewards of {data.source.places.name} were not computed by an expression.")
        space, uses = data.task.actions, data.source.columns
        observed = [column.name for column in data.task.observations.columns]
        if space.kind == "discrete":  # its space has no name
            acted = [name for name, use in uses.items() if "actions" in use.split(", ")]
        else:
            acted = [part.name for part in space.parts] if space.kind == "mixed" else list(space.columns)
        known = list(dict.fromkeys([*uses, *observed, *acted]))
        self._expression = Expression(data.reward_expression, known, any_column=True)
        needed = self._expression.columns
        self._observed = {name: own for name in needed if (own := roles.part_name(name)) in observed}
        self._next = {after: name for name in observed if (after := roles.next_column(name, needed))}
        self.observations, self.next_observations = list(self._observed.values()), list(self._next.values())
        self.actions = [name for name in needed if name in acted]
        self.others = [name for name in needed if name not in {*self._observed, *self._next, *acted}]
        self.others += ["the log's other rows"] * self._expression.reads_other_rows

    def __call__(
        self, observations: Columns, actions: Columns, next_observations: Columns
    ) -> NDArray[np.float64]:
        """-> [N]."""
        if self.others:
            raise StitchError(f"The reward needs {self.others[0]!r}, which is no observation or action.")
        table = {name: next_observations[own] for name, own in self._next.items()}
        table |= {name: observations[own] for name, own in self._observed.items()}
        values = self._expression(table | {name: actions[name] for name in self.actions})
        steps = len(next(iter(observations.values())))
        return values if len(values) == steps else np.repeat(values, steps)
