"""Stochastic value gradients (Heess et al. 2015), offline: a clone of the logger, improved inside a world model.

Short windows of the log are replayed with their own luck under the policy's actions, and the imagined return is
differentiated. The policy pays for each step that takes it away from the logged states.
"""

import math
from typing import Annotated, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from stitchrl.data.dataset import Dataset
from stitchrl.errors import StitchError
from stitchrl.models.coverage import Coverage
from stitchrl.models.dynamics import Dynamics
from stitchrl.models.fitting import Fitter, blank_dynamics, fit_dynamics
from stitchrl.models.learning import ModelSettings
from stitchrl.models.ridge import apply, robust_fit, standardiser
from stitchrl.models.script import Scene, Script, ends_at_limit
from stitchrl.models.trips import Trips, is_record, stretch_for
from stitchrl.models.units import use_known_reward
from stitchrl.nets.mlp import mlp
from stitchrl.policy.remembering import RememberingActor, RememberingConfig
from stitchrl.settings import Widths
from stitchrl.training.loop import Loop
from stitchrl.training.method import MODES, Fit, Learner, Method, Phase, Settings, Terms
from stitchrl.training.registry import ANY_ACTIONS, register
from stitchrl.training.replay import Replay, draw
from stitchrl.training.returns import fold_ahead

FREE = 0.5  # of a usual trip's distance from the rest of the log, which costs nothing
GAP_COST = 10  # a step into a gap that the logger avoids, against one past the log's edge
FEEDBACK = 0.5  # of the gradient through the policy's answer to its own effects. All of it can explode
SMOOTHING = 0.02
CALIBRATED = 30_000  # rows


class SVGSettings(Settings):
    steps: PositiveInt = 300
    batch_size: PositiveInt = 96  # windows
    lr: PositiveFloat = 1e-2
    clip: PositiveFloat | None = 1.0
    hidden: Widths = (64, 64)
    modes: PositiveInt = MODES
    window: Annotated[int, Field(ge=1, le=10_000)] = 24  # steps
    caution: NonNegativeFloat = 0.05  # the cost of a step outside the log, in deviations of a window's return
    temperature: NonNegativeFloat = 0.01  # the worth of a nat of the labels' entropy, in the same unit
    members: Annotated[int, Field(ge=3, le=64)] = 3
    model_hidden: Widths = (64, 64)
    model_steps: PositiveInt | None = None  # by default, ten times `steps`
    clone_steps: PositiveInt | None = None  # by default, three times `steps`

    def reward_size(self, data: Dataset) -> float:
        return float(abs(data.rewards).max())


