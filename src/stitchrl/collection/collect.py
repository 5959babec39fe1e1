"""`collect`: a log from random actions, a policy, a function or an online learner."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stitchrl.collection.online import (
    OnlineDQNSettings,
    OnlineLearner,
    OnlineSACSettings,
    OnlineSettings,
    steps_to_medium,
)
from stitchrl.collection.players import Behaviour, NoisyPlayer
from stitchrl.collection.recording import Recording, task_of
from stitchrl.collection.staging import HISTORY, earlier_recipe, staging_folder
from stitchrl.console import progress_bar, stderr
from stitchrl.data.dataset import Dataset
from stitchrl.device import seeded
from stitchrl.envs.batch import EnvBatch
from stitchrl.envs.make import EnvSource, open_envs
from stitchrl.envs.play import play
from stitchrl.envs.simulators import is_driving
from stitchrl.errors import StitchError, check_at_least, choices
from stitchrl.policy.policy import Policy, load_policy
from stitchrl.settings import parse
from stitchrl.training.loop import Loop, SaveTimer, deferred_interrupt

QUALITIES = ("random", "medium-replay", "medium", "expert", "driver")
PARALLEL = 16  # episodes that a policy plays at once


def collect(
    env: EnvSource,
    out: str | os.PathLike[str] | None = None,
    *,
    quality: str | None = None,
    policy: Policy | str | os.PathLike[str] | Callable[[Any], Any] | None = None,
    steps: int = 50_000,
    seed: int = 0,
    noise: float = 0.0,
    learner_steps: int = 50_000,
    env_settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Dataset:
    """Make a log of exactly `steps` steps.

    Args:
        env: A Gymnasium id, environment or vector environment, or a function that makes one.
        out: A folder to save the log in as it grows. The same call again resumes there.
        quality: "random"; "medium-replay" (the default), all that an online DQN or SAC sees while it learns;
            "expert", that learner's play after `learner_steps`; "medium", its play a third of the way there;
            or "driver", a driving simulator's built-in one.
        policy: In place of a quality: a policy, a run's folder, or a function from an observation to an action.
        steps: The log's length.
        seed: Equal seeds give equal logs.
        noise: The share of actions that are replaced by random ones. Not for "medium-replay".
        learner_steps: For "medium" and "expert".
        env_settings: The simulator's settings. The log records them.
        workers: Processes for the environments. By default none, or for driving one per core, up to 8.
        quiet: Show no progress.
        settings: The learner's settings, or the policy's acting settings.
    """
    check_at_least(1, steps=steps, learner_steps=learner_steps)
    check_at_least(0, seed=seed)
    quality = _check_source(quality, policy, noise)
    behaviour: Behaviour = load_policy(policy) if isinstance(policy, str | os.PathLike) else policy
    if isinstance(behaviour, Policy):
        behaviour, settings = behaviour.adjust(**settings), {}
    if quality == "driver":
        if not (isinstance(env, str) and is_driving(env)):
            raise StitchError("Only MetaDrive-v0 and highway-env's ids have a built-in driver.")
        behaviour = "driver"
    learns = quality not in (None, "random", "driver")
    if settings and not learns:
        raise StitchError(f"There is no learner or run here to take the setting {next(iter(settings))!r}.")

    # Episodes take consecutive seeds from these, which lie far from each other's and from other logs'.
    log_seed, learner_seed = (int(word) >> 1 for word in np.random.SeedSequence(seed).generate_state(2))

    path = None if out is None else Path(out).expanduser().resolve()
    with ExitStack() as stack:
        plays_policy = isinstance(behaviour, Policy) or quality in ("medium", "expert", "driver")
        fitted = behaviour.task if isinstance(behaviour, Policy) else None
        environment, envs = stack.enter_context(
            open_envs(env, PARALLEL if plays_policy else 1, fitted, settings=env_settings, workers=workers)
        )
        task = task_of(envs.about, environment)
        recipe: dict[str, Any] = {
            "env": environment and environment.model_dump(mode="json"),
            "source": quality or _name(behaviour),
            "steps": int(steps),
            "seed": int(seed),
            "first_episode_seed": log_seed,
            "noise": float(noise),
        }
        if learns:
            if task.actions.kind == "mixed":
                raise StitchError(
                    f"No online learner takes the actions {envs.about.action_space}. Use --quality random, or "
                    "--policy with --noise."
                )
            kind = OnlineDQNSettings if task.actions.kind == "discrete" else OnlineSACSettings
            length = steps if quality == "medium-replay" else learner_steps
            learner_settings: Any = parse(kind, settings | {"steps": length}, "the online learner")
            # A setting that an earlier log's learner did not yet have does not make this another log.
            known = earlier_recipe(path).get("learner") if path else None
            named = {*known, *settings} if isinstance(known, dict) else None
            recipe["learner"] = learner_settings.model_dump(mode="json", include=named)

        repeatable = environment is not None and not callable(behaviour)
        work = stack.enter_context(staging_folder(path, recipe, repeatable))
        log = Recording(task, envs.about, steps, recipe, path)
        if learns and log.room:
            history = (
                log
                if quality == "medium-replay"
                else Recording(task, envs.about, length, {}, work and work / HISTORY)
            )
            loop = Loop(work, quiet=quiet)
            learner_seed = log_seed if history is log else learner_seed
            behaviour = _learn(loop, "learner", envs, history, learner_settings, learner_seed)
            if quality == "medium":  # the same seed repeats the same learning, to stop earlier
                earlier = learner_settings.model_copy(update={"steps": steps_to_medium(history.dataset())})
                behaviour = _learn(loop, "medium", envs, history, earlier, learner_seed)
            noise = max(noise, learner_settings.final_noise)
        _record(log, envs, behaviour, log_seed, noise, quiet)
        return log.dataset()


def _check_source(quality: str | None, policy: object, noise: float) -> str | None:
    if quality is not None and policy is not None:
        raise StitchError("Give a quality or a policy, not both.")
    if not (isinstance(policy, Policy | str | os.PathLike | None) or callable(policy)):
        raise StitchError(
            f"policy is a Policy, a run's folder or a function of an observation, not a {type(policy).__name__}."
        )
    if quality is None and policy is None:
        quality = "medium-replay"
    if quality is not None and quality not in QUALITIES:
        raise StitchError(f"There is no quality {quality!r}. {choices(quality, QUALITIES)}")
    if not 0 <= noise <= 1:
        raise StitchError(f"noise is a share from 0 to 1, not {noise}.")
    if noise and quality == "medium-replay":
        raise StitchError("A medium-replay log has its learner's own noise. Set final_noise to change that.")
    return quality


def _name(behaviour: Behaviour) -> str:
    if not isinstance(behaviour, Policy):
        return f"function {getattr(behaviour, '__qualname__', type(behaviour).__name__)}"
    # What does not sway an action is left out, so that a policy keeps its name when stitchrl gains a setting.
    config = behaviour.actor.config
    idle = {key for key in ("top_actions", "pre_norm", "pretrained") if not getattr(config, key, None)}
    digest = hashlib.sha256(config.model_dump_json(exclude={*idle, "disagreement_limit"}).encode())
    for name, weight in behaviour.weights().state_dict().items():
        if ".disagreement." not in name:
            digest.update(np.ascontiguousarray(weight.cpu()).data)
    return f"{behaviour.origin.algo} policy {digest.hexdigest()[:16]}"


def _learn(
    loop: Loop, stage: str, env: EnvBatch, history: Recording, settings: OnlineSettings, seed: int
) -> Policy:
    if not history.episodes:  # a learner is of no use without the episodes that it learnt from
        loop.forget_later_stages()
    with seeded(seed, torch.device("cpu")):
        learner = OnlineLearner(env, history, settings, seed)
        loop.fit(stage, learner, lambda _: history.save())
    return learner.policy()


def _record(
    log: Recording, envs: EnvBatch, behaviour: Behaviour, seed: int, noise: float, quiet: bool
) -> None:
    if not log.room:
        return
    timer = SaveTimer()
    with deferred_interrupt() as interrupt, progress_bar("collect", log.steps, log.length, quiet) as show:
        try:
            while log.room and not interrupt.is_set():
                have = len(log.episodes) % envs.count  # a round that was cut short is played again whole
                first = seed + len(log.episodes) - have
                seeds, limit = range(first, first + envs.count), min(envs.step_limit(), log.length)
                player = NoisyPlayer(behaviour, envs, seeds, noise)
                for episode in play(envs, player, seeds, limit, record=True)[have:]:
                    log.add(episode)
                show(log.steps)
                timer.when_due(log.save)
        finally:  # whatever stopped it, the whole episodes are worth keeping
            log.save()
    if interrupt.is_set():
        if log.path:
            stderr.print(f"Stopped, with {log.steps:,} steps saved in {log.path}")
        raise KeyboardInterrupt
