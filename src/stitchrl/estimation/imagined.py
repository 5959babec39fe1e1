"""The first witness: each held-out episode, played again in a world model with the luck that it really had."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stitchrl.estimation.results import Gain
from stitchrl.models.behaviour import Behaviour
from stitchrl.models.coverage import Coverage, Leaving
from stitchrl.models.dynamics import Dynamics, Outcome, goes_on
from stitchrl.models.ridge import huber_limits
from stitchrl.models.script import Scene, Script, ends_at_limit
from stitchrl.models.trips import Trips
from stitchrl.policy.history import History
from stitchrl.policy.policy import Policy
from stitchrl.policy.translation import Translation
from stitchrl.training.replay import Replay

MOST_STEPS, MOST_NUMBERS = 150_000, 15_000_000  # in one replay of the trips
FEWEST_REPLAYED = 60  # trips, however long they are
MOST_PLACED = 40_000  # imagined states that are looked for in the log

type Floats = NDArray[np.float64]
# Given the history, the scene, the last rewards [K, B] and which episodes still run [K, B] -> embedded actions.
type Player = Callable[[History, Scene, Tensor, Tensor], Tensor]


class Played(NamedTuple):
    """By K members in B lanes."""

    returns: Tensor  # [K, B]
    states: Tensor  # [T, K, B, D]
    running: Tensor  # [T, K, B]


class Imagined(NamedTuple):
    gain: Gain
    leaving: Leaving


class Replays:
    """Each trip is replayed twice, by the two members that were not fitted to it."""

    def __init__(self, model: Dynamics, replay: Replay, trips: Trips, whole: Trips, discount: float) -> None:
        """`whole` are the trips of all the log, whoever has seen them."""
        self.model, self.replay, self.coverage, self.discount = (
            model,
            replay,
            Coverage(replay, whole),
            discount,
        )
        budget = min(MOST_STEPS, MOST_NUMBERS // model.layout.observations)
        typical = min(trips.horizons.float().mean(), 4 * trips.lengths.float().mean())
        self.trips = trips = trips.subset(max(FEWEST_REPLAYED, int(budget / typical)))

        mine = trips.left_out(trips.first)  # [K, E]
        self.lanes = (~mine).argsort(dim=1, stable=True)[:, : int(mine.sum(1).max())]  # [K, B]: trips
        self.used = mine.gather(1, self.lanes)
        # Of a trip's two members, the first is even wherever their number allows.
        members = torch.arange(model.members)[:, None]
        self.sides = (members % 2 == 1) | ((members == model.members - 1) & (trips.folds[self.lanes] == 0))
        self.first, self.horizons = trips.first[self.lanes], trips.horizons[self.lanes] * self.used
        self.limit = replay.sizes.horizon - 1 if ends_at_limit(replay) else -1
        self._script, self._scenes = Script(model, replay, self.first), list[Scene]()
        self._seed = int(torch.randint(1 << 40, ()))
        self.logged = self._logged()
        self.returns, self.all_returns = (own.returns(replay, discount).numpy() for own in (trips, whole))

    def scene(self, time: int) -> Scene:
        """The same for every policy."""
        while len(self._scenes) <= time:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(self._seed + len(self._scenes))
                self._scenes.append(next(self._script))
        return self._scenes[time]

    def by_trip(self, values: Tensor) -> Tensor:
        """[K, B, ...] -> [2, E, ...]."""
        table = values.new_zeros(2, len(self.trips.first), *values.shape[2:])
        table[self.sides[self.used].long(), self.lanes[self.used]] = values[self.used]
        return table

    def _earned(self, outcome: Outcome, time: int) -> tuple[Tensor, Tensor]:
        ended = (outcome.ended > 0) | (self.replay.timesteps[self.first] + time == self.limit)
        return outcome.final_rewards.where(ended, outcome.rewards), ended

    @torch.no_grad()
    def _logged(self) -> Tensor:
        """The logged returns [K, B] by the model's own rewards, so that its errors there cancel out of a gain."""
        lengths, returns = self.trips.lengths[self.lanes] * self.used, torch.zeros(self.lanes.shape)
        for time in range(int(lengths.max())):
            scene = self.scene(time)
            history = self.model.history(self.replay, scene.rows)
            actions = self.model.action_codes(self.replay.actions[scene.rows])
            rewards, _ = self._earned(self.model(history, actions, scene.surprise), time)
            returns += self.discount**time * rewards * (time < lengths)
        return returns

    @torch.no_grad()
    def play(self, player: Player, scenes: Callable[[int], Scene]) -> Played:
        history, running = self.model.history(self.replay, self.first), self.horizons > 0
        returns, rewards, steps = (
            torch.zeros(running.shape),
            torch.zeros(running.shape),
            list[tuple[Tensor, Tensor]](),
        )
        while running.any():
            scene = scenes(time := len(steps))
            steps.append((history.now, running))
            actions = player(history, scene, rewards, running)
            outcome = self.model(history, actions, scene.surprise)
            rewards, ended = self._earned(outcome, time)
            returns += self.discount**time * rewards * running
            history = history.push(actions, outcome.observations)
            running = running & ~ended & (time + 1 < self.horizons)
        return Played(returns, *map(torch.stack, zip(*steps, strict=True)))

    def of_policy(self, policy: Policy, translation: Translation, seed: int) -> Imagined:
        replay, codes = self.replay, self.model.action_codes
        lanes = self.used.flatten().nonzero()[:, 0]
        agent, actions = (
            policy.start(len(lanes), seed),
            torch.zeros(self.used.numel(), self.model.layout.actions),
        )

        def player(history: History, scene: Scene, rewards: Tensor, running: Tensor) -> Tensor:
            nonlocal lanes
            if not (kept := running.flatten()[lanes]).all():
                agent.keep(kept.numpy())
                lanes = lanes[kept]
            seen = translation.observations(
                replay.scaling.unscale_observations(history.now.flatten(0, 1)[lanes]).numpy()
            )
            allowed = None if replay.allowed is None else replay.allowed[scene.rows.flatten()[lanes]].numpy()
            masks = translation.masks(allowed, len(lanes))
            chosen, _ = translation.to_log(
                agent.act_encoded(seen, rewards.flatten()[lanes].numpy(), masks=masks)
            )
            actions[lanes] = codes(replay.scaling.actions(torch.from_numpy(chosen)))
            return actions.unflatten(0, running.shape).clone()

        return self._compared(self.play(player, self.scene))

    def of_logger(self, behaviour: Behaviour) -> Imagined:
        """A model of the logger, with other episodes' luck. Its gain should be zero.

        Residuals that are the model's errors, and not chance, show here: out of their place, they wreck the
        episode. Rare jumps, such as a new set point, stay with their own episode.
        """
        rows = goes_on(self.replay).nonzero()[:, 0]
        limits = torch.zeros(len(self.model.layout.numbers))
        if len(rows):
            rows = rows[torch.randint(len(rows), (self.model.members, 1000))]
            limits = huber_limits(next(Script(self.model, self.replay, rows)).surprise.numbers.flatten(0, 1))
        others = Script(
            self.model, self.replay, self.first[:, torch.randperm(self.first.shape[1])], own=False
        )

        def scenes(time: int) -> Scene:
            scene, other = self.scene(time), next(others).surprise
            own = scene.surprise.numbers
            numbers = own.where(own.abs() > limits, other.numbers.clamp(-limits, limits))
            return scene._replace(surprise=other._replace(numbers=numbers))

        return self._compared(self.play(lambda history, scene, *_: behaviour.act(history, scene), scenes))

    def _compared(self, played: Played) -> Imagined:
        gains = self.by_trip(played.returns - self.logged).double().numpy()
        gain = paired_gain(gains, self.trips.folds.numpy(), self.returns, self.all_returns)
        # A few vast gains blur the interval. The mean is at least that of the gains cut down to size.
        most = 2 * self.all_returns.std() + max(0, np.median(gains))
        modest = paired_gain(gains.clip(max=most), self.trips.folds.numpy(), self.returns, self.all_returns)
        gain = gain._replace(low=max(gain.low, modest.low))
        return Imagined(gain, self._leaving(played))

    def _leaving(self, played: Played) -> Leaving:
        stride = min(int(played.running.sum()) // MOST_PLACED + 1, max(1, int(self.used.sum()) // 50))
        lanes = self.used.flatten().nonzero()[::stride, 0]
        # As long as the logged trips, which set the standard. A longer one has more chances to stray.
        within = torch.arange(len(played.running))[:, None, None] < self.trips.lengths[self.lanes]
        times, owners = (played.running & within).flatten(1)[:, lanes].nonzero().T
        states = played.states.flatten(1, 2)[times, lanes[owners]]
        return self.coverage.leaving(states, owners, len(lanes))


def paired_gain(gains: Floats, folds: NDArray[np.int64], logged: Floats, all_logged: Floats) -> Gain:
    """From each trip's gain by two members [2, E], of which only the second has seen the policy's episodes.

    The error has three parts: which episodes were logged, what each fit made of its own, and a gap between the two
    kinds of member. Neighbouring members share 3 of their 4 folds, so they differ by 3/4 of a fit's variance.

    A policy gains most where the logger did worst. So the gain is corrected for how the trips' `logged` returns [E]
    happen to differ from those of the whole log, unless they differ by more than chance.
    """
    count, gaps = gains.shape[1], gains[1] - gains[0]
    offset, spread, slope = logged.mean() - all_logged.mean(), logged.var(ddof=1), 0.0
    if 0 < abs(offset) < 2.5 * np.sqrt(spread / count):
        slope = np.cov(gains.mean(0), logged)[0, 1] / spread
    sampling = (gains.mean(0) - slope * logged).var(ddof=1) / count + slope**2 * all_logged.var() / len(
        all_logged
    )
    groups = [gaps[folds == fold] for fold in np.unique(folds)]
    between = np.var([group.mean() for group in groups], ddof=min(1, len(groups) - 1))
    within = np.mean([group.var(ddof=min(1, len(group) - 1)) / len(group) for group in groups])
    fitting = 4 / 3 * max(0, between - within)
    return Gain.of(gains.mean(1) - slope * offset, [(sampling, count - 2), (fitting, len(groups) - 1)])
