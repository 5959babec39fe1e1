"""Gymnasium environments that fit a task."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import TransformObservation
from pydantic import ValidationError

from stitchrl.envs.actions import ActionMap
from stitchrl.envs.batch import EnvBatch, LocalEnvs, Vector, VectorEnvs
from stitchrl.envs.catalog import PADDED_ANT, choose, describe
from stitchrl.envs.ids import plain_id
from stitchrl.envs.remote import open_remote
from stitchrl.envs.simulators import METADRIVE, Env, configure, is_driving, make, register
from stitchrl.errors import StitchError, check_at_least
from stitchrl.spaces import Environment, Task
from stitchrl.workers import usable_cores

MOST_DEFAULT_WORKERS = 8

type EnvSource = str | Env | Vector | Callable[[], Env | Vector]


def make_env(env: str, *, render_mode: str | None = None, **settings: Any) -> Env:
    """One environment as `evaluate` makes it. `settings` are its simulator's."""
    environment = configure(describe(env), settings)
    return make(environment, **_overrides(environment, held_out=True, render_mode=render_mode))


@contextmanager
def open_envs(
    env: EnvSource | None,
    count: int,
    task: Task | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    held_out: bool = False,
    render: bool = False,
) -> Iterator[tuple[Environment | None, EnvBatch]]:
    """Yield the environment's record, if it can have one, and up to `count` copies that fit `task`.

    A vector has its own number of copies. An environment that is given as an object is not closed.
    """
    check_at_least(0, workers=workers or 0)
    remembered, environment = task.environment if task else None, None
    if isinstance(env, str | None):
        environment = configure(_resolve(env, remembered), settings)
        if workers is None and is_driving(environment.id):  # these cost far more than a policy
            workers = min(usable_cores(), MOST_DEFAULT_WORKERS)
        if plain_id(environment.id) == METADRIVE:
            count = min(count, workers or 1)
        overrides = _overrides(environment, held_out, "rgb_array" if render else None)
        env = partial(_make_as_registered, environment, register(environment.id), overrides)
    elif settings:
        raise StitchError(
            "Simulator settings go with an id. Give them to your own environment as you make it."
        )

    with ExitStack() as stack:
        envs: EnvBatch
        if workers and callable(env):
            envs = stack.enter_context(open_remote(partial(_make_in_worker, env, task), count, workers))
        elif workers:
            raise StitchError("Workers make their own environments. Give them an id or a function.")
        else:
            made = _checked(env() if callable(env) else env)
            if callable(env):
                stack.callback(made.close)
            if isinstance(made, VectorEnv):
                envs = VectorEnvs(made)
            else:
                more: list[Any] = [
                    stack.enter_context(closing(env())) for _ in range(count - 1) if callable(env)
                ]
                envs = LocalEnvs([_padded(each, task) for each in [made, *more]])
                environment = environment or _record(made, remembered)
        if task:
            envs.actions = ActionMap(task.actions, envs.about.action_space)
        yield environment, envs


def _overrides(environment: Environment, held_out: bool, render_mode: str | None) -> dict[str, Any]:
    overrides: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
    if plain_id(environment.id) == METADRIVE:
        overrides["held_out"] = environment.kwargs.get("held_out", held_out)
    return overrides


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


def _make_as_registered(environment: Environment, spec: EnvSpec | None, overrides: dict[str, Any]) -> Env:
    register(environment.id)
    if spec:  # a worker has not seen the caller's own registrations
        gymnasium.registry[spec.id] = spec
    return make(environment, **overrides)


def _checked(env: object) -> Env | Vector:
    if not isinstance(env, gymnasium.Env | VectorEnv):
        raise StitchError(
            "Give a Gymnasium id, environment or vector environment, or a function that makes one, not a "
            f"{type(env).__name__}."
        )
    return env


def _make_in_worker(factory: Callable[[], Env | Vector], task: Task | None) -> Env:
    if isinstance(env := _checked(factory()), VectorEnv):
        raise StitchError("A vector environment cannot be shared among workers. Use workers=0.")
    return _padded(env, task)


def _padded(env: Env, task: Task | None) -> Env:
    logged, given = PADDED_ANT
    is_ant = env.spec is not None and env.spec.name == "Ant"
    if is_ant and task and task.observations.shape == (logged,) and env.observation_space.shape == (given,):
        padded = gymnasium.spaces.Box(-np.inf, np.inf, (logged,), np.float64)
        return TransformObservation(env, lambda seen: np.pad(seen, (0, logged - given)), padded)
    return env
