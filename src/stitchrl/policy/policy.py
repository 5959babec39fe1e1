"""A trained policy, and its file."""

import copy
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from stitchrl.device import choose_device
from stitchrl.errors import StitchError
from stitchrl.policy import elastic, ensemble, feedforward, windowed  # noqa: F401  (they register actors)
from stitchrl.policy.actor import ACTORS, Actor, Sizes
from stitchrl.policy.agent import Agent
from stitchrl.policy.scaling import Scaling
from stitchrl.settings import parse
from stitchrl.spaces import Record, Task
from stitchrl.storage import read_tensors, write_tensors

POLICY_FILE = "policy.safetensors"


class Origin(Record):
    """How a policy came to be."""

    algo: str
    steps: int  # updates made
    planned_steps: int
    logged_return: float  # the mean over the training log's episodes


class Header(Record):
    origin: Origin
    task: Task
    actor: str
    sizes: Sizes
    config: dict[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """Maps observations to actions, both in the log's own units."""

    task: Task
    scaling: Scaling
    actor: Actor
    origin: Origin

    def __repr__(self) -> str:
        return f"<Policy: {self.origin.algo}, {self.origin.steps:,} updates>"

    def start(self, batch: int = 1, seed: int = 0, *, first_action: int = 0) -> Agent:
        """An agent with one fresh memory for each of `batch` parallel episodes.

        `first_action` is the action number that the first column of its masks stands for.
        """
        return Agent(self.task, self.scaling, self.actor, batch, seed, first_action)

    def adjust(self, **settings: Any) -> "Policy":
        """The same weights with other acting settings, such as EDT's `history`."""
        algo, adjustable = self.origin.algo, self.actor.adjustable
        if fixed := sorted(settings.keys() - set(adjustable)):
            raise StitchError(
                f"{fixed[0]!r} is not an acting setting of {algo}. It has: {', '.join(adjustable) or 'none'}."
            )
        actor = copy.copy(self.actor)
        actor.config = parse(actor.Config, actor.config.model_dump() | settings, algo)
        return replace(self, actor=actor)

    def to(self, device: str | torch.device) -> "Policy":
        """A copy that acts on `device`."""
        scaling, actor = copy.deepcopy((self.scaling, self.actor))
        device = choose_device(str(device))
        return replace(self, scaling=scaling.to(device), actor=actor.to(device).eval())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, which `load_policy` opens."""
        header = Header(
            origin=self.origin,
            task=self.task,
            actor=self.actor.kind,
            sizes=self.actor.sizes,
            config=self.actor.config.model_dump(),
        )
        _file(path).parent.mkdir(parents=True, exist_ok=True)
        write_tensors(_file(path), "policy", header.model_dump(mode="json"), self.weights().state_dict())

    def weights(self) -> torch.nn.Module:
        return torch.nn.ModuleDict({"scaling": self.scaling, "actor": self.actor})


def load_policy(path: str | os.PathLike[str], **settings: Any) -> Policy:
    """Open a run's folder or a policy file, on the CPU. `settings` are as in `Policy.adjust`."""
    file = _file(path)
    if not file.is_file() and file.with_name("run.json").is_file():
        raise StitchError(f"The run in {path} has no policy yet. Repeat its `train` command to finish it.")
    if not file.is_file():
        raise StitchError(f"There is no policy at {path}. Give the folder that `train --out` wrote.")
    fields, tensors = read_tensors(file, "policy")
    try:
        header = Header.model_validate(fields)
        if header.actor not in ACTORS:
            raise StitchError(f"{file} needs the actor {header.actor!r}. Import the module that defines it.")
        kind = ACTORS[header.actor]
        with torch.random.fork_rng(devices=[]):  # initial weights must not move the caller's random state
            actor = kind(header.sizes, kind.Config.model_validate(header.config))
        policy = Policy(header.task, Scaling(header.task), actor.eval(), header.origin)
        policy.weights().load_state_dict(tensors)
    except (ValidationError, RuntimeError) as error:
        raise StitchError(f"{file} is damaged: {error}") from error
    return policy.adjust(**settings)


def _file(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise StitchError(
            f"A policy is a run's folder, a policy file or a Policy, not a {type(path).__name__}."
        )
    path = Path(path).expanduser()
    return path / POLICY_FILE if path.is_dir() else path
