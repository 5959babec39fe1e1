"""Who acts while a log is made."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stitchrl.envs.actions import ActionMap, columns, first_action, flatten, unflatten
from stitchrl.envs.batch import EnvBatch
from stitchrl.errors import StitchError
from stitchrl.policy.policy import Policy

Behaviour = Policy | Callable[[Any], Any] | Literal["driver"] | None
LONGEST_HOLD = 100


class NoisyPlayer:
    """A policy, a function of one observation, the simulator's driver or nobody, overridden by random actions.

    A share `noise` of the decisions are random. With `hold`, a random action lasts for a heavy-tailed number of
    steps (εz-greedy, Dabney et al. 2021), which reaches states that step-by-step dithering never does.
    """

    def __init__(
        self, behaviour: Behaviour, envs: EnvBatch, seeds: Sequence[int], noise: float, hold: bool = False
    ) -> None:
        space, batch = envs.about.action_space, len(seeds)
        self.envs, self.rows = envs, list(range(batch))
        self.behaviour, self.noise, self.hold = behaviour, 1.0 if behaviour is None else noise, hold
        self.space, self.columns, self.agent = space, columns(space), None
        if isinstance(behaviour, Policy):
            self.agent = behaviour.start(batch, seeds[0], first_action=first_action(space))
            self.map = ActionMap(behaviour.task.actions, space)
        # Each episode draws apart, so that a log does not depend on how many were played at once. Not from
        # the seed itself, which the environment and the agent draw from.
        self.randoms = [np.random.default_rng([seed, 1]) for seed in seeds]
        self.samplers = [copy.deepcopy(space) for _ in seeds]
        for sampler, random in zip(self.samplers, self.randoms, strict=True):
            sampler.seed(int(random.integers(2**31)))
        self.held = np.zeros(batch, dtype=np.int64)  # steps for which each row's random action still stands
        self.last = np.zeros((batch, len(self.columns)))  # as `flatten` gives them
        self.executed: NDArray[Any] | None = None

    def act(self, observations: list[Any], rewards: list[float], *, masks: Any) -> list[Any]:
        chosen = self._choose(observations, rewards, masks)
        actions = chosen.copy()
        for row, mask in enumerate([None] * len(actions) if masks is None else masks):
            random, sampler = self.randoms[self.rows[row]], self.samplers[self.rows[row]]
            if self.held[row] and (mask is None or mask[int(self.last[row, 0]) - first_action(self.space)]):
                self.held[row] -= 1
                actions[row] = self.last[row]
            elif random.random() < self.noise:
                self.held[row] = min(random.zipf(2), LONGEST_HOLD) - 1 if self.hold else 0
                drawn = sampler.sample(None if mask is None else mask.astype(np.int8))
                actions[row] = flatten(self.space, drawn)
        self.last = actions
        if self.agent:  # a policy cannot be told of a label that its own log never had
            self.executed = np.where(self.map.knows(actions), actions, chosen)
        return unflatten(self.space, actions)

    def keep(self, rows: list[int]) -> None:
        self.held, self.last, self.rows = self.held[rows], self.last[rows], [self.rows[row] for row in rows]
        if self.agent and self.executed is not None:
            self.agent.keep(rows)
            self.executed = self.executed[rows]

    def _choose(self, observations: list[Any], rewards: list[float], masks: Any) -> NDArray[Any]:
        if self.agent:
            executed = None if self.executed is None else self.map.to_policy(self.executed)
            return self.map.to_env(self.agent.act(observations, rewards, executed=executed, masks=masks))
        if self.behaviour == "driver":
            answers = self.envs.call("driver_action", {row: {} for row in self.rows})
            return np.stack([self._checked(answer) for answer in answers])
        if callable(self.behaviour):
            # Copies, because the function might change what the log has recorded.
            return np.stack([self._checked(self.behaviour(seen)) for seen in copy.deepcopy(observations)])
        return self.last

    def _checked(self, answer: Any) -> NDArray[Any]:
        with suppress(TypeError, ValueError, LookupError):
            action = flatten(self.space, answer)
            # Continuous actions may pass their bounds: environments clip them.
            if all(
                column.holds(value) if column.discrete else np.isfinite(value)
                for column, value in zip(self.columns, action, strict=True)
            ):
                return action
        raise StitchError(f"The policy answered {answer!r}, which is not an action of {self.space}.")
