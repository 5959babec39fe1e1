"""Methods by name."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, Literal, TypeVar, get_args

from stitchrl.errors import StitchError, choices
from stitchrl.settings import parse
from stitchrl.training.method import Method, Settings

ActionKind = Literal["continuous", "discrete"]


@dataclass(frozen=True)
class Algorithm:
    name: str
    method: type[Method]
    settings: type[Settings]

    def resolve(self, preset: str | None, overrides: dict[str, Any]) -> Settings:
        if preset is not None and (preset != "paper" or not self.method.paper):
            presets = "only 'paper'" if self.method.paper else "none"
            raise StitchError(f"{self.name} has no preset {preset!r}; it has {presets}.")
        return parse(self.settings, {**(self.method.paper if preset else {}), **overrides}, self.name)


_ALGORITHMS: dict[tuple[str, str], Algorithm] = {}
M = TypeVar("M", bound=type[Method])


def register(name: str, settings: type[Settings], actions: ActionKind | None = None) -> Callable[[M], M]:
    """Offer a method as `algo=name`, for one kind of action or for both."""

    def add(method: M) -> M:
        for kind in [actions] if actions else get_args(ActionKind):
            _ALGORITHMS[name, kind] = Algorithm(name, method, settings)
        return method

    return add


def algorithms() -> dict[tuple[str, str], Algorithm]:
    """Ours and those of installed packages, by name and kind of action."""
    import_module("stitchrl.algos")
    for plugin in entry_points(group="stitchrl.methods"):
        plugin.load()
    return _ALGORITHMS


def find(name: str, actions: ActionKind) -> Algorithm:
    known = algorithms()
    if (name, actions) in known:
        return known[name, actions]
    fitting = sorted(other for other, kind in known if kind == actions)
    if any(other == name for other, _ in known):
        raise StitchError(
            f"{name} cannot learn this log's {actions} actions. Use one of: {', '.join(fitting)}."
        )
    raise StitchError(f"There is no algorithm {name!r}. {choices(name, fitting)}")
