"""What several commands share: `--set`, and printing JSON."""

import json
from collections.abc import Callable
from inspect import signature
from typing import Annotated, Any

from cyclopts import Parameter

from stitchrl.errors import StitchError

Assignments = Annotated[tuple[str, ...], Parameter(name="--set", negative=(), consume_multiple=False)]
Flag = Annotated[bool, Parameter(negative=())]
JsonFlag = Annotated[bool, Parameter(name="--json", negative=())]


def keywords(assignments: tuple[str, ...], function: Callable[..., Any]) -> dict[str, Any]:
    """`--set KEY=VALUE` as `function`'s extra keywords. The settings' own types read the text."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        key = key.replace("-", "_")
        if not equals:
            raise StitchError(f"--set takes KEY=VALUE, such as --set lr=0.001, not {assignment!r}.")
        if key in signature(function).parameters:
            raise StitchError(f"{key} is not a setting, but an argument of the command. See --help.")
        settings[key] = value
    return settings


def print_json(value: Any) -> None:
    print(json.dumps(value))
