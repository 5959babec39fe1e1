"""What each witness says of a policy. All that does not depend on the policy is fitted once."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from stitchrl.data.dataset import Dataset
from stitchrl.data.pieces import pieces
from stitchrl.estimation.fqe import FQE, PENALTY, Critics
from stitchrl.estimation.imagined import Imagined, Replays
from stitchrl.estimation.importance import reweigh
from stitchrl.estimation.results import Gain, Importance, Interval
from stitchrl.estimation.settings import EstimateSettings
from stitchrl.estimation.shadow import shadow
from stitchrl.models.behaviour import Behaviour, usable_probabilities
from stitchrl.models.coverage import Coverage, beside
from stitchrl.models.fitting import Fitter, blank_dynamics, fit_dynamics
from stitchrl.models.trips import Trips
from stitchrl.models.units import use_known_reward
from stitchrl.policy.policy import Policy
from stitchrl.policy.translation import Translation
from stitchrl.training.loop import Loop
from stitchrl.training.replay import Replay

FARTHEST_ACTION = 1.1  # where the logged ones span [-1, 1]
MOST_STEPS = 50_000  # that a policy is played along


@dataclass(frozen=True)
class Baseline:
    """The logger, and how well the world model knows it."""

    value: Gain  # its mean return, with the interval of that
    spread: float  # between its episodes' returns
    possible: Interval  # the least and the greatest return that the logged rewards allow
    episodes: int
    horizon: int
    converged: bool  # its own fitted Q evaluation needed no bounds
    replayed: Imagined  # a model of the logger, played as a policy is
    masks_vary: bool  # which actions are allowed depends on something that the world model does not predict


@dataclass(frozen=True)
class Testimony:
    imagined: Imagined
    fitted: Gain
    converged: bool
    evidence: float  # the number of logged steps that the policy's steps are worth to FQE
    untried: float  # the share of its actions that depart further than the log has tried
    importance: Importance | None


class Witnesses:
    def __init__(
        self,
        data: Dataset,
        replay: Replay,
        trips: Trips,
        stretch: int | None,
        settings: EstimateSettings,
        quiet: bool,
    ) -> None:
        self.replay, self.settings, loop = replay, settings, Loop(quiet=quiet)
        fitter = Fitter(replay, trips, settings, loop.fit)
        self.model = model = blank_dynamics(fitter, data.task.actions.label_counts)
        self.behaviour = Behaviour(model, fitter, data)
        use_known_reward(model, replay)
        fit_dynamics(model, fitter)
        loop.fit("values", critics := Critics(model, replay, settings))

        whole, amounts = Trips.of(replay, 5, None, stretch), model.layout.amounts
        self.replays = Replays(model, replay, trips, whole, settings.discount)
        self.habits = (
            Coverage(replay, whole, model.action_codes(replay.actions)[:, :amounts]) if amounts else None
        )
        trips = trips.subset(max(60, MOST_STEPS * len(trips.first) // int(trips.lengths.sum())))
        self.fqe = FQE(critics, model, trips, fitter.weights, settings.discount)
        self.judged = pieces(data, *trips.ranges(replay))

        returns = trips.returns(replay, settings.discount).numpy()
        self.baseline = Baseline(
            value=Gain.of([returns.mean()], [(returns.var(ddof=1) / len(returns), len(returns) - 1)]),
            spread=float(self.replays.all_returns.std()),
            possible=_possible_returns(replay, trips, settings.discount),
            episodes=len(returns),
            horizon=int(trips.horizons.max()),
            converged=self.fqe.logger(PENALTY).converged,
            replayed=self.replays.of_logger(self.behaviour),
            masks_vary=replay.allowed is not None and replay.sizes.horizon > 1 and _vary(data.action_masks),
        )

    def hear(self, policy: Policy, seed: int) -> Testimony:
        replay, fqe, judged = self.replay, self.fqe, self.judged
        actions, known = shadow(policy, judged, partial(policy.start, seed=seed))
        scaled, choices = replay.scaling.actions(torch.from_numpy(actions)), replay.actions.clone()
        finals = torch.zeros(len(actions), dtype=torch.bool)
        finals[(fqe.trips.lengths + 1).cumsum(0) - 1] = True
        choices[fqe.trips.first + fqe.trips.lengths] = scaled[finals]
        choices[fqe.rows] = scaled[~finals]

        fitted = fqe.fit(choices, self.settings.extra_rounds)
        vectors = self.model.action_codes(choices[fqe.rows])
        untried = self.behaviour.untried(fqe.rows, vectors)
        if self.habits:  # between two of the logger's habits, or past them all
            amounts = vectors[:, : self.model.layout.amounts]
            _, gaps = self.habits.strays(beside(amounts, replay.observations[fqe.rows]))
            untried |= (gaps > 1) | (amounts.abs() > FARTHEST_ACTION).any(1)
        return Testimony(
            imagined=self.replays.of_policy(policy, Translation(policy.task, judged.task), seed),
            fitted=fitted.gain,
            converged=fitted.values.converged,
            evidence=fitted.values.evidence,
            untried=float(np.mean(untried.numpy() | ~known[~finals.numpy()])),
            importance=reweigh(judged, fqe, fitted.values, choices) if usable_probabilities(judged) else None,
        )


def _vary(masks: np.ndarray | None) -> bool:
    return masks is not None and bool((masks != masks[0]).any())


def _possible_returns(replay: Replay, trips: Trips, discount: float) -> Interval:
    rows = replay.steps()
    rewards, final = replay.rewards[rows].double(), replay.continues[rows] == 0
    steps = (
        (discount ** torch.arange(int(trips.horizons.max())).double()).cumsum(0)[trips.horizons - 1].mean()
    )
    if not final.any():
        return (steps * rewards.min()).item(), (steps * rewards.max()).item()
    going, last = (torch.cat([rewards[own], rewards.new_zeros(1)]) for own in (~final, final))
    return (steps * going.min() + last.min()).item(), (steps * going.max() + last.max()).item()
