"""What a policy would have done at each logged step, given the logged history before it."""

import heapq
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.dataset import Dataset
from stitchrl.policy.policy import Policy
from stitchrl.policy.translation import Translation

MOST_LANES = 128  # episodes played side by side. More would push a transformer's memory out of the cache


def shadow(
    policy: Policy, data: Dataset, start: Callable[[int], Any]
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """The policy's actions at each episode's steps and final observation, and whether the log has their labels.

    The policy is told of the logged actions and rewards, as when a driver overrides it at every step.
    `start(batch)` makes its agent. The actions are encoded as the log's are.
    """
    starts, translation = data.offsets[:-1] + np.arange(data.episodes), Translation(policy.task, data.task)

    def by_row(steps: NDArray[Any], finals: Any) -> NDArray[Any]:
        return np.insert(steps, data.offsets[1:], finals, axis=0)

    last = data.observations[data.offsets[1:] - 1]
    finals = np.where(data.has_final[:, None], data.final_observations, last)
    seen, rewards = translation.observations(by_row(data.observations, finals)), by_row(data.rewards, 0)
    executed, told = translation.to_policy(by_row(data.actions, 0))
    masks = None if data.action_masks is None else by_row(data.action_masks, True)

    lanes, fresh = _pack(starts, data.lengths + 1), np.zeros(len(seen), bool)
    fresh[starts] = True
    agent, answers = start(lanes.shape[1]), list[NDArray[Any]]()
    for rows in lanes:
        # A policy cannot be told of a label that its own log never had.
        before = np.where(told[rows - 1], executed[rows - 1].T, answers[-1].T).T if answers else None
        allowed = translation.masks(None if masks is None else masks[rows], len(rows))
        answers.append(
            agent.act_encoded(seen[rows], rewards[rows - 1], fresh[rows] | (rows < 0), before, allowed)
        )

    rows = lanes.ravel()
    return translation.to_log(np.concatenate(answers)[rows >= 0][np.argsort(rows[rows >= 0])])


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
