"""A trained policy, and its file."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, ValidationError
from torch import Tensor

from stitchrl.device import choose_device
from stitchrl.errors import StitchError, choices
from stitchrl.policy import chunked, elastic, ensemble, feedforward, remembering, windowed  # noqa: F401  (actors)
from stitchrl.policy.actor import ACTORS, Actor, Sizes
from stitchrl.policy.agent import Agent
from stitchrl.policy.scaling import Scaling
from stitchrl.policy.vision import VisionConfig
from stitchrl.settings import parse
from stitchrl.spaces import Record, Task
from stitchrl.storage import read_tensors, write_tensors

POLICY_FILE = "policy.safetensors"


class Provenance(Record):
    """How a policy came to be."""

    algo: str
    steps: int  # updates made
    planned_steps: int
    logged_return: float | None  # the mean over the training log's episodes. Shuffled transitions have none
    episode_marks: str | None = None  # tells which episodes it trained on. It is not exported
    masked: bool = False  # the log had action masks, so acting needs them
    chosen_among: int = Field(default=1, ge=1, le=1000)  # the candidates of which it was judged the best


class PolicyHeader(Record):
    origin: Provenance
    task: Task
    actor: str
    sizes: Sizes
    config: dict[str, Any]
    vision: VisionConfig | None = None
    combinations: list[list[int]] = []


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """Maps observations to actions, both in the log's own units."""

    task: Task
    scaling: Scaling
    actor: Actor
    origin: Provenance

    def __repr__(self) -> str:
        return f"<Policy: {self.origin.algo}, {self.origin.steps:,} updates>"

    def start(self, batch: int = 1, seed: int = 0, *, first_action: int = 0) -> Agent:
        """An agent with one fresh memory for each of `batch` parallel episodes.

        `first_action` is the action number that the first column of its masks stands for.
        """
        return Agent(self.task, self.scaling, self.actor, batch, seed, first_action, self.origin.masked)

    def adjust(self, **settings: Any) -> Policy:
        """The same weights with other acting settings, such as EDT's `history`."""
        algo, adjustable = self.origin.algo, self.actor.adjustable
        if fixed := sorted(settings.keys() - set(adjustable)):
            raise StitchError(
                f"{fixed[0]!r} is not an acting setting of {algo}. It has: {', '.join(adjustable) or 'none'}."
            )
        actor = copy.copy(self.actor)
        actor.config = parse(actor.Config, actor.config.model_dump() | settings, algo)
        return replace(self, actor=actor)

    def to(self, device: str | torch.device) -> Policy:
        """A copy that acts on `device`."""
        scaling, actor = copy.deepcopy((self.scaling, self.actor))
        device = choose_device(str(device))
        return replace(self, scaling=scaling.to(device).eval(), actor=actor.to(device).eval())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, which `load_policy` opens."""
        _write(path, self.header(), self.weights())

    def header(self) -> dict[str, Any]:
        header = PolicyHeader(
            origin=self.origin,
            task=self.task,
            actor=self.actor.kind,
            sizes=self.actor.sizes,
            config=self.actor.config.model_dump(),
            vision=self.scaling.vision.config if self.scaling.vision else None,
            combinations=[] if (table := self.scaling.combinations) is None else table.long().tolist(),
        )
        return header.model_dump(mode="json")

    def weights(self) -> torch.nn.Module:
        return torch.nn.ModuleDict({"scaling": self.scaling, "actor": self.actor})


def load_policy(path: str | os.PathLike[str], task: str | None = None, **settings: Any) -> Policy:
    """Open a run's folder or a policy file, on the CPU.

    `task` picks one of a multi-task run's. `settings` are as in `Policy.adjust`.
    """
    policy = load_policies(path, task)
    if not isinstance(policy, Policy):
        raise StitchError(f"{path} has several tasks. Pick one with --task, or task=: {', '.join(policy)}.")
    return policy.adjust(**settings)


def load_policies(path: str | os.PathLike[str], task: str | None = None) -> Policy | dict[str, Policy]:
    """A file's one policy, that of `task`, or one for each of its tasks."""
    file = _file(path)
    if not file.is_file() and file.with_name("run.json").is_file():
        raise StitchError(f"The run in {path} has no policy yet. Repeat its `train` command to finish it.")
    if not file.is_file():
        raise StitchError(f"There is no policy at {path}. Give the folder that `train --out` wrote.")
    fields, tensors = read_tensors(file, "policy")
    if not isinstance(headers := fields.get("tasks"), dict):
        if task is not None:
            raise StitchError(f"{path} has a single task, so there is none to pick.")
        return _restore(file, fields, tensors)
    if task is not None and task not in headers:
        raise StitchError(f"{path} has no task {task!r}. {choices(str(task), headers)}")
    policies = {
        name: _restore(file, header, tensors, f"{index}.")
        for index, (name, header) in enumerate(headers.items())
        if task in (None, name)
    }
    return policies if task is None else policies[task]


def save_policies(path: str | os.PathLike[str], policies: Mapping[str, Policy]) -> None:
    headers = {task: policy.header() for task, policy in policies.items()}
    _write(path, {"tasks": headers}, torch.nn.ModuleList(policy.weights() for policy in policies.values()))


def _write(path: str | os.PathLike[str], header: dict[str, Any], weights: torch.nn.Module) -> None:
    _file(path).parent.mkdir(parents=True, exist_ok=True)
    write_tensors(_file(path), "policy", header, weights.state_dict())


def _restore(file: Path, fields: Any, tensors: dict[str, Tensor], prefix: str = "") -> Policy:
    try:
        header = PolicyHeader.model_validate(fields)
        if header.actor not in ACTORS:
            raise StitchError(f"{file} needs the actor {header.actor!r}. Import the module that defines it.")
        kind = ACTORS[header.actor]
        with torch.random.fork_rng(devices=[]):  # initial weights must not move the caller's random state
            actor = kind(header.sizes, kind.Config.model_validate(header.config))
            scaling = Scaling(header.task, header.vision, header.combinations)
            policy = Policy(header.task, scaling.eval(), actor.eval(), header.origin)
        own = {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}
        policy.weights().load_state_dict(own)
    except (ValidationError, RuntimeError) as error:
        raise StitchError(f"{file} is damaged: {error}") from error
    return policy


def _file(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise StitchError(
            f"A policy is a run's folder, a policy file or a Policy, not a {type(path).__name__}."
        )
    path = Path(path).expanduser()
    return path / POLICY_FILE if path.is_dir() else path
