"""Methods by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, Literal, get_args

from pydantic import create_model

from stitchrl.data.dataset import Dataset
from stitchrl.envs.simulators import METADRIVE, is_driving
from stitchrl.errors import StitchError, choices
from stitchrl.settings import parse
from stitchrl.spaces import Task
from stitchrl.training.method import Method, Settings
from stitchrl.training.pixels import PixelSettings

ActionKind = Literal["continuous", "discrete", "mixed"]
ANY_ACTIONS = get_args(ActionKind)

# The EDT paper's, for whichever of them a method has.
ATARI = dict(reward_clip=1.0, discount=0.9974, bins=120, top_actions=0.15)
MOST_BATCHES = 4  # by default each task gets a single task's batch, until there are more tasks than this


@dataclass(frozen=True)
class Algorithm:
    name: str
    method: type[Method]
    settings: type[Settings]

    def resolve(self, preset: str | None, overrides: dict[str, Any], tasks: Sequence[Task] = ()) -> Settings:
        """Our defaults for these tasks, or the preset, and then the overrides."""
        presets = [name for name in ("paper", "driving", "steering") if getattr(self.method, name)]
        if preset is not None and preset not in presets:
            has = ", ".join(map(repr, presets)) if len(presets) != 1 else f"only {presets[0]!r}"
            raise StitchError(f"{self.name} has no preset {preset!r}; it has {has or 'none'}.")
        method, kind, images = self.method, self.settings, any(task.has_images for task in tasks)
        ours: dict[str, Any] = {}
        simulators = [task.environment.id for task in tasks if task.environment]
        if preset in ("driving", "steering") or any(map(is_driving, simulators)):
            ours |= method.driving
        if preset == "steering" or (preset is None and METADRIVE in simulators):
            ours |= method.steering
        if len(tasks) > 1:
            ours |= self._defaults("multitask", "several tasks at once")
        if images:
            if not all(task.has_images for task in tasks):
                raise StitchError("Tasks with images and tasks without cannot train one policy.")
            ours |= self._defaults("pixels", "images")
            kind = create_model(kind.__name__, __base__=(kind, PixelSettings))  # type: ignore[arg-type]
        if len(tasks) > 1:
            single = ours.get("batch_size", kind.model_fields["batch_size"].default)
            ours["batch_size"] = single * min(len(tasks), MOST_BATCHES)
        if "width" in overrides:  # our heads may not divide it
            ours.pop("heads", None)
        values = {**method.paper, **(method.paper_pixels if images else {})} if preset == "paper" else ours
        if images and all(task.is_atari for task in tasks):
            values |= {key: value for key, value in ATARI.items() if key in kind.model_fields}
        return parse(kind, values | overrides, self.name)

    def _defaults(self, ability: str, what: str) -> dict[str, Any]:
        if (defaults := getattr(self.method, ability)) is None:
            able = {
                known.name for known in algorithms().values() if getattr(known.method, ability) is not None
            }
            raise StitchError(f"{self.name} cannot learn from {what}. Use one of: {', '.join(sorted(able))}.")
        return dict(defaults)


_ALGORITHMS: dict[tuple[str, str], Algorithm] = {}


def register[M: type[Method]](
    name: str, settings: type[Settings], actions: ActionKind | Sequence[ActionKind] | None = None
) -> Callable[[M], M]:
    """Offer a method as `algo=name`, for these kinds of action. By default, continuous and discrete ones."""

    def add(method: M) -> M:
        for kind in [actions] if isinstance(actions, str) else actions or ("continuous", "discrete"):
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


def choose(name: str | None, logs: Sequence[Dataset], preset: str | None) -> Algorithm:
    """The named method, which must suit every log's actions, or else the default for these logs."""
    first, *_ = [find(name or _default(logs, preset), data.task.actions.kind) for data in logs]
    return first


def _default(logs: Sequence[Dataset], preset: str | None) -> str:
    if len(logs) == 1 and not logs[0].task.has_images:
        if logs[0].task.actions.kind == "discrete":
            return "aem"
        if logs[0].sequential and preset is None:  # it has no paper
            return "qedt"
    return "edt" if all(data.sequential for data in logs) else "iql"
