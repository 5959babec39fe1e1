"""What is known about environments by name."""

import re
import warnings
from dataclasses import dataclass
from typing import Any

from stitchrl.errors import StitchError
from stitchrl.spaces import Environment

# D4RL's returns of a random and of an expert policy (Fu et al. 2020).
REFERENCE_RETURNS = {
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
    "HalfCheetah": (-280.178953, 12135.0),
    "Ant": (-325.6, 3879.7),
}


@dataclass(frozen=True)
class Traits:
    """What an environment tells a reader of its logs. None is unknown."""

    time_limit: int | None = None
    observation_space: Any = None
    action_space: Any = None


def describe(env_id: str) -> Environment:
    """The record of an environment id, with its reference returns where they are known."""
    return Environment(id=env_id, reference_returns=REFERENCE_RETURNS.get(re.sub(r"-v\d+$", "", env_id)))


def disarm(environment: Environment) -> Environment:
    """An environment that a file names, without the "module:" prefix that Gymnasium would import."""
    return environment.model_copy(update={"id": environment.id.rpartition(":")[2]})


def traits(environment: Environment) -> Traits:
    """Ask Gymnasium about an environment. The spaces stay unknown if its simulator is not installed."""
    import gymnasium

    kwargs: dict[str, Any] = environment.kwargs
    try:
        with warnings.catch_warnings(action="ignore"):  # the v4 robots are deprecated, but closest to D4RL's
            env = gymnasium.make(environment.id, **kwargs)
    except (gymnasium.error.DependencyNotInstalled, ImportError):
        return Traits(time_limit(environment))
    except (gymnasium.error.Error, TypeError) as error:
        raise StitchError(f"Gymnasium cannot make the environment {environment.id!r}: {error}") from error
    with env:
        return Traits(env.spec and env.spec.max_episode_steps, env.observation_space, env.action_space)


def time_limit(environment: Environment) -> int | None:
    """The most steps that an episode can take."""
    import gymnasium

    limit = environment.kwargs.get("max_episode_steps")
    if isinstance(limit, int):
        return limit
    try:
        return gymnasium.spec(disarm(environment).id).max_episode_steps
    except gymnasium.error.Error as error:
        raise StitchError(f"Gymnasium does not know the environment {environment.id!r}: {error}") from error
