"""What a method outside the package builds on. See docs/new-method.md."""

from stitchrl.algos import losses
from stitchrl.nets.critics import QFunction
from stitchrl.nets.mlp import mlp
from stitchrl.policy.actor import Actor
from stitchrl.policy.feedforward import DirectActor, DirectConfig
from stitchrl.training.method import (
    Handover,
    Learner,
    Method,
    Phase,
    Settings,
    Sync,
    ValueSettings,
    frozen_copy,
)
from stitchrl.training.registry import register
from stitchrl.training.replay import Batch, Replay
from stitchrl.training.returns import returns_to_go

__all__ = [
    "Actor",
    "Batch",
    "DirectActor",
    "DirectConfig",
    "Handover",
    "Learner",
    "Method",
    "Phase",
    "QFunction",
    "Replay",
    "Settings",
    "Sync",
    "ValueSettings",
    "frozen_copy",
    "losses",
    "mlp",
    "register",
    "returns_to_go",
]
