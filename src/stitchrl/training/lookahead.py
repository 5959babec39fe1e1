"""Backups over several logged steps."""

import torch

from stitchrl.training.replay import Batch, Replay


class Lookahead:
    """Turns a transition into one that spans up to `steps`, and stops short where its episode does."""

    def __init__(self, replay: Replay, steps: int, discount: float) -> None:
        usable = torch.zeros_like(replay.has_next).index_fill_(0, replay.transitions, True)
        rows = torch.arange(len(usable), device=replay.device)
        self.replay, self.rewards, self.continues = replay, replay.rewards.clone(), replay.continues.clone()
        self.ends = rows + usable
        for _ in range(steps - 1):
            going, weights = usable[self.ends], discount * self.continues
            self.rewards += going * weights * replay.rewards[self.ends]
            self.continues = torch.where(going, weights * replay.continues[self.ends], self.continues)
            self.ends = self.ends + going

    def extend(self, batch: Batch) -> Batch:
        """`continues` then holds the discount of every step but one, so `backup` serves as it is."""
        replay, ends = self.replay, self.ends[batch.rows]
        return batch._replace(
            rewards=self.rewards[batch.rows],
            continues=self.continues[batch.rows],
            next_observations=replay.observations[ends],
            next_allowed=None if replay.allowed is None else replay.allowed[ends],
        )
