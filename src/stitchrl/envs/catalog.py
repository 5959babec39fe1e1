"""What is known about environments by name."""

import re

from stitchrl.errors import StitchError
from stitchrl.spaces import Environment

# D4RL's returns of a random and of an expert policy (Fu et al. 2020).
REFERENCE_RETURNS = {
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
    "HalfCheetah": (-280.178953, 12135.0),
    "Ant": (-325.6, 3879.7),
}


def describe(env_id: str) -> Environment:
    """The record of an environment id, with its reference returns where they are known."""
    return Environment(id=env_id, reference_returns=REFERENCE_RETURNS.get(re.sub(r"-v\d+$", "", env_id)))


def time_limit(environment: Environment) -> int | None:
    """The most steps that an episode can take."""
    import gymnasium

    limit = environment.kwargs.get("max_episode_steps")
    if isinstance(limit, int):
        return limit
    try:
        return gymnasium.spec(environment.id).max_episode_steps
    except gymnasium.error.Error as error:
        raise StitchError(f"Gymnasium does not know the environment {environment.id!r}: {error}") from error
