"""A policy's return in a simulator."""

import math
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, overload

import numpy as np

from stitchrl.console import progress_bar, stderr
from stitchrl.device import fast_products
from stitchrl.envs.actions import first_action
from stitchrl.envs.batch import EnvBatch
from stitchrl.envs.make import EnvSource, open_envs
from stitchrl.envs.play import play
from stitchrl.errors import StitchError, check_at_least
from stitchrl.evaluation.aggregate import normalised
from stitchrl.evaluation.driving import LABELS, Metric, driving_metrics
from stitchrl.evaluation.multitask import MultiTaskEvaluation
from stitchrl.evaluation.statistics import mean_interval
from stitchrl.evaluation.video import Camera, open_clip
from stitchrl.models.world import is_model, load_model
from stitchrl.policy.agent import Agent
from stitchrl.policy.multitask import MultiTaskPolicy
from stitchrl.policy.policy import Policy, load_policies

SEED_STRIDE = 1_000_000  # so that evaluations with different seeds share no episodes


@dataclass(frozen=True)
class Evaluation:
    mean_return: float
    interval: tuple[float, float] | None  # 95%, of the mean over episodes; None for a single episode
    normalized_score: float | None  # 0 is a random policy and 100 an expert; None without reference returns
    normalized_interval: tuple[float, float] | None
    logged_return: float | None  # the training log's mean; None for shuffled transitions
    env: str | None
    returns: list[float] = field(repr=False)
    lengths: list[int] = field(repr=False)
    rewards: list[list[float]] = field(repr=False)  # of each step of each episode
    terminated: list[bool] = field(repr=False)  # false where a time limit ended the episode
    driving: dict[str, Metric] = field(default_factory=dict, repr=False)  # in a driving simulator

    def as_dict(self) -> dict[str, Any]:
        shown = {name: value for name, value in vars(self).items() if name not in ("rewards", "terminated")}
        return shown | {"driving": {name: metric._asdict() for name, metric in self.driving.items()}}

    def __str__(self) -> str:
        def line(name: str, mean: float, interval: tuple[float, float] | None) -> str:
            spread = f"  (95% interval {interval[0]:.5g} to {interval[1]:.5g})" if interval else ""
            return f"{name:<20}{mean:.5g}{spread}"

        lines = [f"{len(self.returns)} episodes" + (f" of {self.env}" if self.env else "")]
        lines.append(line("Mean return", self.mean_return, self.interval))
        if self.logged_return is not None:
            lines.append(line("The log's", self.logged_return, None))
        if self.normalized_score is not None:
            lines.append(line("Normalised score", self.normalized_score, self.normalized_interval))
        lines += [line(LABELS[name], *metric) for name, metric in self.driving.items()]
        return "\n".join(lines)


