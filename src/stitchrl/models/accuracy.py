"""How far ahead a world model predicts episodes that it was not fitted to, given only their actions."""

from typing import NamedTuple

import torch
from torch import Tensor

from stitchrl.models.dynamics import Dynamics, Surprise, goes_on
from stitchrl.models.trips import Trips
from stitchrl.training.replay import Replay

HORIZONS = (1, 2, 5, 10, 20, 50)
STARTS = 300  # for each member


class Forecasts(NamedTuple):
    """Of S starts, T steps ahead. The last column is the reward, and the others are the scaled observations."""

    predicted: Tensor  # [T, S, D + 1]
    logged: Tensor  # [T + 1, S, D + 1], from the start itself
    valid: Tensor  # [T, S]: the logged episode lasted so long

    def errors(self, horizon: int) -> tuple[Tensor, Tensor]:
        """Each column's root mean square error [D + 1], and that of predicting no change."""
        valid, logged = self.valid[horizon - 1], self.logged[horizon]
        model, still = ((own - logged)[valid] for own in (self.predicted[horizon - 1], self.logged[0]))
        return model.square().mean(0).sqrt(), still.square().mean(0).sqrt()


@torch.no_grad()
def forecast(model: Dynamics, replay: Replay, trips: Trips) -> Forecasts:
    """Without residuals: all that happens by chance counts as error."""
    usable = goes_on(replay)
    pool = (usable if usable.any() else replay.remaining > 0).nonzero()[:, 0]
    rows = pool[
        torch.multinomial(trips.left_out(pool)[:, : 2**24] + 1e-9, STARTS, replacement=True)
    ]  # [K, B]
    history, valid = model.history(replay, rows), torch.ones_like(rows, dtype=torch.bool)
    calm = Surprise(*torch.zeros(3))
    usual = replay.rewards[pool].mean().expand_as(rows)  # "no change" of the reward is its mean
    logged, steps = [torch.cat([history.now, usual[..., None]], -1)], list[tuple[Tensor, Tensor]]()
    while len(steps) < HORIZONS[-1] and (not steps or (valid & usable[rows]).sum() >= STARTS / 10):
        actions, valid = model.action_codes(replay.actions[rows]), valid & (usable[rows] | ~usable.any())
        outcome, ended = model(history, actions, calm), replay.continues[rows] == 0
        rewards, following = outcome.final_rewards.where(ended, outcome.rewards), rows + usable[rows]
        steps.append((torch.cat([outcome.observations, rewards[..., None]], -1), valid))
        logged.append(torch.cat([replay.observations[following], replay.rewards[rows, None]], -1))
        history, rows = history.push(actions, outcome.observations), following
    predicted, lasted = (torch.stack(own).flatten(1, 2) for own in zip(*steps, strict=True))
    return Forecasts(predicted, torch.stack(logged).flatten(1, 2), lasted)
