"""Gymnasium environments that fit a task."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import TransformObservation
from pydantic import ValidationError

from stitchrl.envs.catalog import PADDED_ANT, choose, describe
from stitchrl.errors import StitchError
from stitchrl.spaces import DiscreteActions, Environment, Task

Env = gymnasium.Env[Any, Any]
MakeEnv = Callable[[], Env]


@contextmanager
def open_envs(
    env: str | MakeEnv | None, count: int, task: Task | None = None
) -> Iterator[tuple[Environment | None, list[Env]]]:
    """Yield the environment's record, if it can have one, and `count` copies that fit `task`."""
    remembered = task.environment if task else None
    if callable(env):
        environment, factory = None, env
    elif isinstance(env, str | None):
        environment = _resolve(env, remembered)
        factory = partial(_make, environment)
    else:
        raise StitchError(
            "Give an environment's id, or a function that makes one: several are played at once."
        )

    with ExitStack() as stack:
        envs = [stack.enter_context(factory()) for _ in range(count)]
        if len({id(made.unwrapped) for made in envs}) < count:
            raise StitchError(
                "The function must make a new environment on each call: several are played at once."
            )
        yield (
            environment or _record(envs[0], remembered),
            [_fit_to_task(made, task) if task else made for made in envs],
        )


def step_limit(env: Env, longest_logged: int = 0) -> int:
    """The environment's time limit. Without one, a bound that keeps a stuck policy from running for ever."""
    return (env.spec and env.spec.max_episode_steps) or max(10_000, 10 * longest_logged)


def first_action(space: gymnasium.Space[Any]) -> int:
    """The action that the first entry of an environment's mask stands for."""
    return int(space.start) if isinstance(space, gymnasium.spaces.Discrete) else 0


def _resolve(env_id: str | None, remembered: Environment | None) -> Environment:
    if env_id is not None:
        return choose(env_id, remembered) or describe(env_id)
    if remembered is None:
        raise StitchError("This policy's log named no environment. Give a Gymnasium id with --env.")
    if ":" in remembered.id:  # Gymnasium would import the module, and a file must never choose code to run
        raise StitchError(
            f"The policy's environment imports a module. To allow it, give --env {remembered.id}"
        )
    return remembered


def _record(env: Env, remembered: Environment | None) -> Environment | None:
    """How to make a function's environment again, unless a wrapper or a Python object has shaped it."""
    spec = env.spec
    if spec is None or spec.additional_wrappers or spec.id not in gymnasium.registry:
        return None
    known, registered = _resolve(spec.id, remembered), gymnasium.registry[spec.id]
    try:
        kwargs = Environment(id=spec.id, kwargs=spec.kwargs).kwargs
    except ValidationError:
        return None
    if spec.max_episode_steps != registered.max_episode_steps:
        kwargs["max_episode_steps"] = spec.max_episode_steps or -1
    return known.model_copy(update={"kwargs": kwargs})


def _make(environment: Environment) -> Env:
    try:
        with warnings.catch_warnings():
            # A log's environment is the version that wrote it, however old.
            warnings.filterwarnings("ignore", ".*is out of date")
            return gymnasium.make(environment.id, disable_env_checker=True, **environment.kwargs)  # type: ignore[arg-type]
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise StitchError(f"Gymnasium cannot make {environment.id!r}: {error}") from error


def _fit_to_task(env: Env, task: Task) -> Env:
    """`env` as the task's policies expect it, or an error if its actions are of another kind or size."""
    space, actions = env.action_space, task.actions
    if isinstance(actions, DiscreteActions):
        fits = all(isinstance(label, int) and space.contains(label) for label in actions.labels)
        ours = f"one of {list(actions.labels)}"
    else:
        fits = isinstance(space, gymnasium.spaces.Box) and np.prod(space.shape) == actions.size
        ours = f"{actions.size} continuous value(s)"
    if not fits:
        raise StitchError(f"The policy answers with {ours}, but the environment's actions are {space}.")

    logged, given = PADDED_ANT
    is_ant = env.spec is not None and env.spec.name == "Ant"
    if is_ant and task.observations.shape == (logged,) and env.observation_space.shape == (given,):
        padded = gymnasium.spaces.Box(-np.inf, np.inf, (logged,), np.float64)
        return TransformObservation(env, lambda seen: np.pad(seen, (0, logged - given)), padded)
    return env
