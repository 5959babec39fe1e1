"""From a world model's tensors back to the log's own units, columns and labels."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stitchrl.data.dataset import Dataset
from stitchrl.data.tables.step_reward import StepReward
from stitchrl.errors import StitchError
from stitchrl.models.dynamics import Dynamics, goes_on
from stitchrl.policy.scaling import Scaling
from stitchrl.policy.translation import action_columns
from stitchrl.spaces import Observations
from stitchrl.training.replay import Replay

CPU = torch.device("cpu")


def refuse_unfit(data: Dataset, who: str) -> None:
    if data.task.has_images:
        raise StitchError(f"{who} needs observations that are vectors, and this log's are images.")
    if not data.sequential:
        raise StitchError(
            "This log's rows are shuffled transitions, so it has no first states to start from and no known return "
            "to check against. Give whole episodes."
        )


def scaled_replay(data: Dataset) -> Replay:
    """On the CPU, with rewards in the log's units."""
    scaling = Scaling(data.task)
    scaling.fit(data.observations, 1.0)
    return Replay(data, scaling, CPU)


def encoded_actions(model: Dynamics, replay: Replay, vectors: Tensor) -> NDArray[Any]:
    """Embedded actions [N, E] -> as a dataset holds them."""
    columns = model.action_codes.decode(vectors)
    actions = columns if replay.actions.is_floating_point() else columns[:, 0].long()
    return replay.scaling.unscale_actions(actions).cpu().numpy()


def use_known_reward(model: Dynamics, replay: Replay, checked: bool = True) -> None:
    """Give the model the log's reward expression, if its own columns are enough to repeat the logged rewards."""
    with suppress(StitchError):
        reward, task = StepReward(replay.data), replay.data.task

        def known(now: Tensor, actions: Tensor, after: Tensor) -> Tensor:
            seen, then = (
                _by_column(
                    task.observations, replay.scaling.unscale_observations(own.flatten(0, -2)).cpu().numpy()
                )
                for own in (now, after)
            )
            encoded = encoded_actions(model, replay, actions.flatten(0, -2)).reshape(now[..., 0].numel(), -1)
            taken = {
                name or next(iter(reward.actions), ""): np.asarray(labels)[own.astype(int)] if labels else own
                for (name, labels), own in zip(action_columns(task.actions), encoded.T, strict=True)
            }
            rewards = (
                torch.tensor(reward(seen, taken, then), dtype=torch.float32, device=now.device).view(
                    now.shape[:-1]
                )
                * replay.scaling.reward_gain
            )
            return rewards.where(rewards.isfinite(), model.reward_range[0])

        rows = (goes_on(replay) if reward.next_observations else replay.remaining > 0).nonzero()[:, 0]
        if not len(rows):
            return
        rows = rows[:: len(rows) // 5000 + 1]
        logged, actions = replay.rewards[rows], model.action_codes(replay.actions[rows])
        repeated = known(replay.observations[rows], actions, replay.observations[rows + 1])
        # Rounding can tip a value that lies on a threshold.
        if (
            not checked
            or ((repeated - logged).abs() <= 1e-3 * model.reward_range.abs().max()).float().mean() > 0.99
        ):
            model.known_reward, model.reward_looks_ahead = known, bool(reward.next_observations)


def _by_column(space: Observations, encoded: NDArray[np.float32]) -> dict[str, NDArray[Any]]:
    blocks = np.split(encoded, np.cumsum([column.width for column in space.columns])[:-1], axis=1)
    return {
        column.name: np.asarray(column.categories)[block.argmax(1)] if column.categories else block[:, 0]
        for column, block in zip(space.columns, blocks, strict=False)
    }
