"""A world model as a Gymnasium environment. Each episode starts as a logged one did, and meets that one's luck."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, Space
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from stitchrl.device import seeded
from stitchrl.errors import StitchError
from stitchrl.models.dynamics import Dynamics
from stitchrl.models.script import Script
from stitchrl.models.units import CPU
from stitchrl.policy.translation import Translation
from stitchrl.spaces import Actions, ContinuousActions, DiscreteActions, Task
from stitchrl.training.replay import Replay


def numbered(actions: Actions) -> Actions:
    """With labels that Gymnasium's `Discrete` can hold. Any but consecutive whole numbers become their places."""
    if actions.kind == "mixed":
        parts = tuple(part.model_copy(update={"space": numbered(part.space)}) for part in actions.parts)
        return actions.model_copy(update={"parts": parts})
    if actions.kind == "continuous":
        return actions
    first = actions.labels[0]
    if isinstance(first, int) and actions.labels[-1] == first + actions.size - 1:
        return actions
    return DiscreteActions(labels=tuple(range(actions.size)))


def _space(actions: Actions, shape: tuple[int, ...] | None = None) -> Space[Any]:
    if isinstance(actions, ContinuousActions):
        low, high = (
            np.reshape(bound, -1 if shape is None else shape).astype(np.float32) for bound in actions.bounds
        )
        return Box(low, high)
    if isinstance(actions, DiscreteActions):
        return Discrete(actions.size, start=int(actions.labels[0]))
    return Dict({part.name: _space(part.space, part.shape) for part in actions.parts})


class ModelVectorEnv(VectorEnv[Any, Any, Any]):
    """Observations are encoded, as a policy of `task` takes them. Each episode is played by one of the members."""

    def __init__(
        self, model: Dynamics, replay: Replay, ends_at_limit: bool, num_envs: int, task: Task
    ) -> None:
        self.model, self.replay, self.ends_at_limit, self.num_envs = model, replay, ends_at_limit, num_envs
        self.translation, self.numbered = Translation(task, replay.scaling.task), numbered(task.actions)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = Box(-np.inf, np.inf, task.observations.shape, np.float32)
        self.single_action_space = _space(self.numbered)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._first, _ = replay.episode_bounds()
        self._shape = model.members, -(-num_envs // model.members)
        self._script: Script | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._lanes = torch.from_numpy(self.np_random.permutation(np.prod(self._shape))[: self.num_envs])
        rows = self._starts()
        self._script, self._history = (
            Script(self.model, self.replay, rows),
            self.model.history(self.replay, rows),
        )
        self._time, self._over = torch.zeros_like(rows), torch.zeros_like(rows, dtype=torch.bool)
        return self._seen()

    @torch.no_grad()
    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._script is None:
            raise StitchError("Call reset before step.")
        taken = torch.zeros(self._time.numel(), self.model.layout.actions)
        taken[self._lanes] = self.model.action_codes(self.replay.scaling.actions(self._encoded(actions)))
        taken = taken.unflatten(0, self._shape).clamp(-1, 1)
        with seeded(int(self.np_random.integers(1 << 31)), CPU):
            outcome = self.model(self._history, taken, next(self._script).surprise)
        limit, fresh = self._time + 1 >= self.replay.sizes.horizon, self._over
        ended = ~fresh & ((outcome.ended > 0) | (limit & self.ends_at_limit))
        cut, rewards = ~fresh & ~ended & limit, outcome.final_rewards.where(ended, outcome.rewards) * ~fresh

        self._history = self._history.push(taken, outcome.observations)
        self._time, self._over = (self._time + 1) * ~fresh, ended | cut
        if fresh.any():
            self._script.restart(fresh, rows := self._starts())
            for own, new in zip(self._history, self.model.history(self.replay, rows), strict=True):
                own[fresh] = new[fresh]
        seen, info = self._seen()
        return seen, self._mine(rewards.double()), self._mine(ended), self._mine(cut), info

    def _encoded(self, actions: Any) -> torch.Tensor:
        """From the action space's numbers, or from the log's own labels."""
        try:
            encoded = self.numbered.encode(actions)
        except StitchError:
            encoded = self.translation.policy.actions.encode(actions)
        logged, known = self.translation.to_log(encoded)
        if len(logged) != self.num_envs or not known.all():
            raise StitchError(f"Give {self.num_envs} action(s), with labels that the model's log has.")
        return torch.from_numpy(logged)

    def _starts(self) -> torch.Tensor:
        return self._first[torch.from_numpy(self.np_random.integers(len(self._first), size=self._shape))]

    def _mine(self, values: torch.Tensor) -> NDArray[Any]:
        return values.flatten(0, 1)[self._lanes].numpy()

    def _seen(self) -> tuple[NDArray[np.float32], dict[str, Any]]:
        assert self._script
        seen = self.translation.observations(
            self._mine(self.replay.scaling.unscale_observations(self._history.now))
        )
        if self.replay.allowed is None:
            return seen, {}
        masks = self.translation.masks(self._mine(self.replay.allowed[self._script.rows]), self.num_envs)
        return seen, {"action_mask": np.asarray(masks, np.int8)}


class ModelEnv(gymnasium.Env[Any, Any]):
    def __init__(self, vector: ModelVectorEnv) -> None:
        self.vector = vector
        self.observation_space, self.action_space = (
            vector.single_observation_space,
            vector.single_action_space,
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        seen, info = self.vector.reset(seed=seed)
        return seen[0], {key: value[0] for key, value in info.items()}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        batch = {name: [own] for name, own in action.items()} if isinstance(action, dict) else [action]
        seen, rewards, ended, cut, info = self.vector.step(batch)
        return (
            seen[0],
            float(rewards[0]),
            bool(ended[0]),
            bool(cut[0]),
            {key: value[0] for key, value in info.items()},
        )
