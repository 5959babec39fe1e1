"""Between the log's own units and the networks'."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stitchrl.errors import StitchError
from stitchrl.policy.vision import Vision, VisionConfig
from stitchrl.spaces import Task, is_constant


class Scaling(nn.Module):
    """Vectors are standardised and images encoded, continuous actions span [-1, 1], and rewards are multiplied."""

    observation_mean: Tensor
    observation_gain: Tensor
    reward_gain: Tensor
    action_low: Tensor
    action_high: Tensor
    combinations: Tensor | None

    def __init__(self, task: Task, vision: VisionConfig | None = None, combinations: Any = ()) -> None:
        """With `combinations` [N, columns], several discrete columns become one label: the row that they match."""
        super().__init__()
        if task.has_images and not vision:
            raise StitchError("This learner takes vectors of features, and these observations are images.")
        self.task = task
        self.vision = Vision(task.observations.shape, vision) if vision else None
        self.reward_clip = vision.reward_clip if vision else None
        if not vision:
            self.register_buffer("observation_mean", torch.zeros(task.observations.shape))
            self.register_buffer("observation_gain", torch.ones(task.observations.shape))
        self.register_buffer("reward_gain", torch.ones(()))
        for name, bounds in zip(("action_low", "action_high"), task.actions.bounds, strict=True):
            self.register_buffer(name, torch.tensor(bounds), persistent=False)
        table = torch.tensor(combinations, dtype=torch.float32) if len(combinations) else None
        self.register_buffer("combinations", table, persistent=False)

    def fit(self, observations: NDArray[Any], reward_size: float) -> None:
        self.reward_gain.fill_(1 / (reward_size or 1))
        if self.vision:
            self.vision.fit(observations)
            return
        mean, spread = observations.mean(0, dtype=np.float64), observations.std(0, dtype=np.float64)
        # A column that never moved taught nothing, so it must not sway an action.
        moves = ~is_constant(observations.min(0), observations.max(0))
        gain = np.divide(1, spread, out=np.zeros_like(spread), where=moves)
        self.observation_mean.copy_(torch.from_numpy(mean))
        self.observation_gain.copy_(torch.from_numpy(gain))

    def observations(self, observations: Tensor) -> Tensor:
        """Vectors [B, D], or `Vision`'s stacks of frames -> what an actor sees."""
        if self.vision:
            return self.vision(observations)
        return (observations - self.observation_mean) * self.observation_gain

    def unscale_observations(self, observations: Tensor) -> Tensor:
        return (
            torch.where(self.observation_gain > 0, observations / self.observation_gain, 0)
            + self.observation_mean
        )

    def rewards(self, rewards: Tensor) -> Tensor:
        clip = self.reward_clip
        return self.reward_gain * (rewards.clamp(-clip, clip) if clip else rewards)

    def actions(self, actions: Tensor) -> Tensor:
        """Encoded as in a dataset -> as an actor's head has them."""
        if self.combinations is not None:  # one that the log lacks counts as the nearest
            return (actions[:, None] == self.combinations).float().sum(2).argmax(1)
        if self.task.actions.kind == "discrete":
            return actions
        span = self.action_high - self.action_low
        return torch.where(span > 0, 2 * (actions - self.action_low) / span - 1, 0)

    def unscale_actions(self, actions: Tensor) -> Tensor:
        if self.combinations is not None:
            return self.combinations[actions]
        if self.task.actions.kind == "discrete":
            return actions
        return torch.lerp(self.action_low, self.action_high, (actions + 1) / 2)
