"""The one in-memory form of a log."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import JsonValue

from stitchrl.data.encoding import as_array
from stitchrl.data.options import Options
from stitchrl.data.origin import Origin, Places
from stitchrl.data.rows import Rows
from stitchrl.spaces import DiscreteActions, Environment, Task

PER_STEP = ("observations", "actions", "rewards", "action_masks", "action_probs")
PER_EPISODE = ("terminated", "final_observations", "has_final", "earlier_rewards")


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
    action_probs: NDArray[np.float32] | None = None  # [N]: the logging policy's probability or density
    earlier_rewards: NDArray[np.float32] | None = None  # [E]: earned before the first state that the log kept
    origin: Origin | None = None

    @staticmethod
    def from_arrays(
        *,
        observations: Any,
        actions: ArrayLike,
        rewards: ArrayLike,
        terminals: ArrayLike | None = None,
        timeouts: ArrayLike | None = None,
        next_observations: Any = None,
        action_masks: ArrayLike | None = None,
        action_probs: ArrayLike | None = None,
        dones: ArrayLike | None = None,
        env: str | Environment | None = None,
        discrete: bool | None = None,
        **options: Any,
    ) -> "Dataset":
        """Flat arrays with one row for each step, as in D4RL. The other options are those of `load`.

        `observations` may be named arrays, and may have one more row in each episode. `dones` is for a log
        with one flag for both terminals and time limits. `action_masks` has a column for each action number,
        or for each logged action. Arrays that already have the right type are shared, not copied.
        """
        from stitchrl.data.build import build

        rows = Rows(
            places=Places.count("the arrays", len(as_array(rewards, "rewards"))),
            observations=observations,
            next_observations=next_observations,
            actions=actions,
            rewards=rewards,
            terminals=terminals,
            timeouts=timeouts,
            dones=dones,
            action_masks=action_masks,
            action_probs=action_probs,
        )
        return build(rows, Options(env=env, discrete=discrete, **options))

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
        returns = np.add.reduceat(self.rewards, self.offsets[:-1], dtype=np.float64)
        return returns if self.earlier_rewards is None else returns + self.earlier_rewards

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that training sees. Names of files, columns and environments do not count."""
        labels = self.task.actions.labels if isinstance(self.task.actions, DiscreteActions) else None
        digest = hashlib.sha256(repr((labels, self.sequential)).encode())
        for name in (*PER_STEP, "offsets", *PER_EPISODE):
            if name != "action_probs" and (array := getattr(self, name)) is not None:
                digest.update(f"{name}{array.dtype}{array.shape}".encode())
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()
