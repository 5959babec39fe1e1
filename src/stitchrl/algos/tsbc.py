"""Model-based trajectory stitching, then behaviour cloning (Hepburn and Montana 2022).

Each pass rewrites the log. Where a state of some episode is both likelier and more valuable than the logged
next state, the episode jumps there, with a generated action and a predicted reward.
"""

import math
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from stitchrl.algos.bc import BC, BCSettings, best_steps
from stitchrl.algos.losses import backup, squared, twin_error
from stitchrl.errors import StitchError
from stitchrl.nets.heads import normal_log_density
from stitchrl.nets.mlp import mlp
from stitchrl.settings import Fraction, Widths
from stitchrl.training.method import Fit, Learner, Phase, Sync, Terms, frozen_copy, stage_target_rate
from stitchrl.training.registry import register
from stitchrl.training.replay import Batch, Replay, in_chunks
from stitchrl.training.returns import returns_to_go

MEMBERS, ELITES = 7, 5
VALIDATION_SHARE = 0.2


class TSBCSettings(BCSettings):
    discount: Fraction = 0.99
    passes: PositiveInt = 3
    neighbours: Annotated[int, Field(ge=2)] = 16  # candidates near s, and as many near s′
    radius: PositiveFloat | None = None  # ε, in the log's units. Without it, distances are standardised
    min_gain: NonNegativeFloat = 0.1  # the share by which a new episode's return must beat the old one's
    model_steps: PositiveInt | None = None  # for each of the three models; by default, steps / 4
    value_steps: PositiveInt | None = None  # in each pass; by default, steps / 2
    model_lr: PositiveFloat = 1e-3
    forward_hidden: Widths = (128, 128)
    inverse_hidden: Widths = (128, 128)
    reward_hidden: Widths = (128, 128)
    reward_model: Literal["mlp", "wgan"] = "mlp"


class Model(Learner):
    """A model of the log's transitions, fitted to those whose next state is known."""

    replayable = True
    settings: TSBCSettings

    def __init__(self, replay: Replay, settings: TSBCSettings) -> None:
        super().__init__(replay, settings)
        self.rows = replay.has_next.nonzero()[:, 0]
        if not len(self.rows):
            raise StitchError("No step in this log has a next observation, which TS+BC needs. Use bc.")
        self.states, self.actions = replay.sizes.observations, replay.sizes.actions

    def sample(self) -> Batch:
        return self.replay.sample(self.settings.batch_size, self.rows)

    def phases(self) -> list[Phase]:
        return [Phase(self.loss, [self])]

    def loss(self, batch: Batch) -> Terms:
        raise NotImplementedError


class ForwardModel(Model):
    """An ensemble of Gaussians p(s′ | s), without the action."""

    def __init__(self, replay: Replay, settings: TSBCSettings) -> None:
        super().__init__(replay, settings)
        self.net = mlp(self.states, settings.forward_hidden, 2 * self.states, members=MEMBERS)
        shuffled, held = self.rows[torch.randperm(len(self.rows))], int(VALIDATION_SHARE * len(self.rows))
        self.validation, self.rows = shuffled[: max(held, 1)], shuffled[held:]

    def forward(self, observations: Tensor, candidates: Tensor) -> Tensor:
        """[B, D], [B, C, D] -> log p_i(c | s), [members, B, C]."""
        change, log_std = self.net(observations)[:, :, None].chunk(2, -1)
        log_std = log_std.clamp(-7, 2)  # a constant column would drive it down without end
        deviations = (candidates - observations[:, None] - change) / log_std.exp()
        return normal_log_density(deviations, log_std).sum(-1)

    def logged(self, batch: Batch) -> Tensor:
        return self(batch.observations, batch.next_observations[:, None])[..., 0]

    def loss(self, batch: Batch) -> Terms:
        return {"likelihood": -self.logged(batch).mean()}

    def elites(self) -> Tensor:
        """The members that fit the held-out transitions best."""
        fits = in_chunks(lambda rows: self.logged(self.replay.gather(rows)).T, self.validation)
        return fits.mean(0).topk(ELITES).indices


class InverseModel(Model):
    """A conditional VAE of the action that leads from s to s′."""

    def __init__(self, replay: Replay, settings: TSBCSettings) -> None:
        super().__init__(replay, settings)
        self.latent, pair = 2 * self.actions, 2 * self.states
        self.encoder = mlp(pair + self.actions, settings.inverse_hidden, 2 * self.latent)
        self.decoder = mlp(pair + self.latent, settings.inverse_hidden, self.actions)

    def forward(
        self, observations: Tensor, next_observations: Tensor, latent: Tensor | None = None
    ) -> Tensor:
        if latent is None:
            latent = torch.randn(len(observations), self.latent, device=observations.device).clamp(-0.5, 0.5)
        return self.decoder(torch.cat([observations, next_observations - observations, latent], 1)).tanh()

    def loss(self, batch: Batch) -> Terms:
        mean, log_std = self.encoder(
            _triple(batch.observations, batch.actions, batch.next_observations)
        ).chunk(2, 1)
        log_std = log_std.clamp(-4, 4)
        actions = self(
            batch.observations, batch.next_observations, mean + log_std.exp() * torch.randn_like(mean)
        )
        divergence = (mean.square() + (2 * log_std).exp() - 1) / 2 - log_std
        return {"reconstruction": squared(actions, batch.actions).mean() / 2, "kl": divergence.mean() / 2}


