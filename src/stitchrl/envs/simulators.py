"""Making one environment from its record, through our adapter where its simulator needs one."""

import re
import sys
import warnings
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from pydantic import ValidationError

from stitchrl.console import stderr
from stitchrl.envs import atari, highway
from stitchrl.envs.ids import plain_id
from stitchrl.errors import StitchError, require
from stitchrl.spaces import Environment

Env = gymnasium.Env[Any, Any]

METADRIVE = "MetaDrive-v0"


class Package(NamedTuple):
    """A simulator whose ids Gymnasium knows only once it is imported."""

    module: str
    extra: str
    ids: str  # a pattern for how they start


HIGHWAY = Package(
    "highway_env",
    "highway",
    r"(highway|merge|roundabout|intersection|racetrack|parking|exit|two-way|u-turn)-",
)
PACKAGES = (
    HIGHWAY,
    Package("ale_py", "atari", r"ALE/|Atari/\w+-v0$|\w+NoFrameskip-v"),
    Package("metadrive", "metadrive", f"{METADRIVE}$"),
    Package(
        "gymnasium_robotics",
        "robotics",
        r"AdroitHand|(Ant|Point)Maze_|Fetch(PickAndPlace|Push|Reach|Slide)|FrankaKitchen|Hand(Manipulate|Reach)",
    ),
)


class Unavailable(StitchError):
    """The environment is known, but its simulator is not installed."""


def package_of(env_id: str) -> Package | None:
    return next((package for package in PACKAGES if re.match(package.ids, plain_id(env_id))), None)


def register(env_id: str) -> EnvSpec | None:
    """Tell Gymnasium of the simulator that `env_id` belongs to. -> its record there, if it has one.

    A file may have named the id, so only `PACKAGES` are imported, and never its "module:" prefix.
    """
    if (name := plain_id(env_id)) not in gymnasium.registry:
        if name == METADRIVE:
            gymnasium.register(METADRIVE, "stitchrl.envs.metadrive:MetaDrive", max_episode_steps=1000)
        elif atari.game_of(name):
            atari.register()
        elif (package := package_of(name)) and find_spec(package.module):
            require(package.module, package.extra)
    return gymnasium.registry.get(name)


def is_highway(env_id: str) -> bool:
    if spec := gymnasium.registry.get(plain_id(env_id)):
        return str(spec.entry_point).startswith(highway.OWN)
    return package_of(env_id) == HIGHWAY and env_id.rpartition(":")[0] in ("", HIGHWAY.module)


def is_driving(env_id: str) -> bool:
    return plain_id(env_id) == METADRIVE or is_highway(env_id)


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
    package, ours = package_of(environment.id), spec and str(spec.entry_point).startswith("stitchrl.")
    if package and (ours or not (spec or ":" in environment.id)) and not find_spec(package.module):
        raise Unavailable(
            f'{environment.id} needs {package.module}. In the checkout, run: pip install ".[{package.extra}]"'
        )
    if on_highway := is_highway(environment.id):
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
            _import_simulator(environment.id)
            _keep_mujoco_off_the_disk()
            env = gymnasium.make(environment.id, **kwargs)
    except (gymnasium.error.Error, ImportError, TypeError, ValueError, KeyError, AssertionError) as error:
        missing = isinstance(error, gymnasium.error.DependencyNotInstalled | ImportError)
        kind = Unavailable if missing else StitchError
        raise kind(f"Gymnasium cannot make the environment {environment.id!r}: {error}") from error
    return highway.Highway(env) if on_highway else env


def _import_simulator(env_id: str) -> None:
    """As Gymnasium is about to."""
    if module := env_id.rpartition(":")[0]:
        import_module(module)
    if (spec := gymnasium.registry.get(plain_id(env_id))) and isinstance(spec.entry_point, str):
        load_env_creator(spec.entry_point)


def _keep_mujoco_off_the_disk() -> None:
    """Without a handler for its warnings, MuJoCo writes them to MUJOCO_LOG.TXT in the working folder."""
    if (mujoco := sys.modules.get("mujoco")) and not mujoco.get_mju_user_warning():
        mujoco.set_mju_user_warning(_show_mujoco_warning)


@cache
def _show_mujoco_warning(text: str) -> None:
    if "deprecated" not in text:  # those are for whoever wrote the model
        stderr.print(f"Warning from MuJoCo: {text}", style="yellow")
