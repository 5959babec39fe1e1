"""How a user's mistake is reported."""

import difflib
from collections.abc import Iterable, Mapping
from importlib import import_module
from numbers import Integral
from types import ModuleType
from typing import Any

from stitchrl.console import printable


class StitchError(ValueError):
    """A mistake in the user's files or settings. The message names the cause and the mend."""

    def __str__(self) -> str:
        return printable(super().__str__())  # Python itself prints one that nobody catches


class DifferentTasks(StitchError):
    """Logs that cannot be joined, but can train one policy as separate tasks."""


class UnusedOption(StitchError):
    """An option for reading logs that this log's format cannot honour."""


class FileInUse(StitchError):
    """A file that cannot be replaced for now: on Windows, one that another program has open."""


def choices(wrong: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, then all of them."""
    names = list(known)
    nearest = difflib.get_close_matches(wrong, names, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Choose from: {', '.join(names)}."


def check_at_least(least: int, **values: int) -> None:
    for name, value in values.items():
        if not (isinstance(value, Integral) and value >= least):
            raise StitchError(f"{name} must be a whole number from {least} up, not {value!r}.")


def check_version(path: object, fields: Mapping[str, Any], known: int) -> None:
    if fields["format_version"] > known:
        raise StitchError(f"{path} was written by a newer stitchrl. Upgrade to open it.")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise StitchError(
            f'This needs {module}, from the "{extra}" extra. In the checkout, run: pip install ".[{extra}]"'
        ) from error