class RewardRegressor(Model):
    def __init__(self, replay: Replay, settings: TSBCSettings) -> None:
        super().__init__(replay, settings)
        self.net = mlp(2 * self.states + self.actions, settings.reward_hidden, 1)

    def forward(self, triples: Tensor) -> Tensor:
        return self.net(triples)[:, 0]

    def loss(self, batch: Batch) -> Terms:
        rewards = self(_triple(batch.observations, batch.actions, batch.next_observations))
        return {"reward": squared(rewards, batch.rewards).mean()}


class RewardGAN(Model):
    """A Wasserstein GAN whose judge is kept smooth by an L2 penalty."""

    LATENT, JUDGE_STEPS, L2, BETAS = 2, 5, 1e-4, (0.5, 0.999)

    def __init__(self, replay: Replay, settings: TSBCSettings) -> None:
        super().__init__(replay, settings)
        triple = 2 * self.states + self.actions
        self.generator = mlp(triple + self.LATENT, settings.reward_hidden, 1)
        self.judge = mlp(triple + 1, settings.reward_hidden, 1)

    def forward(self, triples: Tensor) -> Tensor:
        latent = torch.randn(len(triples), self.LATENT, device=triples.device)
        return self.generator(torch.cat([triples, latent], 1))[:, 0]

    def phases(self) -> list[Phase]:
        return [
            Phase(self.judge_loss, [self.judge], betas=self.BETAS),
            Phase(self.loss, [self.generator], betas=self.BETAS, period=self.JUDGE_STEPS),
        ]

    def realism(self, batch: Batch, generated: bool) -> Tensor:
        triples = _triple(batch.observations, batch.actions, batch.next_observations)
        rewards = self(triples) if generated else batch.rewards
        return self.judge(torch.cat([triples, rewards[:, None]], 1)).mean()

    def judge_loss(self, batch: Batch) -> Terms:
        size = torch.stack([weight.square().sum() for weight in self.judge.parameters()]).sum()
        return {"judge": self.realism(batch, True) - self.realism(batch, False), "l2": self.L2 * size}

    def loss(self, batch: Batch) -> Terms:
        return {"generator": -self.realism(batch, True)}


class ValueModel(Learner):
    """Twin values of the logged behaviour."""

    replayable = True
    settings: TSBCSettings

    def __init__(self, replay: Replay, settings: TSBCSettings) -> None:
        super().__init__(replay, settings)
        self.net = mlp(replay.sizes.observations, settings.hidden, 1, members=2)
        self.target = frozen_copy(self.net)

    def forward(self, observations: Tensor) -> Tensor:
        return self.net(observations)[..., 0].amin(0)

    def phases(self) -> list[Phase]:
        return [Phase(self.loss, [self.net])]

    def syncs(self) -> list[Sync]:
        return [Sync(self.net, self.target, stage_target_rate(self.settings.steps))]

    def loss(self, batch: Batch) -> Terms:
        targets = backup(batch, self.target(batch.next_observations)[..., 0].amin(0), self.settings.discount)
        return {"bellman": twin_error(self.net(batch.observations)[..., 0], targets), "value": targets.mean()}


def _triple(observations: Tensor, actions: Tensor, next_observations: Tensor) -> Tensor:
    return torch.cat([observations, actions, next_observations - observations], 1)


def likely_enough(candidates: Tensor, logged: Tensor) -> Tensor:
    """min_i p_i(c | s) > mean_i p_i(s′ | s), in log space: [members, B, C], [members, B] -> [B, C]."""
    return candidates.amin(0) > (logged.logsumexp(0) - math.log(len(logged)))[:, None]


def improves(new_returns: Tensor, old_returns: Tensor, min_gain: float) -> Tensor:
    return new_returns > old_returns + min_gain * old_returns.abs()


def nearest_steps(replay: Replay, count: int, radius: float | None) -> Tensor:
    """The steps nearest to each row's state, [rows, count]. Where too few are in reach, the row itself."""
    from scipy.spatial import KDTree

    points, steps = replay.observations.cpu(), replay.steps().cpu().numpy()
    if radius:
        gain = replay.scaling.observation_gain
        points = torch.where(gain > 0, points / gain, 0)
    # The tree cuts along axes, and the principal ones suit correlated sensors. Turning keeps all distances.
    points = points.double() - points.mean(0)
    points = points @ torch.linalg.eigh(points.T @ points).eigenvectors
    # In many dimensions an exact search is close to quadratic. With `eps`, neighbours are nearly the nearest.
    _, found = KDTree(points[steps]).query(
        points, count, eps=2, distance_upper_bound=radius or np.inf, workers=torch.get_num_threads()
    )
    own = np.arange(len(points))[:, None]
    return torch.from_numpy(np.where(found < len(steps), steps[found % len(steps)], own)).to(replay.device)


