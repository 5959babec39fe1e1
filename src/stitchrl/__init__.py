"""Offline reinforcement learning: learn a decision policy from logs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stitchrl.errors import StitchError

if TYPE_CHECKING:
    from stitchrl.collection.collect import collect
    from stitchrl.data.audit.audit import inspect
    from stitchrl.data.dataset import Dataset
    from stitchrl.data.load import load
    from stitchrl.envs.make import make_env
    from stitchrl.estimation.estimate import estimate
    from stitchrl.estimation.results import Estimate
    from stitchrl.evaluation.evaluate import Evaluation, evaluate
    from stitchrl.exporting.export import export
    from stitchrl.policy.agent import Agent
    from stitchrl.policy.multitask import MultiTaskPolicy
    from stitchrl.policy.policy import Policy, load_policy
    from stitchrl.reporting.report import report
    from stitchrl.runs.train import train
    from stitchrl.studies.study import Study, study
    from stitchrl.studies.table import study_table

__all__ = [
    "Agent",
    "Dataset",
    "Estimate",
    "Evaluation",
    "MultiTaskPolicy",
    "Policy",
    "StitchError",
    "Study",
    "collect",
    "estimate",
    "evaluate",
    "export",
    "inspect",
    "load",
    "load_policy",
    "make_env",
    "report",
    "study",
    "study_table",
    "train",
]

# Names load on first use, so that reading a log never waits for PyTorch.
_HOMES = {
    "Agent": "policy.agent",
    "Dataset": "data.dataset",
    "Estimate": "estimation.results",
    "Evaluation": "evaluation.evaluate",
    "MultiTaskPolicy": "policy.multitask",
    "Policy": "policy.policy",
    "Study": "studies.study",
    "collect": "collection.collect",
    "estimate": "estimation.estimate",
    "evaluate": "evaluation.evaluate",
    "export": "exporting.export",
    "inspect": "data.audit.audit",
    "load": "data.load",
    "load_policy": "policy.policy",
    "make_env": "envs.make",
    "report": "reporting.report",
    "study": "studies.study",
    "study_table": "studies.table",
    "train": "runs.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stitchrl' has no attribute {name!r}")
    return getattr(import_module(f"stitchrl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
