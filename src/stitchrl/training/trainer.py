"""What one run trains: a method for each task, and the one learner that holds them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from stitchrl.data.dataset import Dataset
from stitchrl.device import fast_products
from stitchrl.errors import StitchError
from stitchrl.nets.gpt2 import load_gpt2
from stitchrl.nets.transformer import Transformer
from stitchrl.policy.multitask import MultiTaskPolicy
from stitchrl.policy.policy import Policy, Provenance
from stitchrl.policy.scaling import Scaling
from stitchrl.policy.vision import VisionConfig
from stitchrl.spaces import Task
from stitchrl.training.method import Learner, Method, Settings
from stitchrl.training.multitask import MultiTask, share
from stitchrl.training.outliers import without_outliers
from stitchrl.training.pixels import FromPixels
from stitchrl.training.registry import Registration
from stitchrl.training.replay import Replay

MOST_COMBINATIONS = 4096  # of several discrete columns, for a method that values each one


class Trainer:
    def __init__(
        self,
        algorithm: Registration,
        settings: Settings,
        logs: Mapping[str | None, Dataset],
        device: torch.device,
    ) -> None:
        self.algo, self.settings, self.logs = algorithm.name, settings, logs
        self.facts: dict[str | None, dict[str, Any]] = {}  # for each task's provenance, of its whole log
        each = settings.model_copy(update={"batch_size": math.ceil(settings.batch_size / len(logs))})
        self.methods = [build(algorithm, each, data, device) for data in logs.values()]
        self.learners: list[Learner] = [
            FromPixels(method, data).to(device) if data.task.has_images else method
            for method, data in zip(self.methods, logs.values(), strict=True)
        ]
        self.learner = MultiTask(self.learners, settings) if len(logs) > 1 else self.learners[0]
        if len(logs) > 1:
            self._share_weights()

    def load_pretrained(self) -> None:
        if source := getattr(self.settings, "pretrained", None):
            for net in self.methods[0].modules():
                if isinstance(net, Transformer):
                    load_gpt2(net, source)

    @fast_products()  # as inside the loop, so that calibration rounds alike wherever it is asked for
    def policy(self, step: int) -> Policy | MultiTaskPolicy:
        """The weights as they stand after `step` updates."""
        policies = {}
        for (name, data), method, learner in zip(self.logs.items(), self.methods, self.learners, strict=True):
            method.calibrate(learner.observe)
            origin = Provenance(
                algo=self.algo,
                steps=step,
                planned_steps=self.settings.steps,
                logged_return=float(data.returns.mean()) if data.sequential else None,
                masked=data.action_masks is not None,
            ).model_copy(update=self.facts.get(name))
            policies[name] = Policy(method.replay.scaling.task, method.replay.scaling, method.actor, origin)
        return policies.get(None) or MultiTaskPolicy({str(name): policies[name] for name in policies})

    def _share_weights(self) -> None:
        tasks = [data.task for data in self.logs.values()]
        seen_alike = tasks[0].has_images and len({task.observations for task in tasks}) == 1

        def shared(method: Method, learner: Learner) -> nn.Module:
            if seen_alike and len({task.actions for task in tasks}) == 1:  # as Atari's games: the heads too
                return learner
            return nn.ModuleList([*method.shared_modules(), *[method.replay.scaling] * seen_alike])

        owner, *borrowers = map(shared, self.methods, self.learners, strict=True)
        for borrower in borrowers:
            share(owner, borrower)


def build(algorithm: Registration, settings: Settings, data: Dataset, device: torch.device) -> Method:
    """An untrained method, with its scaling fitted to the log."""
    data, joined = (
        without_outliers(data),
        (algorithm.actions, data.task.actions.kind) == ("discrete", "mixed"),
    )
    combinations = np.unique(data.actions, axis=0) if joined else ()
    if len(combinations) > MOST_COMBINATIONS:
        raise StitchError(
            f"{algorithm.name} values each logged combination of the action columns. This log has "
            f"{len(combinations):,}, and the limit is {MOST_COMBINATIONS:,}. Use qedt, aac, iql, edt or bc."
        )
    scaling = fit_scaling(data, settings, data.task, combinations)
    return algorithm.method(Replay(data, scaling, device), settings).to(device)


def fit_scaling(data: Dataset, settings: Any, task: Task, combinations: Any = ()) -> Scaling:
    scaling = Scaling(task, settings if isinstance(settings, VisionConfig) else None, combinations)
    if clip := scaling.reward_clip:
        data = replace(data, rewards=data.rewards.clip(-clip, clip))
    scaling.fit(data.observations, settings.reward_size(data))
    return scaling
