"""Returns-to-go of a replay's rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from stitchrl.training.replay import Replay


def returns_to_go(
    replay: Replay, discount: float = 1.0, horizon: int | None = None, by_life: bool = False
) -> Tensor:
    """Each row's return from there on, [rows]: to the episode's end, or `by_life`, until a life is lost.

    Where rewards are costs, a recording that stops early would look like a success. So an episode that is cut
    short of `horizon`, by default the longest one, is charged its mean cost for each missing step.
    """
    rewards, (first, last) = replay.rewards.double(), replay.episode_bounds()
    lengths = last + 1 - first
    means = fold_ahead(replay, rewards, torch.add)[first] / lengths
    missing = ((horizon or replay.sizes.horizon) - lengths) * replay.continues[last].double()
    weights = missing if discount == 1 else discount * (1 - discount**missing) / (1 - discount)
    rewards[last] += means.clamp(max=0) * weights
    return fold_ahead(
        replay, rewards, torch.add, discount, _steps_to_live(replay) if by_life else None
    ).float()


def favoured_transitions(replay: Replay) -> Tensor | None:
    """Rows to draw from, each repeated 0 to 8 times, by the square of its episode's return on a scale of 0 to 1.

    That scale runs from the worst twentieth of the steps to the best, so that no outlier sets it, or over them all
    where those two tie. None where no returns differ, or the log has none.
    """
    if not replay.sequential:
        return None
    rows = replay.enough_transitions()
    returns = returns_to_go(replay)[rows - replay.timesteps[rows]]
    low, high = returns.sort().values[[len(rows) // 20, -1 - len(rows) // 20]]
    low, high = (low, high) if low < high else returns.aminmax()
    if low == high:
        return None
    heights = (returns.clamp(low, high) - low) / (high - low)
    return rows.repeat_interleave((8 * heights.square()).round().long())


def _steps_to_live(replay: Replay) -> Tensor:
    rows = torch.arange(len(replay.continues), device=replay.device)
    next_losses = torch.where(replay.continues == 0, rows, len(rows)).flip(0).cummin(0).values.flip(0)
    return torch.minimum(replay.remaining, next_losses + 1 - rows)


def fold_ahead(
    replay: Replay,
    values: Tensor,
    combine: Callable[[Tensor, Tensor], Tensor],
    discount: float = 1.0,
    remaining: Tensor | None = None,
) -> Tensor:
    """The sum or maximum of `values` [rows] from each step to its episode's end. Each pass doubles the reach."""
    values, reach, remaining = values.clone(), 1, replay.remaining if remaining is None else remaining
    while reach < replay.sizes.horizon:
        near, far = values[:-reach], discount**reach * values[reach:]
        near.copy_(torch.where(remaining[:-reach] > reach, combine(near, far), near))
        reach *= 2
    return values
