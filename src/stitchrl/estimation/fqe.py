"""The second witness: fitted Q evaluation (Le et al. 2019), with the steps left.

Networks learn features from the logger's values. A policy's values are linear in those, so that each backup is a
least-squares fit in closed form (Lagoudakis and Parr 2003), and a thousand backups add no noise of training.
"""

from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stitchrl.estimation.results import Gain
from stitchrl.estimation.settings import EstimateSettings
from stitchrl.models.dynamics import Dynamics, at_limit, goes_on
from stitchrl.models.predictor import FARTHEST
from stitchrl.models.ridge import standardiser
from stitchrl.models.script import ends_at_limit
from stitchrl.models.trips import Trips
from stitchrl.nets.mlp import mlp
from stitchrl.training.method import Learner, Phase, Sync, Terms, frozen_copy
from stitchrl.training.replay import Replay, in_chunks
from stitchrl.training.returns import fold_ahead

NETWORKS = 3
DISCOUNTS = (0.0, 0.8, 0.95, 0.99)  # of the values that the features are learnt from
PENALTY = 1e-3
FEWEST_LAST = 12
MOST_NUMBERS = 40_000_000  # of the inputs that the networks train on
STRETCHED = 0.1  # with more of a value than this held in by its bounds, the backups have not converged


class Critics(Learner):
    """The logger's own values, of the rewards and of the steps lived, at several discounts."""

    settings: EstimateSettings

    def __init__(self, model: Dynamics, replay: Replay, settings: EstimateSettings) -> None:
        rows = replay.steps()[: MOST_NUMBERS // (model.layout.features + model.layout.actions)]
        steps = min(settings.steps, max(300, 20 * len(rows) // settings.batch_size), 1500)
        super().__init__(replay, settings.model_copy(update={"steps": steps}))
        inputs = in_chunks(lambda own: model.logged_inputs(replay, own), rows)
        self.mean, self.gain = standardiser(inputs)
        self.inputs = self.standardise(inputs)
        self.following = torch.arange(len(rows)).add(replay.remaining[rows] > 1).clamp(max=len(rows) - 1)

        ends = (replay.continues == 0) & ~at_limit(replay, torch.arange(len(replay.continues)))
        centred = (replay.rewards - replay.rewards[rows].mean()) * (replay.remaining > 0)
        signals = [
            (signal, discount)
            for signal in [centred, *[ends.float()] * bool(ends.any())]
            for discount in DISCOUNTS
        ]
        sizes = [
            fold_ahead(replay, signal, torch.add, discount)[rows].std().nan_to_num().clamp(min=1e-9)
            for signal, discount in signals
        ]
        self.rewards = torch.stack([signal[rows] for signal, _ in signals], 1) / torch.stack(sizes)
        self.discounts = torch.tensor([discount for _, discount in signals]) * replay.continues[rows, None]
        self.net = mlp(inputs.shape[1], settings.hidden, len(signals), members=NETWORKS, layer_norm=True)
        self.targets = frozen_copy(self.net)

    def standardise(self, inputs: Tensor) -> Tensor:
        return ((inputs - self.mean) * self.gain).clamp(-FARTHEST, FARTHEST)

    def sample(self) -> Tensor:
        return torch.randint(len(self.inputs), (NETWORKS, self.settings.batch_size))

    def phases(self) -> list[Phase]:
        return [Phase(self.loss, [self.net], betas=(0.9, 0.99))]

    def syncs(self) -> list[Sync]:
        return [Sync(self.net, self.targets, self.settings.target_rate)]

    def loss(self, rows: Tensor) -> Terms:
        with torch.no_grad():
            later = self.targets(self.inputs[self.following[rows]])
        targets = self.rewards[rows] + self.discounts[rows] * later
        return {"bellman": (self.net(self.inputs[rows]) - targets).square().mean()}

    @torch.no_grad()
    def features(self, inputs: Tensor) -> Tensor:
        """[N, I] -> [NETWORKS, N, I + hidden]."""
        standard = self.standardise(inputs).expand(NETWORKS, -1, -1)
        return torch.cat([standard, self.net[:-1](standard)], -1)


class Moments(NamedTuple):
    """What the backups need of a policy. Each network has them for all the trips, and then without each fold."""

    firsts: Tensor  # [NETWORKS, 1 + K, F]: the mean features of its first steps
    following: Tensor  # [NETWORKS, 1 + K, F, F]: the logged steps' features, times those of its next steps


class Values(NamedTuple):
    totals: Tensor  # [NETWORKS, 1 + K]
    converged: bool  # a bound held the value in at few of the policy's steps
    evidence: float  # the number of logged steps that the policy's steps are worth
    rewards: Tensor  # [NETWORKS, F]: the reward's coefficients
    backups: Tensor  # [NETWORKS, F, F]: from the coefficients of the next value to those of this one


class Fitted(NamedTuple):
    gain: Gain
    values: Values


class FQE:
    """On the steps of `trips` alone, each with a weight [rows]."""

    def __init__(
        self, critics: Critics, model: Dynamics, trips: Trips, weights: Tensor, discount: float
    ) -> None:
        replay = critics.replay
        self.critics, self.model, self.replay, self.trips, self.discount = (
            critics,
            model,
            replay,
            trips,
            discount,
        )
        self.rows, owners = trips.steps()
        rows, folds = self.rows, trips.folds[owners]
        self.groups = [(folds == fold).nonzero()[:, 0] for fold in folds.unique()]
        self.start_folds = trips.folds == folds.unique()[:, None]  # [K, E]
        self.continues = replay.continues[rows]
        self.next_rows = (rows + 1).where(goes_on(replay)[rows], rows)  # or itself, where that is not known
        # Where a task ends on time, its last step says nothing of the others, and has a fit of its own.
        last = at_limit(replay, rows) & (replay.sizes.horizon > 1 and ends_at_limit(replay))
        self.weights = weights[rows] * ~last

        self.mean = torch.zeros(())
        self.mean = self.features(rows, replay.actions)[..., 1:].mean(1, keepdim=True)
        self.taken = self.features(rows, replay.actions)  # [NETWORKS, N, F]
        self.extremes = self.taken.abs().amax(1)[:, None].clamp(min=1)
        rewards = replay.rewards[rows, None].expand(NETWORKS, -1, -1)
        self.grams, self.earnings = (self._moments(own, self.weights) for own in (self.taken, rewards))
        self.last_earnings = None
        if last.sum() >= FEWEST_LAST:
            grams, earnings = (self._moments(own, weights[rows] * last) for own in (self.taken, rewards))
            self.last_earnings = (_inverse(grams, 10 / int(last.sum())) @ earnings)[..., 0]
        self.reward_range = replay.rewards[replay.steps()].aminmax()
        # The share of the trips that have each number of steps.
        times = torch.arange(int(trips.horizons.max()))
        self.shares = 1 - trips.horizons.bincount().cumsum(0)[: len(times)] / len(trips.horizons)

        # The log has no action at a final observation, so the last one stands in.
        logged, finals = replay.actions.clone(), (replay.remaining == 0).nonzero()[:, 0]
        logged[finals] = logged[finals - 1]
        self.logger = cache(partial(self.values, self.moments(logged)))

    def features(self, rows: Tensor, actions: Tensor) -> Tensor:
        """Of the `actions` [all rows] at some rows -> [NETWORKS, N, F], with a constant first."""
        history = self.model.history(self.replay, rows).features()
        raw = self.critics.features(torch.cat([history, self.model.action_codes(actions[rows])], -1))
        return torch.cat([torch.ones_like(raw[..., :1]), raw - self.mean], -1)

    def _moments(self, values: Tensor, weights: Tensor) -> Tensor:
        """The mean of the features times `values` [NETWORKS, N, V] -> [NETWORKS, 1 + K, F, V]."""
        sums = torch.stack(
            [
                (self.taken[:, own] * weights[own, None]).double().mT @ values[:, own].double()
                for own in self.groups
            ],
            1,
        )
        totals = torch.stack([weights[own].sum() for own in self.groups]).double() + 1e-9
        return _without_each(sums) / _without_each(totals[None])[..., None, None]

    def moments(self, choices: Tensor) -> Moments:
        """Of whoever would take `choices` [rows]."""
        firsts = _without_each(self.start_folds.double() @ self.features(self.trips.first, choices).double())
        following = self._moments(
            self.features(self.next_rows, choices) * self.continues[:, None], self.weights
        )
        return Moments(firsts / firsts[..., :1], following)

    def values(self, moments: Moments, penalty: float) -> Values:
        """The backups run forwards, on the features' mean at each step.

        So the bounds can be plain ones: episodes never come back to life, and a step's mean reward lies within the
        logged ones.
        """
        inverses = _inverse(self.grams, penalty)
        earnings, backups = (inverses @ self.earnings)[..., 0], inverses @ moments.following
        means = moments.firsts[..., None, :]  # [NETWORKS, 1 + K, 1, F]
        totals, visits = torch.zeros_like(means[..., 0, 0]), torch.zeros_like(means[:, 0, 0])
        bounded = 0.0
        for time, share in enumerate(self.shares.tolist()):
            weight, alive = share * self.discount**time, means[..., 0, 0]
            paying = self.last_earnings if time == self.replay.sizes.horizon - 1 else None
            rewards = (means[..., 0, :] * (earnings if paying is None else paying)).sum(-1)
            possible = rewards.clamp(alive * self.reward_range.min, alive * self.reward_range.max)
            totals += weight * possible
            visits += weight * means[:, 0, 0]
            means = means @ backups
            lives = means[..., 0, 0]
            size = (means[..., 0, :] / self.extremes).abs()[..., 1:].amax(-1)
            shrink = (alive / lives.maximum(size / 1.1).clamp(min=1e-30)).clamp(max=1) * (lives > 0)
            means = means * shrink[..., None, None]
            stretched = (possible - rewards).abs() > 0.01 * alive * (
                self.reward_range.max - self.reward_range.min
            )
            bounded += weight * (alive * (stretched | (size > 1.1 * alive)))[:, 0].mean().item()
            if weight * alive.max() < 1e-5:
                break
        lived = visits[:, :1]
        leverage = ((visits / lived)[:, None] @ inverses[:, 0] @ (visits / lived)[..., None]).mean()
        evidence = len(self.rows) / leverage.item()
        return Values(
            totals, bounded <= STRETCHED * lived.mean().item(), evidence, earnings[:, 0], backups[:, 0]
        )

    def fit(self, choices: Tensor, extra_rounds: int) -> Fitted:
        """With the least penalty that needs no bounds. The error is the jackknife's, and the networks' discord."""
        moments, folds = self.moments(choices), len(self.groups)
        for penalty in PENALTY * 10.0 ** np.arange(extra_rounds + 1):
            if (values := self.values(moments, penalty)).converged:
                break
        gains = (values.totals - self.logger(penalty).totals).numpy()
        errors = [(folds - 1) * gains[:, 1:].mean(0).var(), np.var(gains[:, 0], ddof=1)]
        return Fitted(Gain.of([gains[:, 0].mean()], [(error, folds - 1) for error in errors]), values)

    def action_values(self, values: Values, rows: Tensor, actions: Tensor, left: Tensor) -> Tensor:
        """Q [N] of the `actions` [all rows] at some rows, with so many steps `left` [N]."""
        table = [torch.zeros_like(values.rewards)]
        for _ in range(int(left.max())):
            later = (values.backups @ table[-1][..., None])[..., 0]
            table.append((values.rewards + self.discount * later).nan_to_num().clamp(-1e12, 1e12))
        found = (self.features(rows, actions).double() * torch.stack(table, 1)[:, left]).sum(-1).mean(0)
        least, most = self.reward_range
        return found.clamp(left * least.clamp(max=0), left * most.clamp(min=0))


def _inverse(grams: Tensor, penalty: float) -> Tensor:
    """The constant feature has no penalty."""
    penalties = torch.full(grams.shape[-1:], penalty, dtype=grams.dtype)
    penalties[0] = 1e-12
    return torch.linalg.inv(grams + penalties.diag())


def _without_each(sums: Tensor) -> Tensor:
    """Each fold's sums [M, K, ...] -> the total, and the total without each, [M, 1 + K, ...]."""
    total = sums.sum(1, keepdim=True)
    return torch.cat([total, total - sums], 1)
