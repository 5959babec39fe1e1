"""Whether two logs whose sizes agree also behave as one task."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.readers import roles
from stitchrl.data.steps import Steps

SAMPLE = 2000  # transitions
MOST_COLUMNS = 128


def doubt(this: Steps, that: Steps) -> Literal["none", "some", "grave"]:
    """Linear models of the dynamics tell tasks apart, whereas the states and returns also differ by policy."""
    seen = this.task.observations
    is_named = any(not roles.usual("observations", [column.name]) for column in seen.columns)
    is_vector = seen.dtype == "float32" and seen == that.task.observations and seen.shape[0] <= MOST_COLUMNS
    if is_named or not is_vector or (this.task.environment and that.task.environment):
        return "none"
    (x1, y1), (x2, y2), width = _transitions(this), _transitions(that), seen.shape[0]
    if min(len(x1), len(x2)) < max(100, 5 * x1.shape[1]):
        return "none"
    x, y = np.vstack([x1, x2]), np.vstack([y1, y2])
    if not (np.isfinite(x).all() and np.isfinite(y).all() and (moves := y.std(axis=0) > 0).any()):
        return "none"
    scale, both = y.std(axis=0)[moves], ((x1, y1), (x2, y2), (x, y))
    (first, error1), (second, error2), (_, pooled) = (_fit(x, y[:, moves] / scale) for x, y in both)
    misfit = np.median(pooled / ((len(x1) * error1 + len(x2) * error2) / len(x) + 1e-6))
    effect1, effect2 = first[width:-1].ravel(), second[width:-1].ravel()
    agreement = effect1 @ effect2 / (np.linalg.norm(effect1) * np.linalg.norm(effect2) or 1)
    (low1, high1), (low2, high2) = (np.quantile(x[:, :width], [0.005, 0.995], axis=0) for x in (x1, x2))
    apart = ((low1 > high2) | (low2 > high1)).any()
    if misfit < 1.6 or (agreement > 0.65 and not apart):
        return "none"
    return "grave" if agreement < (0.65 if apart else 0) else "some"


def _transitions(data: Steps) -> tuple[NDArray[Any], NDArray[Any]]:
    """The state, the action and 1, [n, D + A + 1], and the change of state, [n, D]."""
    rows = np.unique(np.random.default_rng(0).integers(data.steps, size=SAMPLE))
    episodes = np.searchsorted(data.offsets, rows, side="right") - 1
    is_last = rows + 1 == data.offsets[episodes + 1]
    states, actions = data.observations[rows].astype(np.float64), data.actions[rows].reshape(len(rows), -1)
    if data.task.actions.kind == "discrete" and not isinstance(data.task.actions.labels[0], str):
        actions = data.task.actions.decode(actions)  # each log numbers its own labels
    after = np.where(is_last[:, None], data.final_observations[episodes], data.observations[rows + ~is_last])
    known = ~is_last | data.has_final[episodes]
    return np.column_stack([states, actions, np.ones(len(rows))])[known], (after - states)[known]


def _fit(inputs: NDArray[Any], targets: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """-> the weights [inputs, targets], and each target's mean squared error."""
    weights = np.linalg.lstsq(inputs, targets)[0]
    return weights, np.square(inputs @ weights - targets).mean(axis=0)