def walk(log: Replay, following: Tensor, stitched: Tensor, horizon: int) -> tuple[Tensor, Tensor, Tensor]:
    """Follow the jumps from the first state of each `stitched` episode [E], and the log from the others'.

    Returns each step's row and next row, episode after episode, and the episodes' lengths.
    """
    (rows, _), episodes = log.episode_bounds(), torch.arange(len(stitched), device=log.device)
    steps: list[Tensor] = []
    while len(rows) and len(steps) < horizon:
        next_rows = torch.where(stitched[episodes], following[rows], rows + 1)
        steps.append(torch.stack([episodes, rows, next_rows]))
        going = log.remaining[next_rows] > 0
        episodes, rows = episodes[going], next_rows[going]
    episodes, rows, next_rows = torch.cat(steps, 1)
    order = episodes.argsort(stable=True)
    return rows[order], next_rows[order], episodes.bincount()


@register("tsbc", TSBCSettings, "continuous")
class TSBC(BC):
    paper = dict(
        steps=1_000_000,
        schedule="constant",
        modes=1,
        passes=5,
        neighbours=64,
        model_steps=400_000,
        value_steps=1_000_000,
        model_lr=3e-4,
        forward_hidden=(200, 200, 200, 200),
        inverse_hidden=(750, 750),
        reward_hidden=(512, 512),
        reward_model="wgan",
    )
    settings: TSBCSettings

    def prepare(self, fit: Fit) -> None:
        settings, (log, _) = self.settings, self.replay.with_unit_rewards()

        def stage(steps: int) -> TSBCSettings:
            return settings.model_copy(update={"steps": max(steps, 1), "lr": settings.model_lr})

        for_models = stage(settings.model_steps or settings.steps // 4)
        forward, inverse = ForwardModel(log, for_models), InverseModel(log, for_models)
        reward = (RewardGAN if settings.reward_model == "wgan" else RewardRegressor)(log, for_models)
        for name, model in [("forward", forward), ("inverse", inverse), ("reward", reward)]:
            fit(name, model)

        for number in range(1, settings.passes + 1):
            value = ValueModel(log, stage(settings.value_steps or settings.steps // 2))
            fit(f"value{number}", value)
            log = self.stitch(log, self.successors(log, forward, value), inverse, reward)
        self.replay, self.rows = log, best_steps(log, settings.top_percent)

    def successors(self, log: Replay, forward: ForwardModel, value: ValueModel) -> Tensor:
        """The row that should follow each row: the next one, or a better one to jump to."""
        near, elites = nearest_steps(log, self.settings.neighbours, self.settings.radius), forward.elites()
        values, is_step = in_chunks(value, log.observations), log.remaining > 0

        def best(rows: Tensor) -> Tensor:
            # The logged next state comes first.
            candidates = torch.cat([rows[:, None] + 1, near[rows] + 1, near[rows + 1]], 1)
            densities = forward(log.observations[rows], log.observations[candidates])[elites]
            passed = likely_enough(densities, densities[..., 0]) & is_step[candidates]
            worth = values[candidates].masked_fill(~passed, -torch.inf)
            worth[:, 0] = values[rows + 1] * log.continues[rows]
            return candidates.gather(1, worth.argmax(1, keepdim=True))[:, 0]

        following = torch.arange(1, log.used + 1, device=log.device)
        rows = log.has_next.nonzero()[:, 0]
        following[rows] = in_chunks(best, rows)
        return following

    @torch.no_grad()
    def stitch(self, log: Replay, following: Tensor, inverse: InverseModel, reward: Model) -> Replay:
        """Walk each episode from its first state, and keep the new one where it is clearly better."""
        horizon, (first, _) = self.replay.sizes.horizon, log.episode_bounds()
        actions, rewards = log.actions.clone(), log.rewards.clone()
        jumps = (following != torch.arange(1, log.used + 1, device=log.device)).nonzero()[:, 0]
        for rows in jumps.split(2048):
            here, there = log.observations[rows], log.observations[following[rows]]
            actions[rows] = inverse(here, there)
            rewards[rows] = reward(_triple(here, actions[rows], there))

        def rewritten(stitched: Tensor) -> Replay:
            rows, next_rows, lengths = walk(log, following, stitched, horizon)
            jumped = next_rows != rows + 1
            return log.rearranged(
                rows,
                lengths,
                actions=torch.where(jumped[:, None], actions[rows], log.actions[rows]),
                rewards=torch.where(jumped, rewards[rows], log.rewards[rows]),
                next_rows=next_rows,
            )

        def returns(replay: Replay) -> Tensor:
            return returns_to_go(replay, horizon=horizon)[replay.episode_bounds()[0]]

        proposed = rewritten(torch.ones_like(first, dtype=torch.bool))
        return rewritten(improves(returns(proposed), returns(log), self.settings.min_gain))
