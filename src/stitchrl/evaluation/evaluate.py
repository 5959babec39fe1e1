"""A policy's return in a simulator."""

import math
import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stitchrl.console import progress_bar, stderr
from stitchrl.envs.make import MakeEnv, first_action, open_envs, step_limit
from stitchrl.envs.play import play
from stitchrl.errors import check_at_least
from stitchrl.evaluation.statistics import mean_interval
from stitchrl.policy.policy import Policy, load_policy

SEED_STRIDE = 1_000_000  # so that evaluations with different seeds share no episodes


@dataclass(frozen=True)
class Evaluation:
    mean_return: float
    interval: tuple[float, float] | None  # 95%, of the mean over episodes; None for a single episode
    normalized_score: float | None  # 0 is a random policy and 100 an expert; None without reference returns
    normalized_interval: tuple[float, float] | None
    logged_return: float  # the training log's mean
    env: str | None
    returns: list[float] = field(repr=False)
    lengths: list[int] = field(repr=False)

    def __str__(self) -> str:
        def line(name: str, mean: float, interval: tuple[float, float] | None) -> str:
            spread = f"  (95% interval {interval[0]:.5g} to {interval[1]:.5g})" if interval else ""
            return f"{name:<18}{mean:.5g}{spread}"

        lines = [f"{len(self.returns)} episodes" + (f" of {self.env}" if self.env else "")]
        lines += [
            line("Mean return", self.mean_return, self.interval),
            line("The log's", self.logged_return, None),
        ]
        if self.normalized_score is not None:
            lines.append(line("Normalised score", self.normalized_score, self.normalized_interval))
        return "\n".join(lines)


def evaluate(
    policy: Policy | str | os.PathLike[str],
    env: str | MakeEnv | None = None,
    episodes: int = 100,
    *,
    seed: int = 0,
    parallel: int = 50,
    max_steps: int | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Evaluation:
    """Play `episodes` whole episodes. Episode i starts from `env.reset(seed=1_000_000 * seed + i)`.

    Args:
        policy: A policy, or a run's folder.
        env: A Gymnasium id, or a function that makes an environment. By default, the log's.
        episodes: How many to play.
        seed: Seeds the environments and the policy's own draws.
        parallel: The most episodes played at once.
        max_steps: Where to cut an episode, if the environment's own time limit has not come first.
        quiet: Show no progress.
        settings: Acting settings, as in `Policy.adjust`.
    """
    policy = (policy if isinstance(policy, Policy) else load_policy(policy)).adjust(**settings)
    check_at_least(1, episodes=episodes, parallel=parallel, max_steps=1 if max_steps is None else max_steps)
    check_at_least(0, seed=seed)
    if (origin := policy.origin).steps < origin.planned_steps:
        stderr.print(f"This run is unfinished: {origin.steps:,} of {origin.planned_steps:,} updates.")

    played, all_seeds = [], range(SEED_STRIDE * seed, SEED_STRIDE * seed + episodes)
    with ExitStack() as stack:
        environment, envs = stack.enter_context(open_envs(env, min(parallel, episodes), policy.task))
        show = stack.enter_context(progress_bar("evaluate", 0, episodes, quiet))
        limit = max_steps or step_limit(envs[0], policy.actor.sizes.horizon)
        for first in range(0, episodes, parallel):
            seeds = all_seeds[first : first + parallel]
            agent = policy.start(len(seeds), seeds[0], first_action=first_action(envs[0].action_space))
            played += play(envs, agent, seeds, limit)
            show(len(played))

    if not max_steps and (cut := sum(not (episode.terminated or episode.truncated) for episode in played)):
        stderr.print(f"{cut} episodes had not ended after {limit:,} steps and were cut. See --max-steps.")
    returns = [math.fsum(episode.rewards) for episode in played]
    scores = None
    if environment and environment.reference_returns:
        random, expert = environment.reference_returns
        scores = [100 * (value - random) / (expert - random) for value in returns]
    return Evaluation(
        mean_return=float(np.mean(returns)),
        interval=mean_interval(returns),
        normalized_score=float(np.mean(scores)) if scores else None,
        normalized_interval=mean_interval(scores) if scores else None,
        logged_return=origin.logged_return,
        env=environment.id if environment else None,
        returns=returns,
        lengths=[len(episode.rewards) for episode in played],
    )
