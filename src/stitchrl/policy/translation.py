"""Between a policy's columns and labels and those of a log that it may not have been trained on."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stitchrl.errors import StitchError
from stitchrl.spaces import Actions, Labels, Observations, Task, fold


class NamedColumn(NamedTuple):
    """One column of an encoded action."""

    name: str | None
    labels: Labels  # none where it is continuous


def action_columns(actions: Actions) -> list[NamedColumn]:
    if actions.kind == "discrete":
        return [NamedColumn(None, actions.labels)]
    if actions.kind == "continuous":
        return [NamedColumn(name, ()) for name in actions.columns or [None] * actions.size]
    return [
        NamedColumn(part.name if len(own) == 1 else f"{part.name}[{index}]", column.labels)
        for part in actions.parts
        for own in [action_columns(part.space)]
        for index, column in enumerate(own)
    ]


class Translation:
    """Columns are matched by name, where both have names. All arrays are encoded."""

    def __init__(self, policy: Task, log: Task) -> None:
        self.policy, self.log = policy, log
        if policy.actions.kind != log.actions.kind:
            raise StitchError(
                f"The policy's actions are {policy.actions.kind}, but the log's are {log.actions.kind}."
            )
        self._seen = _observation_places(log.observations, policy.observations)
        ours, theirs = action_columns(policy.actions), action_columns(log.actions)
        self._to_log, self._to_policy = _action_places(ours, theirs), _action_places(theirs, ours)

    def observations(self, logged: NDArray[Any]) -> NDArray[Any]:
        """[N, D] -> the columns that the policy sees, in its order."""
        if self._seen is None:
            return logged
        return np.pad(logged, [(0, 0), (0, 1)])[:, self._seen]  # zeros, for categories that the log lacks

    def to_log(self, actions: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """The policy's actions, and whether the log has all the labels of each. Others become its first."""
        return _moved(actions, self._to_log)

    def to_policy(self, actions: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        return _moved(actions, self._to_policy)

    def masks(self, logged: NDArray[np.bool_] | None, rows: int) -> NDArray[np.bool_] | None:
        """A label that the log never had is allowed, as are all if it has no masks."""
        if self.policy.actions.kind != "discrete":
            return None
        [(_, places)] = self._to_log
        if logged is None:
            return np.broadcast_to(True, (rows, len(places)))
        return np.where(places < 0, True, logged[:, places])


type _Places = list[
    tuple[int, NDArray[np.int64]]
]  # for each wanted column: the given one, and where its labels go


def _moved(actions: NDArray[Any], places: _Places) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    given = actions.reshape(len(actions), -1)
    moved, known = np.empty_like(given), np.ones(len(given), bool)
    for column, (source, labels) in enumerate(places):
        values = given[:, source]
        if len(labels):
            values = labels[values.astype(np.int64)]
            known &= values >= 0
        moved[:, column] = values.clip(min=0) if len(labels) else values
    return moved.reshape(actions.shape), known


def _action_places(given: list[NamedColumn], wanted: list[NamedColumn]) -> _Places:
    names, others = ([fold(column.name or "") for column in side] for side in (given, wanted))
    order = list(range(len(given)))
    if all(names) and sorted(names) == sorted(others):
        order = [names.index(name) for name in others]
    elif len(names) != len(others) or (len(names) > 1 and all(names) and all(others)):
        raise StitchError(
            f"The policy's and the log's actions differ: {_listed(given)} and {_listed(wanted)}."
        )
    places = []
    for source, column in zip(order, wanted, strict=True):
        labels, index = given[source].labels, {label: place for place, label in enumerate(column.labels)}
        if (labels or index) and not any(label in index for label in labels):
            raise StitchError(
                f"The policy answers with {labels or 'numbers'}, but the log has {column.labels or 'numbers'}."
            )
        places.append((source, np.array([index.get(label, -1) for label in labels], np.int64)))
    return places


def _listed(columns: list[NamedColumn]) -> list[str]:
    return [column.name or f"actions[{index}]" for index, column in enumerate(columns)]


def _observation_places(logged: Observations, wanted: Observations) -> list[int] | None:
    if logged == wanted or not (logged.columns and wanted.columns):
        if logged.shape != wanted.shape:
            raise StitchError(f"The policy sees {wanted.shape} numbers, but the log has {logged.shape}.")
        return None
    given = {_key(name): index for index, name in enumerate(logged.names)}
    columns = {fold(column.name): column for column in logged.columns}
    for column in wanted.columns:
        other = columns.get(fold(column.name))
        if other is None or (other.shape, bool(other.categories)) != (column.shape, bool(column.categories)):
            names = ", ".join(column.name for column in logged.columns)
            raise StitchError(
                f"The policy sees the column {column.name!r}, which the log lacks or holds in another form. "
                f"Its observations are: {names}."
            )
        if unknown := set(other.categories or ()) - set(column.categories or ()):
            value = min(map(str, unknown))
            raise StitchError(
                f"The log's column {column.name!r} has the value {value!r}, which the policy never saw."
            )
    return [given.get(_key(name), -1) for name in wanted.names]


def _key(name: str) -> tuple[str, str]:
    column, _, category = name.partition("=")
    return fold(column), category
