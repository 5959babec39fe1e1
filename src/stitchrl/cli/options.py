"""What several commands share: `--set`, and printing JSON."""

import ast
import json
from collections.abc import Callable
from contextlib import suppress
from inspect import signature
from typing import Annotated, Any

from cyclopts import Parameter

from stitchrl.console import show
from stitchrl.errors import StitchError

Assignments = Annotated[tuple[str, ...], Parameter(name="--set", negative=(), consume_multiple=False)]
EnvAssignments = Annotated[tuple[str, ...], Parameter(name="--env-set", negative=(), consume_multiple=False)]
Flag = Annotated[bool, Parameter(negative=())]
JsonFlag = Annotated[bool, Parameter(name="--json", negative=())]


def keywords(assignments: tuple[str, ...], function: Callable[..., Any]) -> dict[str, Any]:
    """`--set KEY=VALUE` as `function`'s extra keywords. The settings' own types read the text."""
    settings = _pairs(assignments, "--set", "lr=0.001")
    if taken := settings.keys() & signature(function).parameters:
        raise StitchError(f"{min(taken)} is not a setting, but an argument of the command. See --help.")
    return settings


def simulator_settings(assignments: tuple[str, ...]) -> dict[str, Any]:
    """`--env-set KEY=VALUE`. Simulators declare no types, so a value is JSON or a Python literal, or else text."""
    settings = _pairs(assignments, "--env-set", "traffic_density=0.2")
    for key, text in settings.items():
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                settings[key] = read(text)
    return settings


def _pairs(assignments: tuple[str, ...], option: str, example: str) -> dict[str, Any]:
    pairs = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise StitchError(f"{option} takes KEY=VALUE, such as {option} {example}, not {assignment!r}.")
        pairs[key.replace("-", "_")] = value
    return pairs


def print_json(value: Any) -> None:
    show(json.dumps(value))
