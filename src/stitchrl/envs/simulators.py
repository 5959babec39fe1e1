"""Making one environment from its record, through our adapter where its simulator needs one."""

import re
import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from pydantic import ValidationError

from stitchrl.envs import atari, highway
from stitchrl.errors import StitchError, require
from stitchrl.spaces import Environment

Env = gymnasium.Env[Any, Any]

METADRIVE = "MetaDrive-v0"
_HIGHWAY_IDS = re.compile(r"(highway|merge|roundabout|intersection|racetrack|parking|exit|two-way|u-turn)-")


class Unavailable(StitchError):
    """The environment is known, but its simulator is not installed."""


def register(env_id: str) -> EnvSpec | None:
    """Tell Gymnasium of the simulator that `env_id` belongs to. -> its record there, if it has one."""
    if env_id == METADRIVE and env_id not in gymnasium.registry:
        gymnasium.register(METADRIVE, "stitchrl.envs.metadrive:MetaDrive", max_episode_steps=1000)
    elif atari.game_of(env_id):
        atari.register()
    elif env_id not in gymnasium.registry and _HIGHWAY_IDS.match(env_id) and find_spec("highway_env"):
        require("highway_env", "highway")
    return gymnasium.registry.get(env_id)


def is_highway(env_id: str) -> bool:
    spec = gymnasium.registry.get(env_id)
    return str(spec.entry_point).startswith(highway.OWN) if spec else bool(_HIGHWAY_IDS.match(env_id))


def is_driving(env_id: str) -> bool:
    return env_id == METADRIVE or is_highway(env_id)


def configure(environment: Environment, settings: Mapping[str, Any] | None) -> Environment:
    """The same environment with further settings of its simulator."""
    kwargs: dict[str, Any] = dict(environment.kwargs)
    for key, value in (settings or {}).items():
        if (
            is_highway(environment.id)
            and key not in ("config", "max_episode_steps")
            and isinstance(kwargs.get("config"), dict | None)
        ):
            kwargs["config"] = (kwargs.get("config") or {}) | {key: value}
        else:
            kwargs[key] = value
    try:
        return Environment(id=environment.id, kwargs=kwargs, reference_returns=environment.reference_returns)
    except ValidationError:
        raise StitchError(
            "A simulator's settings must be numbers, text, lists or dicts. For other objects, give a function "
            "that makes the environment."
        ) from None


def make(environment: Environment, **overrides: Any) -> Env:
    spec = register(environment.id)
    kwargs: dict[str, Any] = {"disable_env_checker": True} | environment.kwargs | overrides
    if environment.id == METADRIVE and not find_spec("metadrive"):
        raise Unavailable('MetaDrive needs Python 3.11. In the checkout, run: pip install ".[metadrive]"')
    if atari.game_of(environment.id) and not find_spec("ale_py"):
        raise Unavailable('This needs ale-py. In the checkout, run: pip install ".[atari]"')
    if on_highway := is_highway(environment.id):
        if not (spec or find_spec("highway_env")):
            raise Unavailable('This needs highway-env. In the checkout, run: pip install ".[highway]"')
        if not spec:
            raise StitchError(
                f"highway-env has no {environment.id!r}. Give an id with its version, as highway-fast-v0."
            )
        highway.check_config(spec, kwargs.get("config"))
    highway.refuse_imports(kwargs.get("config"))  # under any id, as Gymnasium also resolves partial ones
    try:
        with warnings.catch_warnings():
            # A log's environment is the version that wrote it, however old.
            warnings.filterwarnings("ignore", ".*is out of date")
            env = gymnasium.make(environment.id, **kwargs)
    except (gymnasium.error.Error, ImportError, TypeError, ValueError, KeyError, AssertionError) as error:
        missing = isinstance(error, gymnasium.error.DependencyNotInstalled | ImportError)
        kind = Unavailable if missing else StitchError
        raise kind(f"Gymnasium cannot make the environment {environment.id!r}: {error}") from error
    return highway.Highway(env) if on_highway else env
