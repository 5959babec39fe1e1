"""Fitted Q evaluation (Le et al. 2019), as an ensemble in which each member sees its own resample of the episodes."""

import math
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from stitchrl.algos.losses import squared, taken
from stitchrl.nets.mlp import mlp
from stitchrl.settings import Fraction, Widths
from stitchrl.training.loop import Loop
from stitchrl.training.method import Learner, Phase, Settings, Sync, Terms, frozen_copy
from stitchrl.training.replay import Replay, in_chunks
from stitchrl.training.returns import fold_ahead

TRACE_DECAY, TRACE_STEPS = 0.7, 10
HORIZONS = 4  # backups before the first test of convergence, in units of 1 / (1 − γ)
STILL = 0.03  # a round that moves the value by less than this share of the returns' spread has converged


class FQESettings(Settings):
    discount: Fraction = 0.99
    members: Annotated[int, Field(ge=3)] = 6
    hidden: Widths = (64, 64)
    steps: PositiveInt = 2000  # of one round
    extra_rounds: NonNegativeInt = 4  # the most that are added while the value still moves
    lr: PositiveFloat = 1e-2
    warmup: NonNegativeInt = 50
    target_rate: Annotated[float, Field(gt=0, le=1)] = 0.15


def resample(members: int, episodes: int) -> Tensor:
    """Bootstrap weights [K, E] of variance 1. Each episode's average 1, so the members' mean is that of the log."""
    shares = torch.distributions.Dirichlet(torch.full((members,), 1 - 1 / members, dtype=torch.float64))
    return members * shares.sample((episodes,)).T


class Evidence:
    """What every fit on one log shares: its resamples, and rewards whose values are of order 1."""

    def __init__(self, replay: Replay, settings: FQESettings) -> None:
        self.replay, self.settings = replay, settings
        discount, rows = settings.discount, replay.transitions
        self.first, self.last = replay.episode_bounds()
        self.weights = resample(settings.members, len(self.first))
        self.owners = torch.searchsorted(self.last + 1, torch.arange(len(replay.rewards)))  # rows' episodes

        # The networks learn each value's distance from the one constant that balances the backups.
        rewards, leaks = replay.rewards.double(), 1 - discount * replay.continues.double()
        self.centre = (rewards[rows].sum() / leaks[rows].sum()).item()
        rewards = torch.where(replay.remaining > 0, rewards - self.centre * leaks, 0)
        spread = fold_ahead(replay, rewards, torch.add, discount)[rows].square().mean().sqrt().item()
        self.spread = max(spread, 1e-6 * abs(self.centre)) or 1.0
        self.rewards = (rewards / self.spread).float()

        self.horizon = math.inf if discount == 1 else 1 / (1 - discount)
        least, most = (extreme.item() for extreme in replay.rewards[replay.steps()].aminmax())
        self.bounds = (
            least * self.horizon if least < 0 else least,
            most * self.horizon if most > 0 else most,
        )
        if not replay.continues[self.last].any():
            self.horizon = min(self.horizon, 2 * replay.sizes.horizon)

        # Half of each batch is drawn as the discount weighs the steps, and half evenly.
        early = discount ** replay.timesteps[rows].double()
        odds = ((early / early.sum() + 1 / len(rows)) * self.weights[:, self.owners[rows]]).cumsum(1)
        self.odds = odds / odds[:, -1:]  # cumulative, [K, transitions]

    def mean(self, values: Tensor) -> Tensor:
        """Each member's mean over its episodes: [K, E] -> [K]."""
        return (values * self.weights).sum(1) / self.weights.sum(1)


class Batch(NamedTuple):
    states: Tensor  # [K, B, D]
    actions: Tensor  # [K, B, A] or [K, B]
    rewards: Tensor  # [K, B]
    continues: Tensor  # [K, B]
    next_states: Tensor  # [K, B, D]
    next_actions: Tensor  # the evaluated policy's


class Fit(NamedTuple):
    values: Tensor  # [K]: each member's mean value of the first states
    backups: int
    converged: bool


