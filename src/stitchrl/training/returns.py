"""Returns-to-go of a replay's rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from stitchrl.training.replay import Replay


def returns_to_go(replay: Replay, discount: float = 1.0, horizon: int | None = None) -> Tensor:
    """Each row's return from there on, [rows].

    Where rewards are costs, a recording that stops early would look like a success. So an episode that is cut
    short of `horizon`, by default the longest one, is charged its mean cost for each missing step.
    """
    rewards, (first, last) = replay.rewards.double(), replay.episode_bounds()
    lengths = last + 1 - first
    means = fold_ahead(replay, rewards, torch.add)[first] / lengths
    missing = ((horizon or replay.sizes.horizon) - lengths) * replay.continues[last].double()
    weights = missing if discount == 1 else discount * (1 - discount**missing) / (1 - discount)
    rewards[last] += means.clamp(max=0) * weights
    return fold_ahead(replay, rewards, torch.add, discount).float()


def fold_ahead(
    replay: Replay, values: Tensor, combine: Callable[[Tensor, Tensor], Tensor], discount: float = 1.0
) -> Tensor:
    """The sum or maximum of `values` [rows] from each step to its episode's end. Each pass doubles the reach."""
    values, reach = values.clone(), 1
    while reach < replay.sizes.horizon:
        near, far = values[:-reach], discount**reach * values[reach:]
        near.copy_(torch.where(replay.remaining[:-reach] > reach, combine(near, far), near))
        reach *= 2
    return values
