"""The one form of every Atari log, whatever it was read from."""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stitchrl.data.dataset import Dataset
from stitchrl.envs import atari
from stitchrl.spaces import DiscreteActions, Observations, Task


@cache
def task(game: str) -> Task:
    return Task(
        observations=Observations(shape=atari.FRAME, dtype="uint8"),
        actions=DiscreteActions(labels=tuple(range(atari.ACTIONS))),
        environment=atari.environment(game),
    )


def shared_actions(game: str, indices: NDArray[np.integer]) -> NDArray[np.int64]:
    """Indices [T] into the game's minimal set -> numbers among the 18."""
    legal = atari.legal_actions(game)
    if len(odd := indices[(indices < 0) | (indices >= len(legal))]):
        raise ValueError(f"it has the action {odd[0]}, but those of {game} are 0 to {len(legal) - 1}")
    return np.array(legal)[indices]


def episode(
    game: str,
    frames: NDArray[np.uint8],
    actions: ArrayLike,
    rewards: ArrayLike,
    terminated: bool,
    lives: ArrayLike | None = None,
) -> Dataset:
    """One game of T steps, from T or T + 1 frames, actions among the 18, and the lives at T + 1 frames."""
    actions, rewards = np.asarray(actions, dtype=np.int64), np.asarray(rewards, dtype=np.float32)
    steps = len(actions)
    if not steps or len(rewards) != steps or len(frames) - steps not in (0, 1):
        raise ValueError(f"a game has {len(frames)} frames, {steps} actions and {len(rewards)} rewards")
    if not np.isfinite(rewards).all():
        raise ValueError("a reward is NaN or infinite")
    has_final = len(frames) > steps
    return Dataset(
        task=task(game),
        observations=frames[:steps],
        actions=actions,
        rewards=rewards,
        offsets=np.array([0, steps]),
        terminated=np.array([terminated], dtype=bool),
        final_observations=frames[-1:] if has_final else np.zeros_like(frames[-1:]),
        has_final=np.array([has_final]),
        action_masks=np.broadcast_to(atari.action_mask(game), (steps, atari.ACTIONS)),
        life_lost=None if lives is None else np.diff(np.asarray(lives, dtype=np.int64)) < 0,
    )
