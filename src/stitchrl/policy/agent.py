"""A policy at work: checked NumPy in, NumPy out, with the memory held between calls."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from stitchrl import capture
from stitchrl.errors import StitchError, check_at_least
from stitchrl.policy.actor import Actor, Memory, Step
from stitchrl.policy.captured import CapturedActor
from stitchrl.policy.decision import Inputs, conditions, decide, initial_state
from stitchrl.policy.scaling import Scaling
from stitchrl.policy.uncertainty import Uncertainty
from stitchrl.spaces import DiscreteActions, Task, flags, numbers


class Agent:
    """Plays `batch` episodes side by side. Made by `Policy.start`."""

    def __init__(
        self,
        task: Task,
        scaling: Scaling,
        actor: Actor,
        batch: int,
        seed: int,
        first_action: int,
        masked: bool,
    ) -> None:
        check_at_least(1, batch=batch)
        check_at_least(0, seed=seed)
        self._task, self._scaling, self._actor = task, scaling, actor
        self._first_action, self._masked = first_action, masked
        self._device = scaling.reward_gain.device
        self._random = np.random.default_rng(seed)
        self._recorder = capture.recorder(self._device) if actor.replayable else None
        self._captured: CapturedActor | None = None
        with self._device:
            self._state = initial_state(scaling, actor, batch)
            self.memory = actor.initial_memory(batch)

    @property
    def batch(self) -> int:
        return len(self._state["time"])

    @property
    def uncertainty(self) -> Uncertainty:
        """Of the last `act`. Only ensembles have it."""
        members = getattr(self._actor.config, "members", 1)
        if members < 2:
            raise StitchError(
                "Only an ensemble has heads that can disagree. Train aem, rem, ensemble or qrdqn."
            )
        if not self._state["time"].any():
            raise StitchError("The uncertainty is that of the last decision. Call act first.")
        if "disagreement" not in self.memory or (limit := self._actor.config.disagreement_limit) is None:
            raise StitchError("This policy has not been calibrated on its log. Repeat its `train` command.")
        disagreement = self.memory["disagreement"].cpu().numpy()
        attention = self.memory.get("attention", torch.full((self.batch, members), 1 / members))
        return Uncertainty(disagreement, disagreement > limit, attention.cpu().numpy())

    def act(
        self,
        observations: Any,
        rewards: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        executed: Any = None,
        masks: ArrayLike | None = None,
    ) -> Any:
        """One action for each episode. Everything is batch first, in the log's own units.

        Numbers come as [batch, columns], labels as [batch], and mixed actions as a dict of those by column name.

        Args:
            observations: An array, or the log's columns by name.
            rewards: What the last actions earned. Only DT and QDT need them.
            reset: True where a new episode starts with this observation.
            executed: The actions really applied at the last step, if something overrode the policy.
            masks: True for each discrete action that is allowed now, or just True for all. A policy
                whose log had masks needs them.
        """
        space = self._task.actions
        actions = self.act_encoded(
            self._task.observations.encode(observations),
            None if rewards is None else self._each("rewards", numbers(rewards, "rewards")),
            None if reset is None else self._each("reset", flags(reset, "reset")),
            None if executed is None else space.encode(executed),
            None if masks is None else self._allowed(masks),
        )
        return space.decode(actions)

    @torch.inference_mode()
    def act_encoded(
        self,
        observations: NDArray[Any],
        rewards: NDArray[np.float32] | None = None,
        reset: NDArray[np.bool_] | None = None,
        executed: NDArray[Any] | None = None,
        masks: NDArray[np.bool_] | None = None,
    ) -> NDArray[Any]:
        """As `act`, with a row for each episode in every array, encoded as in a `Dataset` of the policy's task."""
        state = self._state
        if reset is not None:
            state = state | {"time": state["time"].masked_fill(self._rows(reset, "reset"), 0)}
        if rewards is None and self._actor.needs_rewards and state["time"].any():
            raise StitchError(
                "This policy counts its target return down, so it needs the last step's rewards: "
                "act(observations, rewards). EDT needs none."
            )
        if masks is None and self._masked:
            raise StitchError(
                "This policy's log had action masks, so it never learnt what a forbidden action does. Give "
                "act(..., masks=allowed), or masks=True where all are allowed. A simulator gives info['action_mask']."
            )
        inputs = Inputs(
            observations=self._rows(observations, "observations"),
            rewards=self._rows(np.zeros(self.batch, np.float32) if rewards is None else rewards, "rewards"),
            noise=self._rows(self._random.random((self.batch, self._actor.noise_size), np.float32), "noise"),
            masks=None if masks is None else self._rows(masks, "masks"),
            executed=None if executed is None else self._rows(executed, "executed"),
        )

        def checked(step: Step, memory: Memory) -> tuple[Tensor, Memory]:
            for met, fault in conditions(step, None if rewards is None else inputs.rewards):
                if not met.all():
                    raise StitchError(fault)
            return self._actor_for(step).act(step, memory)

        actions, self._state, self.memory = decide(self._scaling, checked, inputs, state, self.memory)
        return actions.cpu().numpy().copy()  # the caller may write to it

    def keep(self, rows: ArrayLike) -> None:
        """Carry on with these rows of the batch only, as when the other episodes have ended."""
        try:
            kept = np.arange(self.batch)[np.asarray(rows)].ravel()
        except IndexError:
            kept = np.arange(0)
        if not len(kept):
            raise StitchError(f"keep takes a mask or indices of at least one of the {self.batch} rows.")
        self._state = {name: tensor[kept] for name, tensor in self._state.items()}
        self.memory = {name: tensor[kept] for name, tensor in self.memory.items()}

    def _actor_for(self, step: Step) -> Actor | CapturedActor:
        if self._recorder and not (self._captured and self._captured.fits(step, self.memory)):
            self._captured = CapturedActor(self._actor, step, self.memory, self._recorder)
        return self._captured or self._actor

    def _rows(self, array: NDArray[Any], name: str) -> Tensor:
        if len(array) != self.batch:
            raise StitchError(f"{name} has {len(array)} rows, but the agent's batch is {self.batch}.")
        return torch.from_numpy(array.copy()).to(self._device)

    def _each(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        if values.ndim and values.size != self.batch:
            raise StitchError(f"{name} must hold one value for each of the {self.batch} episodes.")
        return np.broadcast_to(values.ravel(), self.batch)

    def _allowed(self, masks: ArrayLike) -> NDArray[np.bool_]:
        if not isinstance(space := self._task.actions, DiscreteActions):
            raise StitchError(f"Action masks are for discrete actions, and this policy's are {space.kind}.")
        if masks is True:
            return np.ones((self.batch, space.size), bool)
        return space.encode_masks(masks, self._first_action)
