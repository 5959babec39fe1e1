"""What is known about environments by name."""

import re
import warnings
from dataclasses import dataclass, replace
from typing import Any

from stitchrl.envs.ids import plain_id
from stitchrl.errors import StitchError
from stitchrl.spaces import Environment

# D4RL's returns of a random and of an expert policy (Fu et al. 2020).
REFERENCE_RETURNS = {
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
    "HalfCheetah": (-280.178953, 12135.0),
    "Ant": (-325.6, 3879.7),
}

# D4RL's Ant logs have 111 columns. Gymnasium's Ant-v4 has the first 27; the rest are contact forces, all zero.
PADDED_ANT = (111, 27)


@dataclass(frozen=True)
class Traits:
    """What an environment tells a reader of its logs. None is unknown."""

    time_limit: int | None = None
    observation_space: Any = None
    action_space: Any = None


def describe(env_id: str) -> Environment:
    """The record of an environment id, with its reference returns where they are known."""
    if (name := plain_id(env_id)).startswith("Atari/"):
        from stitchrl.envs import atari

        if game := atari.game_of(name):
            return atari.environment(game)
    return Environment(id=env_id, reference_returns=REFERENCE_RETURNS.get(re.sub(r"-v\d+$", "", name)))


def choose(given: str | Environment | None, logged: Environment | None) -> Environment | None:
    """The user's environment, else the log's. Naming the log's own keeps the settings that it recorded."""
    if given is None:
        return logged
    if logged and isinstance(given, str) and plain_id(given) == plain_id(logged.id):
        return logged.model_copy(update={"id": given})  # so the only prefix is the user's own
    return describe(given) if isinstance(given, str) else given


def without_module(environment: Environment) -> Environment:
    """An environment that a file names, which must never choose a module to import."""
    return environment.model_copy(update={"id": plain_id(environment.id)})


def traits(environment: Environment) -> Traits:
    """Ask Gymnasium about an environment. The spaces stay unknown if its simulator is not installed."""
    from stitchrl.envs.simulators import Unavailable, make

    try:
        with warnings.catch_warnings(action="ignore"):
            env = make(environment)
    except Unavailable:
        return Traits(time_limit(environment))
    env.close()
    return Traits(env.spec.max_episode_steps if env.spec else None, env.observation_space, env.action_space)


def time_limit(environment: Environment) -> int | None:
    """The most steps that an episode can take."""
    import gymnasium

    from stitchrl.envs.simulators import package_of, register

    limit = environment.kwargs.get("max_episode_steps")
    if isinstance(limit, int):
        return limit
    if not register(environment.id) and package_of(environment.id):  # which is not installed
        return None
    try:
        return gymnasium.spec(plain_id(environment.id)).max_episode_steps
    except gymnasium.error.Error as error:
        raise StitchError(f"Gymnasium does not know the environment {environment.id!r}: {error}") from error


def spec_json(environment: Environment) -> str | None:
    """Gymnasium's own record of an environment, where it is registered and can be written down."""
    from stitchrl.envs.simulators import register

    if (spec := register(environment.id)) is None or callable(spec.entry_point):
        return None
    kwargs: dict[str, Any] = spec.kwargs | environment.kwargs
    limit = kwargs.pop("max_episode_steps", spec.max_episode_steps)
    try:
        return replace(spec, kwargs=kwargs, max_episode_steps=limit).to_json()
    except TypeError, ValueError:  # a setting is a Python object
        return None
