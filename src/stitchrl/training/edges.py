"""Keeping a policy away from the edge of its log.

Taking the best logged action at every step walks a policy outwards, to the closest shave that the log shows and
then past it. No critic sees that, because the log holds nothing of what lies beyond. So steps to the edge pay a toll.
"""

import copy

import torch
from torch import Tensor

from stitchrl.training.replay import Replay, in_chunks

LANDMARKS, NEIGHBOURS = 2048, 16  # logged states that distances are taken to, and the nearest that count
INSIDE, OUTERMOST = 0.8, 0.98  # the shares of the states at which the toll starts, and is whole


def edges(replay: Replay) -> Tensor:
    """From 0 to 1, how far out each row's state lies, [rows].

    That goes by its local outlier factor (Breunig et al. 2000): its distance from its neighbours, over theirs from
    their own. Plain distance would mark all of a thinly logged region, where the best episodes often are.
    """
    steps, states = replay.steps(), replay.observations
    picks = torch.randperm(len(steps), generator=torch.Generator().manual_seed(0))[:LANDMARKS]
    landmarks = states[steps[picks.to(steps.device)]]

    def nearest(points: Tensor) -> tuple[Tensor, Tensor]:
        distances, indices = torch.cdist(points, landmarks).topk(NEIGHBOURS, largest=False, sorted=False)
        return distances.mean(1) + 0.01, indices  # states may repeat exactly

    def factor(points: Tensor) -> Tensor:
        distances, indices = nearest(points)
        return distances / usual[indices].mean(1)

    usual, _ = nearest(landmarks)
    factors = in_chunks(factor, states)
    inside, outermost = (
        factors[steps].sort().values[[int(share * len(steps)) for share in (INSIDE, OUTERMOST)]]
    )
    return ((factors - inside) / (outermost - inside).clamp(min=0.1)).clamp(0, 1)


def with_tolls(replay: Replay, caution: float) -> Replay:
    """The same log, in which a step to the very edge costs `caution` times a usual reward.

    Labels do not drift, images have no distances, and a handful of states have no inside.
    """
    rewards = replay.rewards[replay.steps()]
    if not caution or replay.sizes.discrete or replay.scaling.vision or len(rewards) < 10 * NEIGHBOURS:
        return replay
    # The mean keeps the tolls on the way to a rare prize below it. The spread keeps an offset from counting.
    usual = torch.minimum(rewards.abs().mean(), 4 * rewards.std())
    tolled = copy.copy(replay)
    tolled.rewards = replay.rewards - caution * usual * edges(replay).roll(-1) * (replay.remaining > 1)
    return tolled
