"""What a policy would have done at each logged step, given the logged history before it."""

import heapq
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stitchrl.data.dataset import Dataset
from stitchrl.errors import StitchError
from stitchrl.policy.policy import Policy
from stitchrl.spaces import ContinuousActions, DiscreteActions, Observations, fold

MOST_LANES = 128  # episodes played side by side. More would push a transformer's memory out of the cache


def with_actions_of(data: Dataset, policy: Policy) -> Dataset:
    """The same log, under a task that also has the policy's actions, so that those it lacks can be noticed."""
    ours, theirs = data.task.actions, policy.task.actions
    if isinstance(ours, DiscreteActions) and isinstance(theirs, DiscreteActions):
        if not set(ours.labels) & set(theirs.labels):
            raise StitchError(f"The policy answers with {theirs.labels}, but the log has {ours.labels}.")
        wider = DiscreteActions(labels=tuple(sorted({*ours.labels, *theirs.labels})))
        places, masks = wider.encode(ours.labels), None
        if data.action_masks is not None:
            masks = np.ones((data.steps, wider.size), bool)
            masks[:, places] = data.action_masks
        task = data.task.model_copy(update={"actions": wider})
        return replace(data, task=task, actions=places[data.actions], action_masks=masks)
    if isinstance(ours, ContinuousActions) and isinstance(theirs, ContinuousActions):
        order = _action_order(theirs, ours)
        low, high = np.array(theirs.low)[order], np.array(theirs.high)[order]
        bounds = {"low": np.minimum(ours.low, low), "high": np.maximum(ours.high, high)}
        actions = ours.model_copy(update={key: tuple(bound.tolist()) for key, bound in bounds.items()})
        return replace(data, task=data.task.model_copy(update={"actions": actions}))
    raise StitchError(f"The policy's actions are {theirs.kind}, but the log's are {ours.kind}.")


def shadow(policy: Policy, data: Dataset, start: Callable[[int], Any]) -> Tensor:
    """The policy's encoded actions at a replay's rows: each episode's steps, then its final observation.

    The policy is told of the logged actions and rewards, as when a driver overrides it at every step.
    `start(batch)` makes its agent.
    """
    starts = data.offsets[:-1] + np.arange(data.episodes)

    def by_row(steps: NDArray[Any], finals: Any) -> NDArray[Any]:
        return np.insert(steps, data.offsets[1:], finals, axis=0)

    last = data.observations[data.offsets[1:] - 1]
    finals = np.where(data.has_final[:, None], data.final_observations, last)
    seen = _as_seen(by_row(data.observations, finals), data.task.observations, policy.task.observations)
    rewards, logged = by_row(data.rewards, 0), by_row(data.actions, 0)
    masks = None if data.action_masks is None else by_row(data.action_masks, True)
    ours, theirs = data.task.actions, policy.task.actions
    if isinstance(ours, DiscreteActions) and isinstance(theirs, DiscreteActions):
        masks = None if masks is None else masks[:, ours.encode(theirs.labels)]
    elif isinstance(ours, ContinuousActions) and isinstance(theirs, ContinuousActions):
        logged = logged[:, _action_order(ours, theirs)]
    executed = ours.decode(logged)

    lanes, fresh = _pack(starts, data.lengths + 1), np.zeros(len(seen), bool)
    fresh[starts] = True
    agent, answers = start(lanes.shape[1]), list[NDArray[Any]]()
    for rows in lanes:
        before = executed[rows - 1] if answers else None
        if before is not None and isinstance(theirs, DiscreteActions):
            # A policy cannot be told of an action that its own log never had.
            before = np.where(np.isin(before, theirs.labels), before, answers[-1])
        allowed = None if masks is None else masks[rows]
        answers.append(agent.act(seen[rows], rewards[rows - 1], fresh[rows] | (rows < 0), before, allowed))

    rows = lanes.ravel()
    actions = np.concatenate(answers)[rows >= 0][np.argsort(rows[rows >= 0])]
    if isinstance(ours, ContinuousActions) and isinstance(theirs, ContinuousActions):
        actions = actions[:, _action_order(theirs, ours)]
    return torch.from_numpy(ours.encode(actions))


def _pack(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Episodes end to end in lanes of nearly equal length -> rows [T, lanes], with -1 where a lane is idle."""
    count = min(MOST_LANES, math.ceil(lengths.sum() / lengths.max()))
    ends, places = [(0, lane) for lane in range(count)], []
    for episode in np.argsort(-lengths, kind="stable"):
        end, lane = ends[0]
        heapq.heapreplace(ends, (end + int(lengths[episode]), lane))
        places.append((episode, end, lane))
    lanes = np.full((max(ends)[0], count), -1)
    for episode, end, lane in places:
        lanes[end : end + lengths[episode], lane] = starts[episode] + np.arange(lengths[episode])
    return lanes


def _as_seen(observations: NDArray[Any], logged: Observations, wanted: Observations) -> NDArray[Any]:
    """Encoded observations [N, D] with the columns that a policy sees, in its order."""
    if not (logged.columns and wanted.columns):
        if logged.shape != wanted.shape:
            raise StitchError(f"The policy sees {wanted.shape} numbers, but the log has {logged.shape}.")
        return observations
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
    padded = np.pad(observations, [(0, 0), (0, 1)])  # zeros, for categories that this log lacks
    return padded[:, [given.get(_key(name), -1) for name in wanted.names]]


def _key(name: str) -> tuple[str, str]:
    column, _, category = name.partition("=")
    return fold(column), category


def _action_order(given: ContinuousActions, wanted: ContinuousActions) -> list[int]:
    """For each of `wanted`'s columns, its place among `given`'s."""
    names, others = list(map(fold, given.names)), list(map(fold, wanted.names))
    if sorted(names) == sorted(others):
        return [names.index(name) for name in others]
    if given.size != wanted.size or (given.size > 1 and given.columns and wanted.columns):
        raise StitchError(f"The policy's and the log's actions differ: {given.names} and {wanted.names}.")
    return list(range(given.size))