@overload
def evaluate(
    policy: Policy, env: EnvSource | os.PathLike[str] | None = None, episodes: int = 100, **options: Any
) -> Evaluation: ...
@overload
def evaluate(
    policy: MultiTaskPolicy | str | os.PathLike[str],
    env: EnvSource | os.PathLike[str] | None = None,
    episodes: int = 100,
    **options: Any,
) -> Any: ...
def evaluate(
    policy: Policy | MultiTaskPolicy | str | os.PathLike[str],
    env: EnvSource | os.PathLike[str] | None = None,
    episodes: int = 100,
    *,
    task: str | None = None,
    seed: int = 0,
    parallel: int = 50,
    max_steps: int | None = None,
    env_settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    video: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Evaluation | MultiTaskEvaluation:
    """Play `episodes` whole episodes. Episode i starts from `env.reset(seed=1_000_000 * seed + i)`.

    Args:
        policy: A policy, or a run's folder. A multi-task one is scored in each task, and over them all.
        env: A Gymnasium id, environment or vector environment, a function that makes one, or a world model's
            folder. By default, the log's.
        episodes: How many to play.
        task: The one task of a multi-task policy to play.
        seed: Seeds the environments and the policy's own draws.
        parallel: The most episodes played at once.
        max_steps: Where to cut an episode, if the environment's own time limit has not come first.
        env_settings: The simulator's settings, over those that the log recorded.
        workers: Processes for the environments. By default none, or for driving one per core, up to 8.
        video: An .mp4 or .gif file for a clip of the first episode.
        quiet: Show no progress.
        settings: Acting settings, as in `Policy.adjust`.
    """
    if isinstance(policy, Policy) and task is not None:
        raise StitchError("This policy has a single task, so there is none to pick.")
    opened = policy if isinstance(policy, Policy | MultiTaskPolicy) else load_policies(policy, task)
    if isinstance(opened, Policy):
        chosen = opened.adjust(**settings)
    elif task is not None:
        chosen = opened[task].adjust(**settings)
    else:
        if env is not None or video is not None:
            raise StitchError(
                f"An environment or a clip is for one task. Pick it with --task: {', '.join(opened)}."
            )
        options = dict(
            seed=seed,
            parallel=parallel,
            max_steps=max_steps,
            env_settings=env_settings,
            workers=workers,
            quiet=quiet,
        )
        return MultiTaskEvaluation.of(
            {name: evaluate(opened[name], None, episodes, **options, **settings) for name in opened}
        )
    check_at_least(1, episodes=episodes, parallel=parallel, max_steps=1 if max_steps is None else max_steps)
    check_at_least(0, seed=seed)
    if (origin := chosen.origin).steps < origin.planned_steps:
        stderr.print(f"This run is unfinished: {origin.steps:,} of {origin.planned_steps:,} updates.")

    if isinstance(env, os.PathLike) or (isinstance(env, str) and is_model(env)):
        vector = load_model(env).env(min(parallel, episodes), chosen.task)
        env, chosen = (
            vector,
            replace(chosen, task=chosen.task.model_copy(update={"actions": vector.numbered})),
        )

    def start(envs: EnvBatch, seeds: range) -> tuple[Agent, int]:
        agent = chosen.start(len(seeds), seeds[0], first_action=first_action(envs.about.action_space))
        return agent, max_steps or envs.step_limit(chosen.actor.sizes.horizon)

    played, all_seeds = [], range(SEED_STRIDE * seed, SEED_STRIDE * seed + episodes)
    open_batch = partial(
        open_envs, env, task=chosen.task, settings=env_settings, workers=workers, held_out=True
    )
    if video is not None:
        with open_batch(1, render=True) as (_, envs), open_clip(video, envs.about.frame_rate) as clip:
            agent, limit = start(envs, all_seeds[:1])
            play(envs, camera := Camera(agent, envs, clip), all_seeds[:1], limit)
            camera.shoot()
    with ExitStack() as stack:
        environment, envs = stack.enter_context(open_batch(min(parallel, episodes)))
        show = stack.enter_context(progress_bar("evaluate", 0, episodes, quiet))
        stack.enter_context(fast_products())
        for first in range(0, episodes, envs.count):
            seeds = all_seeds[first : first + envs.count]
            agent, limit = start(envs, seeds)
            played += play(envs, agent, seeds, limit)
            show(len(played))

    if not max_steps and (cut := sum(not (episode.terminated or episode.truncated) for episode in played)):
        stderr.print(
            f"Warning: {cut} episodes had not ended after {limit:,} steps and were cut. See --max-steps."
        )
    returns = [math.fsum(episode.rewards) for episode in played]
    scores = None
    if environment and environment.reference_returns:
        scores = [normalised(value, environment.reference_returns) for value in returns]
    return Evaluation(
        mean_return=float(np.mean(returns)),
        interval=mean_interval(returns),
        normalized_score=float(np.mean(scores)) if scores else None,
        normalized_interval=mean_interval(scores) if scores else None,
        logged_return=origin.logged_return,
        env=environment.id if environment else None,
        returns=returns,
        lengths=[len(episode.rewards) for episode in played],
        rewards=[episode.rewards for episode in played],
        terminated=[bool(episode.terminated) for episode in played],
        driving=driving_metrics([episode.telemetry for episode in played if episode.telemetry]),
    )
