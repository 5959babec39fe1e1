"""Offline reinforcement learning: learn a decision policy from logs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stitchrl.errors import StitchError

if TYPE_CHECKING:
    from stitchrl.data.audit import inspect
    from stitchrl.data.dataset import Dataset
    from stitchrl.data.load import load

__all__ = ["Dataset", "StitchError", "inspect", "load"]

# Names load on first use, so that reading a log never waits for PyTorch.
_HOMES = {
    "Dataset": "data.dataset",
    "inspect": "data.audit",
    "load": "data.load",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stitchrl' has no attribute {name!r}")
    return getattr(import_module(f"stitchrl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
