"""Keeping a stray cell from setting a policy's scale or its action bounds."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.dataset import Dataset

LEAST_ROWS = 30  # fewer say too little about a column's spread
MOST_STRAYS = 5  # at each end of a column. More are a habit, such as emergency braking


def usual_range(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """[N, D] -> each column's extremes, without the few cells that lie more than the others' range beyond them."""
    strays = min(1 + len(values) // 1000, MOST_STRAYS)
    ends = [*range(strays + 1), *range(-1 - strays, 0)]
    ordered = np.stack([np.partition(column, (strays, -1 - strays))[ends] for column in values.T], 1)
    low, high = ordered[strays].astype(np.float64), ordered[-1 - strays].astype(np.float64)
    reach = np.where(high > low, high - low, np.inf)  # a rare flag has no spread to be judged by
    usual = np.where((ordered >= low - reach) & (ordered <= high + reach), ordered, ordered[strays])
    return usual.min(0), usual.max(0)


def without_outliers(data: Dataset) -> Dataset:
    """The same log, with each stray number moved to the nearest usual one, and the action bounds with it."""
    if data.steps < LEAST_ROWS:
        return data
    if not data.task.has_images:
        low, high = usual_range(seen := data.observations)
        if (seen < low).any() or (seen > high).any():
            data = replace(data, observations=seen.clip(low, high))
    numeric = np.array(data.task.actions.label_counts) == 0
    if numeric.any():
        low, high = usual_range(data.actions)
        least, most = data.task.actions.bounds
        low = np.where(numeric & (low > data.actions.min(0)), low, least)
        high = np.where(numeric & (high < data.actions.max(0)), high, most)
        space = data.task.actions.with_bounds(low.tolist(), high.tolist())
        if space != data.task.actions:
            actions = np.where(numeric, data.actions.clip(low, high), data.actions).astype(np.float32)
            data = replace(data, actions=actions, task=data.task.model_copy(update={"actions": space}))
    return data
