"""Batches of consecutive steps, with their returns-to-go, for the transformers."""

from typing import NamedTuple

import torch
from torch import Tensor

from stitchrl.errors import StitchError
from stitchrl.training.distributed import process_group
from stitchrl.training.replay import Replay, draw
from stitchrl.training.returns import returns_to_go


class Window(NamedTuple):
    """B windows of T steps. A shorter one is padded with copies of its last step."""

    rows: Tensor  # [B, T]
    valid: Tensor  # [B, T]: false on padding
    weights: Tensor  # [B, T]: of the valid steps in a mean
    observations: Tensor  # [B, T, D]
    actions: Tensor  # [B, T, A] or [B, T]
    to_go: Tensor  # [B, T]
    timesteps: Tensor  # [B, T]
    allowed: Tensor | None  # [B, T, A]
    next_observations: Tensor  # [B, T, D]
    next_weights: Tensor  # [B, T]: of the valid steps whose next observation is known


def even_weights(counted: Tensor) -> Tensor:
    """Weights whose sums, averaged over the processes, give the mean over every process's `counted` steps."""
    return counted / process_group().mean(counted.sum(dtype=torch.float32)).clamp(min=1e-6)


class WindowSampler:
    def __init__(self, replay: Replay, length: int, discount: float = 1.0, by_life: bool = False) -> None:
        if not replay.sequential:
            raise StitchError(
                "This log's rows are shuffled transitions, and a transformer learns from steps in order. "
                "Give it whole episodes, or use a Q-learning method such as iql."
            )
        self.replay = replay
        self.steps = replay.steps()
        self.offsets = torch.arange(length, device=replay.device)
        self.to_go = returns_to_go(replay, discount, by_life=by_life)

    def sample(self, size: int) -> Window:
        """Windows that start at any step, so that short histories near an episode's end are learnt too."""
        starts = draw(self.steps, size)
        return self.gather(starts, self.replay.remaining[starts])

    def sample_by_end(self, size: int) -> Window:
        """Windows that end at any step, and reach back as far as they can."""
        ends = draw(self.steps, size)
        lengths = (self.replay.timesteps[ends] + 1).clamp(max=len(self.offsets))
        return self.gather(ends + 1 - lengths, lengths)

    def gather(self, starts: Tensor, most_steps: Tensor) -> Window:
        replay = self.replay
        rows = starts[:, None] + torch.minimum(self.offsets, most_steps[:, None] - 1)
        valid = self.offsets < most_steps[:, None]
        return Window(
            rows=rows,
            valid=valid,
            weights=even_weights(valid),
            observations=replay.observations[rows],
            actions=replay.actions[rows],
            to_go=self.to_go[rows],
            timesteps=replay.timesteps[rows],
            allowed=None if replay.allowed is None else replay.allowed[rows],
            next_observations=replay.observations[rows + 1],
            next_weights=even_weights(valid & replay.has_next[rows]),
        )
