"""Gymnasium environments that fit a task."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import psutil
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import TransformObservation
from pydantic import ValidationError

from stitchrl.envs.catalog import PADDED_ANT, choose, describe
from stitchrl.envs.fleet import Fleet, MakeEnv, Workers
from stitchrl.envs.simulators import METADRIVE, Env, configure, is_driving, make, register
from stitchrl.errors import StitchError, check_at_least
from stitchrl.spaces import DiscreteActions, Environment, Task

MOST_DEFAULT_WORKERS = 8


def make_env(env: str, *, render_mode: str | None = None, **settings: Any) -> Env:
    """One environment as `collect` makes it. `settings` are its simulator's."""
    return make(configure(describe(env), settings), **({"render_mode": render_mode} if render_mode else {}))


@contextmanager
def open_envs(
    env: str | MakeEnv | None,
    count: int,
    task: Task | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    held_out: bool = False,
    render: bool = False,
) -> Iterator[tuple[Environment | None, Fleet]]:
    """Yield the environment's record, if it can have one, and up to `count` copies that fit `task`."""
    check_at_least(0, workers=workers or 0)
    remembered, environment = task.environment if task else None, None
    if callable(env):
        if settings:
            raise StitchError("Simulator settings go with an id. A function makes its environment by itself.")
        factory = env
    elif isinstance(env, str | None):
        environment = configure(_resolve(env, remembered), settings)
        overrides: dict[str, Any] = {"render_mode": "rgb_array"} if render else {}
        if workers is None and is_driving(environment.id):  # these cost far more than a policy
            workers = min(usable_cores(), MOST_DEFAULT_WORKERS)
        if environment.id == METADRIVE:
            count = min(count, workers or 1)
            overrides["held_out"] = environment.kwargs.get("held_out", held_out)
        factory = partial(_make_as_registered, environment, register(environment.id), overrides)
    else:
        raise StitchError(
            "Give an environment's id, or a function that makes one: several are played at once."
        )

    with ExitStack() as stack:
        if workers:
            fitted = partial(_make_fitted, factory, task)
            yield environment, stack.enter_context(closing(Workers(fitted, count, workers)))
            return
        envs = [stack.enter_context(factory()) for _ in range(count)]
        yield environment or _record(envs[0], remembered), Fleet([_fit_to_task(made, task) for made in envs])


def step_limit(envs: Fleet, longest_logged: int = 0) -> int:
    """The environment's time limit. Without one, a bound that keeps a stuck policy from running for ever."""
    return envs.about.time_limit or max(10_000, 10 * longest_logged)


def first_action(space: gymnasium.Space[Any]) -> int:
    """The action that the first entry of an environment's mask stands for."""
    return int(space.start) if isinstance(space, gymnasium.spaces.Discrete) else 0


def usable_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1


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


def _make_fitted(factory: MakeEnv, task: Task | None) -> Env:
    return _fit_to_task(factory(), task)


def _fit_to_task(env: Env, task: Task | None) -> Env:
    """`env` as the task's policies expect it, or an error if its actions are of another kind or size."""
    if task is None:
        return env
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
