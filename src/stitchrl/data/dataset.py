"""The one in-memory form of a log."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from stitchrl.spaces import Task


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """N steps in E episodes, end to end. Row i holds a state, the action taken there and its reward."""

    task: Task
    observations: NDArray[Any]  # [N, *shape]
    actions: NDArray[Any]  # [N, A] float32 in the log's units, or [N] int64 indices into the labels
    rewards: NDArray[np.float32]  # [N]
    offsets: NDArray[np.int64]  # [E + 1]: episode e is rows offsets[e] to offsets[e + 1]
    terminated: NDArray[np.bool_]  # [E]: the task ended. Otherwise only the recording did
    final_observations: NDArray[Any]  # [E, *shape]: the state after the last action; zeros where unknown
    has_final: NDArray[np.bool_]  # [E]
    action_masks: NDArray[np.bool_] | None = None  # [N, labels]: the actions that were allowed
    sequential: bool = True  # false for shuffled transitions, which are held as one-step episodes
    recipe: dict[str, JsonValue] = field(default_factory=dict)  # how `collect` made the log

    @property
    def steps(self) -> int:
        return len(self.rewards)

    @property
    def episodes(self) -> int:
        return len(self.terminated)

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    @cached_property
    def returns(self) -> NDArray[np.float64]:
        return np.add.reduceat(self.rewards, self.offsets[:-1], dtype=np.float64)
