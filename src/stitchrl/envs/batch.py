"""Copies of one environment that are stepped together: here, in worker processes, or as a Gymnasium vector."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from stitchrl.envs.actions import ActionMap
from stitchrl.envs.simulators import Env
from stitchrl.errors import StitchError

type Vector = VectorEnv[Any, Any, Any]
type Start = tuple[Any, dict[str, Any]]  # as from `Env.reset`
type Step = tuple[Any, Any, bool, bool, dict[str, Any]]  # as from `Env.step`

_INFOS = ("action_mask", "lives", "driving")  # all that playing reads


class EnvInfo(NamedTuple):
    observation_space: gymnasium.Space[Any]  # of one environment
    action_space: gymnasium.Space[Any]
    time_limit: int | None
    frame_rate: float | None

    @classmethod
    def of(cls, env: Env | Vector) -> Self:
        seen, actions = (
            (env.single_observation_space, env.single_action_space)
            if isinstance(env, VectorEnv)
            else (env.observation_space, env.action_space)
        )
        limit = env.spec.max_episode_steps if env.spec else None
        return cls(seen, actions, limit, env.metadata.get("render_fps"))


class EnvBatch(ABC):
    """Each environment is a row. Rows are reset together, and drop out as their episodes end."""

    count: int
    about: EnvInfo
    actions: ActionMap  # of the policy that they were opened for, if any

    def step_limit(self, longest_logged: int = 0) -> int:
        """The time limit. Without one, a bound that keeps a stuck policy from running for ever."""
        return self.about.time_limit or max(10_000, 10 * longest_logged)

    def reset(self, seeds: Sequence[int]) -> list[Start]:
        """The first rows, one for each seed."""
        return self.call("reset", {row: {"seed": seed} for row, seed in enumerate(seeds)})

    def step(self, actions: Mapping[int, Any]) -> list[Step]:
        return self.call("step", {row: {"action": action} for row, action in actions.items()})

    @abstractmethod
    def call(self, method: str, calls: Mapping[int, Mapping[str, Any]]) -> list[Any]:
        """`method`'s result for each of the rows, which are given with their keyword arguments."""


class LocalEnvs(EnvBatch):
    def __init__(self, envs: Sequence[Env]) -> None:
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise StitchError(
                "The function must make a new environment on each call: several are played at once."
            )
        self._envs, self.count, self.about = envs, len(envs), EnvInfo.of(envs[0])

    def call(self, method: str, calls: Mapping[int, Mapping[str, Any]]) -> list[Any]:
        if method == "step":  # by position, and without a search through the wrappers
            return [self._envs[row].step(given["action"]) for row, given in calls.items()]
        return [self._envs[row].get_wrapper_attr(method)(**given) for row, given in calls.items()]


class VectorEnvs(EnvBatch):
    """A vector steps all its rows, so those that have ended play on at random, unseen."""

    def __init__(self, vector: Vector) -> None:
        self._vector, self.count, self.about = vector, vector.num_envs, EnvInfo.of(vector)
        self._infos: dict[str, Any] = {}

    def reset(self, seeds: Sequence[int]) -> list[Start]:
        seen, self._infos = self._vector.reset(seed=seeds[0])  # row i takes seed + i
        return [(own, self._info(row)) for row, own in enumerate(self._rows(seen)[: len(seeds)])]

    def step(self, actions: Mapping[int, Any]) -> list[Step]:
        space, vector = self.about.action_space, self._vector
        rows = [actions[row] if row in actions else self._any_action(row) for row in range(self.count)]
        batch: Any = create_empty_array(space, self.count)
        seen, rewards, terminated, truncated, self._infos = vector.step(concatenate(space, rows, batch))
        seen, ended = self._rows(seen), np.logical_or(terminated, truncated)
        for row in np.flatnonzero(self._infos.get("_final_obs", ())):  # these have been reset already
            seen[row] = self._infos["final_obs"][row]
        steps = [
            (seen[row], rewards[row], bool(terminated[row]), bool(truncated[row]), self._info(row))
            for row in actions
        ]
        if ended.any() and vector.metadata.get("autoreset_mode") == AutoresetMode.DISABLED:
            self._infos = vector.reset(options={"reset_mask": ended})[1]
        return steps

    def call(self, method: str, calls: Mapping[int, Mapping[str, Any]]) -> list[Any]:
        answers = getattr(self._vector, method)() or [None] * self.count
        return [answers[row] for row in calls]

    def _rows(self, observations: Any) -> list[Any]:
        return list(iterate(self._vector.observation_space, observations))

    def _info(self, row: int) -> dict[str, Any]:
        given = [key for key in _INFOS if key in self._infos]
        present = np.ones(self.count, dtype=bool)
        return {key: self._infos[key][row] for key in given if self._infos.get(f"_{key}", present)[row]}

    def _any_action(self, row: int) -> Any:
        mask = self._info(row).get("action_mask")
        return self.about.action_space.sample(None if mask is None else np.asarray(mask, dtype=np.int8))