class FQE(Learner):
    """The values of whoever would take `choices` at the replay's rows.

    With `remembers`, the critics also see a trace of the recent actions. A transformer leans on them, and
    without the trace it would be credited with the logger's habit of changing course.
    """

    settings: FQESettings

    def __init__(self, evidence: Evidence, choices: Tensor, remembers: bool) -> None:
        super().__init__(replay := evidence.replay, settings := evidence.settings)
        self.evidence, self.choices, sizes = evidence, choices, replay.sizes
        self.states = (
            torch.cat([replay.observations, action_trace(replay)], 1) if remembers else replay.observations
        )
        inputs, outputs = (0, sizes.actions) if sizes.discrete else (sizes.actions, 1)
        self.critics = mlp(
            self.states.shape[1] + inputs, settings.hidden, outputs, members=settings.members, layer_norm=True
        )
        self.targets = frozen_copy(self.critics)
        # Bounds stop a divergence. They are loose, because noise clipped on one side adds up over the backups.
        low, high = ((bound - evidence.centre) / evidence.spread for bound in evidence.bounds)
        self.limits = (low - 0.5, high + 0.5)

    def sample(self) -> Batch:
        replay, odds = self.replay, self.evidence.odds
        draws = torch.rand(len(odds), self.settings.batch_size, dtype=odds.dtype)
        rows = replay.transitions[torch.searchsorted(odds, draws)]

        def at(table: Tensor, rows: Tensor) -> Tensor:
            return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)

        now = (
            at(table, rows)
            for table in (self.states, replay.actions, self.evidence.rewards, replay.continues)
        )
        return Batch(*now, *(at(table, rows + 1) for table in (self.states, self.choices)))

    def phases(self) -> list[Phase]:
        return [Phase(self.loss, [self.critics], betas=(0.9, 0.99))]

    def syncs(self) -> list[Sync]:
        return [Sync(self.critics, self.targets, self.settings.target_rate)]

    def loss(self, batch: Batch) -> Terms:
        with torch.no_grad():
            later = _values(self.targets, batch.next_states, batch.next_actions).clamp(*self.limits)
            targets = batch.rewards + self.settings.discount * batch.continues * later
        return {"bellman": squared(_values(self.critics, batch.states, batch.actions), targets).mean()}

    def values(self, rows: Tensor, actions: Tensor | None = None) -> Tensor:
        """Q [K, N] in the log's units, of the policy's choices or of other `actions` at all rows."""
        table, members = self.choices if actions is None else actions, self.settings.members

        def of(rows: Tensor) -> Tensor:
            rows = rows.expand(members, -1)
            return _values(self.critics, self.states[rows], table[rows]).T

        return (
            in_chunks(of, rows).T.clamp(*self.limits).double() * self.evidence.spread + self.evidence.centre
        )

    def converge(self, name: str, quiet: bool) -> Fit:
        """Train in rounds, until the backups span the horizon and a further round no longer moves the value."""
        settings, evidence = self.settings, self.evidence
        backups = settings.steps * settings.target_rate  # in a round
        least = max(2, math.ceil(HORIZONS * evidence.horizon / backups))
        before = math.inf
        for rounds in range(1, least + settings.extra_rounds + 1):
            Loop(quiet=quiet).fit(f"{name}, round {rounds}", self)
            values = evidence.mean(self.values(evidence.first))
            drift, before = abs(values.mean().item() - before), values.mean().item()
            if converged := rounds >= least and drift <= max(values.std().item(), STILL * evidence.spread):
                break
        return Fit(values, round(rounds * backups), converged)


def action_trace(replay: Replay) -> Tensor:
    """At each row, a fading mean of the episode's earlier actions, [rows, A]."""
    actions = (
        F.one_hot(replay.actions, replay.sizes.actions).float() if replay.sizes.discrete else replay.actions
    )
    taken_so_far, (_, last) = replay.timesteps.clone(), replay.episode_bounds()
    taken_so_far[last + 1] = taken_so_far[last] + 1
    trace = torch.zeros_like(actions)
    for age in range(TRACE_STEPS):
        trace += TRACE_DECAY**age * actions.roll(age + 1, 0) * (taken_so_far > age)[:, None]
    return 2 * (1 - TRACE_DECAY) * trace


def _values(critics: torch.nn.Module, states: Tensor, actions: Tensor) -> Tensor:
    """[K, B, D] and [K, B, A] or [K, B] -> [K, B]."""
    if actions.is_floating_point():
        return critics(torch.cat([states, actions], -1))[..., 0]
    return taken(critics(states), actions)
