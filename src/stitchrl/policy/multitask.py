"""One policy for several tasks."""

import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from stitchrl.device import choose_device
from stitchrl.errors import StitchError, choices
from stitchrl.policy.policy import Policy, load_policies, save_policies


class MultiTaskPolicy(Mapping[str, Policy]):
    """An ordinary `Policy` for each task's name. They share one body, which their file holds once."""

    def __init__(self, policies: Mapping[str, Policy]) -> None:
        self._policies = dict(policies)

    def __getitem__(self, task: str) -> Policy:
        if task not in self._policies:
            raise UnknownTask(f"There is no task {task!r}. {choices(str(task), self._policies)}")
        return self._policies[task]

    def __iter__(self) -> Iterator[str]:
        return iter(self._policies)

    def __len__(self) -> int:
        return len(self._policies)

    def __repr__(self) -> str:
        return f"<MultiTaskPolicy: {', '.join(self)}>"

    def adjust(self, **settings: Any) -> MultiTaskPolicy:
        return MultiTaskPolicy({task: policy.adjust(**settings) for task, policy in self.items()})

    def to(self, device: str | torch.device) -> MultiTaskPolicy:
        """A copy that acts on `device`, with its body still shared."""
        copies = copy.deepcopy(self._policies)
        for policy in copies.values():
            policy.weights().to(choose_device(str(device))).eval()
        return MultiTaskPolicy(copies)

    def save(self, path: str | os.PathLike[str]) -> None:
        save_policies(path, self)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> MultiTaskPolicy:
        """Open every task of a run's folder or a policy file. `load_policy(path, task=NAME)` opens one."""
        policies = load_policies(path)
        if isinstance(policies, Policy):
            raise StitchError(f"{path} has a single task. Open it with load_policy.")
        return MultiTaskPolicy(policies)


class UnknownTask(StitchError, KeyError):
    __str__ = StitchError.__str__
