"""The methods by name, and the one that suits a log."""

from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any

from pydantic import create_model

from stitchrl.catalogue.defaults import starting_settings
from stitchrl.data.dataset import Dataset
from stitchrl.errors import StitchError, choices
from stitchrl.settings import parse
from stitchrl.training.method import Settings
from stitchrl.training.pixels import PixelSettings
from stitchrl.training.registry import REGISTERED, Registration


class Algorithm(Registration):
    def resolve(
        self, preset: str | None, overrides: Mapping[str, Any], logs: Sequence[Dataset] = ()
    ) -> Settings:
        """Our defaults for these logs, or the preset, and then the overrides."""
        kind = self.settings
        if any(data.task.has_images for data in logs):
            kind = create_model(kind.__name__, __base__=(kind, PixelSettings))  # type: ignore[arg-type]
        values = starting_settings(self, preset, logs)
        if "width" in overrides and preset != "paper":  # our heads may not divide it
            values.pop("heads", None)
        return parse(
            kind, {key: values[key] for key in values if key in kind.model_fields} | {**overrides}, self.name
        )


def algorithms() -> dict[tuple[str, str], Algorithm]:
    """Ours and those of installed packages, by name and kind of action."""
    for plugin in entry_points(group="stitchrl.methods"):
        plugin.load()
    return {key: Algorithm(**vars(entry)) for key, entry in REGISTERED.items()}


def find(name: str, *kinds: str) -> Algorithm:
    """The method's form for the first of these kinds of action that it has."""
    known = algorithms()
    for kind in kinds:
        if (name, kind) in known:
            return known[name, kind]
    fitting = sorted({other for other, kind in known if kind in kinds})
    if any(other == name for other, _ in known):
        raise StitchError(
            f"{name} cannot learn this log's {kinds[0]} actions. Use one of: {', '.join(fitting)}."
        )
    raise StitchError(f"There is no algorithm {name!r}. {choices(name, fitting)}")


def choose(name: str | None, logs: Sequence[Dataset], preset: str | None) -> Algorithm:
    """The named method, which must suit every log's actions, or else the default for these logs."""
    first, *_ = [find(name or _default(logs, preset), *_kinds(data)) for data in logs]
    return first


def _kinds(data: Dataset) -> list[str]:
    """A method for one label also learns several discrete columns, as their logged combinations."""
    space = data.task.actions
    return [space.kind, *["discrete"] * all(space.label_counts)]


def _default(logs: Sequence[Dataset], preset: str | None) -> str:
    if len(logs) == 1 and not logs[0].task.has_images:
        if logs[0].task.actions.kind == "discrete":
            return "aem"
        if logs[0].sequential and preset is None:  # it has no paper
            return "qedt"
    return "edt" if all(data.sequential for data in logs) else "iql"
