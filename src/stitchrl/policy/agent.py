"""A policy at work: checked NumPy in, NumPy out, with the memory held between calls."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from stitchrl import capture
from stitchrl.errors import StitchError, check_at_least
from stitchrl.policy.actor import Actor, Step
from stitchrl.policy.captured import CapturedActor
from stitchrl.policy.scaling import Scaling
from stitchrl.policy.uncertainty import Uncertainty
from stitchrl.spaces import DiscreteActions, Task, flags, numbers

# Standard deviations. Far short of where float32 overflows inside a network, and NaN would pick action 0.
LARGEST_OBSERVATION = 1e12
LARGEST_REWARD = 1e15


class Agent:
    """Plays `batch` episodes side by side. Made by `Policy.start`."""

    def __init__(
        self, task: Task, scaling: Scaling, actor: Actor, batch: int, seed: int, first_action: int
    ) -> None:
        check_at_least(1, batch=batch)
        check_at_least(0, seed=seed)
        self._task, self._scaling, self._actor = task, scaling, actor
        self._first_action = first_action
        self._device = scaling.reward_gain.device
        self._random = np.random.default_rng(seed)
        self._time = np.zeros(batch, dtype=np.int64)
        self._recorder = capture.recorder(self._device) if actor.replayable else None
        self._captured: CapturedActor | None = None
        with self._device:
            self._last_actions = actor.blank_actions(batch)
            self.memory = actor.initial_memory(batch)
            self._stacks = scaling.vision.blank_stacks(batch) if scaling.vision else None

    @property
    def batch(self) -> int:
        return len(self._time)

    @property
    def uncertainty(self) -> Uncertainty:
        """Of the last `act`. Only ensembles have it."""
        members = getattr(self._actor.config, "members", 1)
        if members < 2:
            raise StitchError(
                "Only an ensemble has heads that can disagree. Train aem, rem, ensemble or qrdqn."
            )
        if not self._time.any():
            raise StitchError("The uncertainty is that of the last decision. Call act first.")
        if "disagreement" not in self.memory or (limit := self._actor.config.disagreement_limit) is None:
            raise StitchError("This policy has not been calibrated on its log. Repeat its `train` command.")
        disagreement = self.memory["disagreement"].cpu().numpy()
        attention = self.memory.get("attention", torch.full((self.batch, members), 1 / members))
        return Uncertainty(disagreement, disagreement > limit, attention.cpu().numpy())

    @torch.inference_mode()
    def act(
        self,
        observations: Any,
        rewards: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        executed: ArrayLike | None = None,
        masks: ArrayLike | None = None,
    ) -> NDArray[Any]:
        """One action for each episode. Everything is batch first, in the log's own units.

        Args:
            observations: An array, or the log's columns by name.
            rewards: What the last actions earned. Only DT and QDT need them.
            reset: True where a new episode starts with this observation.
            executed: The actions really applied at the last step, if something overrode the policy.
            masks: True for each discrete action that is allowed now.
        """
        seen, time = self._rows(self._task.observations.encode(observations)), self._time
        if reset is not None:
            time = np.where(self._each("reset", flags(reset, "reset")), 0, time)
        stacks = self._stacks
        if self._scaling.vision and stacks is not None:
            seen = stacks = self._scaling.vision.push(stacks, seen, self._rows(time))
        scaled = self._scaling.observations(seen)
        if not scaled.abs().max() < LARGEST_OBSERVATION:
            raise StitchError("An observation is absurdly far from the logged ones. Check its units.")
        last_actions = self._last_actions
        if executed is not None:
            last_actions = self._scaling.actions(self._rows(self._task.actions.encode(executed), "executed"))
        step = Step(
            observations=scaled,
            last_actions=last_actions,
            last_rewards=self._rewards(rewards, time),
            time=self._rows(time),
            allowed=None if masks is None else self._allowed(masks),
            noise=self._rows(self._random.random((self.batch, self._actor.noise_size), dtype=np.float32)),
        )
        self._last_actions, self.memory = self._actor_for(step).act(step, self.memory)
        self._time, self._stacks = time + 1, stacks
        actions = self._scaling.unscale_actions(self._last_actions)
        return self._task.actions.decode(actions.cpu().numpy())

    def keep(self, rows: ArrayLike) -> None:
        """Carry on with these rows of the batch only, as when the other episodes have ended."""
        try:
            kept = np.arange(self.batch)[np.asarray(rows)].ravel()
        except IndexError:
            kept = np.arange(0)
        if not len(kept):
            raise StitchError(f"keep takes a mask or indices of at least one of the {self.batch} rows.")
        self._time = self._time[kept]
        self._last_actions = self._last_actions[kept]
        self._stacks = None if self._stacks is None else self._stacks[kept]
        self.memory = {name: tensor[kept] for name, tensor in self.memory.items()}

    def _actor_for(self, step: Step) -> Actor | CapturedActor:
        if self._recorder and not (self._captured and self._captured.fits(step, self.memory)):
            self._captured = CapturedActor(self._actor, step, self.memory, self._recorder)
        return self._captured or self._actor

    def _rows(self, array: NDArray[Any], name: str = "observations") -> Tensor:
        if len(array) != self.batch:
            raise StitchError(f"{name} has {len(array)} rows, but the agent's batch is {self.batch}.")
        return torch.from_numpy(array.copy()).to(self._device)

    def _each(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        if values.ndim and values.size != self.batch:
            raise StitchError(f"{name} must hold one value for each of the {self.batch} episodes.")
        return values.ravel()

    def _rewards(self, rewards: ArrayLike | None, time: NDArray[np.int64]) -> Tensor:
        if rewards is None and self._actor.needs_rewards and time.any():
            raise StitchError(
                "This policy counts its target return down, so it needs the last step's rewards: "
                "act(observations, rewards). EDT needs none."
            )
        given = self._each("rewards", numbers(0 if rewards is None else rewards, "rewards"))
        values = np.where(time > 0, given, 0)
        if not (np.abs(values) < LARGEST_REWARD).all():
            raise StitchError("A reward is NaN or infinite, or absurdly large.")
        return self._scaling.rewards(self._rows(values))

    def _allowed(self, masks: ArrayLike) -> Tensor:
        if not isinstance(self._task.actions, DiscreteActions):
            raise StitchError("Action masks are for discrete actions, and this policy's are continuous.")
        allowed = self._task.actions.encode_masks(masks, self._first_action)
        if not allowed.any(1).all():
            raise StitchError(f"A mask allows none of the logged actions, {self._task.actions.labels}.")
        return self._rows(allowed, "masks")
