"""Fingerprints of the code behind a study's numbers, so that no other code's results are reused."""

import hashlib
import inspect
import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec, load_env_creator

PACKAGE = Path(__file__).parents[1]
_PRESENTATION = {"cli", "demo.py", "exporting", "reporting"}  # these sway no number
_LIBRARIES = ("gymnasium", "numpy", "torch")


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


@cache
def package_digest() -> str:
    """Of our source, since a checkout's version number does not move with it, and of our main libraries."""
    files = {path.relative_to(PACKAGE).parts: path for path in PACKAGE.rglob("[!.]*.py")}
    texts = [_text(files[name]) for name in sorted(files) if name[0] not in _PRESENTATION]
    return digest(texts, [version(name).partition("+")[0] for name in _LIBRARIES])


def simulator_digest(simulators: Iterable[EnvSpec]) -> str:
    """Of their registrations and the files that define them."""
    return digest(
        [
            (
                source_digest(
                    load_env_creator(entry) if isinstance(entry := spec.entry_point, str) else entry
                ),
                spec.max_episode_steps,
                json.dumps(spec.kwargs, skipkeys=True, default=lambda value: type(value).__name__),
            )
            for spec in simulators
        ]
    )


def source_digest(thing: Any) -> str:
    """Of the files that define a function, or a class and its parents. In a notebook, of its functions."""
    thing, texts = thing.func if isinstance(thing, partial) else thing, []
    for part in getattr(thing, "__mro__", [thing]):
        if (file := getattr(inspect.getmodule(part), "__file__", None)) and Path(file).is_file():
            texts += [] if Path(file).is_relative_to(PACKAGE) else [_text(Path(file))]
            continue
        for function in filter(inspect.isfunction, [part, *getattr(part, "__dict__", {}).values()]):
            with suppress(OSError):
                texts.append(inspect.getsource(function))
    return digest(texts)


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")  # with the same line ends on every system