class Clone(Learner):
    """A teacher learns the logger's modes, and the actor copies the likeliest: gradients through a mixture are rough.

    Their memory is cut short at times, as it is when a policy is switched on.
    """

    def __init__(
        self, replay: Replay, settings: SVGSettings, actor: RememberingActor, model: Dynamics
    ) -> None:
        super().__init__(replay, settings)
        self.actor, self.history, self.rows = actor, model.history, replay.steps()
        self.modes = replay.sizes.head(settings.modes)
        self.teacher = mlp(len(actor.mean), settings.hidden, self.modes.outputs)
        self.modes.initialise(self.teacher[-1])

    def features(self, rows: Tensor) -> Tensor:
        oldest = torch.randint_like(rows, 4 * self.actor.config.lags.longest + 1)
        return self.history(self.replay, rows, oldest).features()

    def calibrate(self) -> None:
        actor, replay, count = self.actor, self.replay, self.actor.head.numbers
        features = self.features(rows := self.rows[:: len(self.rows) // CALIBRATED + 1])
        actor.mean, actor.gain = standardiser(features)
        if not count:
            return
        numbers, before = (actor.head.embed(replay.actions[own])[:, :count] for own in (rows, rows - 1))
        if (moves := (numbers - before)[replay.timesteps[rows] > 0].abs()).numel():
            actor.pace = moves.amax(0)
        linear = robust_fit(standard := (features - actor.mean) * actor.gain, numbers, 1)
        reach = (numbers - apply(linear, standard)).abs().amax(0).clamp(min=1e-4)
        actor.linear, actor.reach = linear * (reach < 0.5), reach.where(reach < 0.5, 1)

    def sample(self) -> Tensor:
        return draw(self.rows, self.settings.batch_size)

    def phases(self) -> list[Phase]:
        return [Phase(self.loss, [self.actor, self.teacher])]

    def loss(self, rows: Tensor) -> Terms:
        actor, head, count = self.actor, self.modes, self.modes.numbers
        features, logged = self.features(rows), head.embed(self.replay.actions[rows])
        (outputs, base), modes = actor(features), self.teacher(actor.standardise(features).clamp(-8, 8))
        actions = head.decode(torch.cat([(logged[:, :count] - base) / actor.reach, logged[:, count:]], 1))
        means, taught = actor.head.mean(outputs), head.mean(modes.detach())
        # No label becomes so unlikely that it could never win.
        labels = -(taught[:, count:] + SMOOTHING) * (means[:, count:] + 1e-9).log()
        copy = (means - taught)[:, :count].abs().sum(1) + labels.sum(1)
        return {"action": head.imitate(modes, actions).mean(), "copy": copy.mean()}


class Windows(NamedTuple):
    rows: Tensor  # [K, B]: where each starts
    remembered: Tensor  # [K, B]: how many earlier steps the policy has seen
    scenes: list[Scene]


@register("svg", SVGSettings, ANY_ACTIONS)
class SVG(Method):
    settings: SVGSettings
    actor: RememberingActor

    def __init__(self, replay: Replay, settings: SVGSettings) -> None:
        super().__init__(replay, settings)
        if not replay.sequential:
            raise StitchError(
                "svg replays stretches of the log, and this one's rows are shuffled. Use iql or bc."
            )
        first, last = replay.episode_bounds()
        lengths, ended = (last + 1 - first).cpu().numpy(), (replay.continues[last] == 0).cpu().numpy()
        stretch = stretch_for(lengths) if is_record(ended, False, len(lengths) // 3) else None
        own = dict(
            members=settings.members,
            hidden=settings.model_hidden,
            steps=settings.model_steps or 10 * settings.steps,
        )
        self.trips = Trips.of(replay, settings.members, stretch=stretch)._replace(width=1)
        self.fitter = Fitter(replay, self.trips, ModelSettings.model_validate(own), Loop(quiet=True).fit)
        self.model = blank_dynamics(self.fitter, replay.scaling.task.actions.label_counts)
        config = RememberingConfig(hidden=settings.hidden, lags=self.model.layout.lags)
        self.actor = RememberingActor(replay.sizes, config)

        self.rows, self.window = replay.steps(), min(settings.window, replay.sizes.horizon)
        # An action whose effect is still to come when the window ends would learn only of its cost.
        cut_short = self.window < replay.sizes.horizon
        self.learnt_steps = self.window - cut_short * min(self.model.layout.lags.actions, self.window // 4)
        self.limit = replay.sizes.horizon - 1 if ends_at_limit(replay) else -1
        ahead = fold_ahead(replay, replay.rewards, torch.add)
        beyond = ahead[(self.rows + self.window).clamp(max=len(ahead) - 1)] * (
            replay.remaining[self.rows] > self.window
        )
        self.spread = (ahead[self.rows] - beyond).std(correction=0).item() or 1.0

    def prepare(self, fit: Fit) -> None:
        self.fitter.fit, settings = fit, self.settings
        use_known_reward(self.model, self.replay)
        fit_dynamics(self.model, self.fitter, differentiable=True)
        self.coverage = Coverage(self.replay, self.trips)
        own = settings.model_copy(
            update={"steps": settings.clone_steps or 3 * settings.steps, "batch_size": 256, "clip": None}
        )
        clone = Clone(self.replay, own, self.actor, self.model)
        clone.calibrate()
        fit("clone", clone)

    def sample(self) -> Windows:
        members = self.settings.members
        rows = draw(self.rows, members * math.ceil(self.settings.batch_size / members)).view(members, -1)
        script = Script(self.model, self.replay, rows)
        remembered = torch.randint_like(rows, 4).clamp(max=1) * self.replay.timesteps[rows]
        return Windows(rows, remembered, script.scenes(self.window))

    def phases(self) -> list[Phase]:
        return [Phase(self.loss, [self.actor], betas=(0.9, 0.95))]

    def loss(self, batch: Windows) -> Terms:
        model, actor, replay, rows = self.model, self.actor, self.replay, batch.rows
        world, seen = model.history(replay, rows), model.history(replay, rows, batch.remembered)
        last, started = actor.head.embed(replay.actions[rows - 1]), batch.remembered > 0
        returns, visits = torch.zeros_like(replay.rewards[rows]), []
        alive = torch.ones_like(returns)
        for step, scene in enumerate(batch.scenes):
            outputs, base = actor(seen.features())
            allowed = None if replay.allowed is None else replay.allowed[scene.rows]
            last = actor.place(actor.head.relax(outputs, allowed), base, last.detach(), started | (step > 0))
            actions = model.action_codes.pooled(
                last if step < self.learnt_steps else last.detach(), model.layout
            )
            outcome, time = model(world, actions, scene.surprise), replay.timesteps[rows] + step
            if outcome.observations.requires_grad:
                outcome.observations.register_hook(tempered)
            ends, before = outcome.end_chances.where(time != self.limit, 1), alive.detach()
            returns = returns + alive * torch.lerp(outcome.rewards, outcome.final_rewards, ends)
            alive = alive * (1 - ends) * (time + 1 < replay.sizes.horizon)
            world = world.push(actions, outcome.observations)
            seen = seen.push(*(own.detach().lerp(own, FEEDBACK) for own in (actions, outcome.observations)))
            visits.append((outputs, before, outcome.observations, alive.detach()))

        outputs, acted, states, reached = (
            torch.stack(own).flatten(0, 2) for own in zip(*visits, strict=True)
        )
        anywhere, in_gaps = ((distance - FREE).relu() for distance in self.coverage.strays(states))
        strays = reached @ (anywhere + GAP_COST * in_gaps) / rows.numel()
        chances = actor.head.mean(outputs)[:, actor.head.numbers :] + 1e-9
        entropy = -acted @ (chances * chances.log()).sum(1) / rows.numel()
        return {
            "return": -returns.mean() / self.spread,
            "strays": self.settings.caution * strays,
            "entropy": -self.settings.temperature
            * entropy,  # so that a label which is rare, and good, is found
        }


def tempered(gradients: Tensor) -> Tensor:
    """[K, B, D], each at most a few times as long as the mean, so that no window on a knife's edge can rule."""
    lengths = gradients.norm(dim=-1, keepdim=True)
    return gradients * (3 * lengths.mean() / lengths.clamp(min=1e-30)).clamp(max=1)
