"""The arrays of a log. `Dataset` adds the methods that read, combine and save them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from stitchrl.data.origin import Finding, Origin, Places
from stitchrl.data.storage import frames
from stitchrl.spaces import Actions, Task


class Extra(NamedTuple):
    """An optional number for each step. Declared below, it is selected, joined, hashed and saved."""

    dtype: str
    info: str  # its name among Minari's infos
    zero_if_absent: bool = False  # otherwise a join keeps it only if every log has it
    trained_on: bool = True


STEP, EPISODE = {"per": "step"}, {"per": "episode"}


@dataclass(frozen=True, eq=False, repr=False)
class Steps:
    """N steps in E episodes, end to end. Row i holds a state, the action taken there and its reward."""

    task: Task
    # [N, *shape]. If `on_disk`, a read-only np.memmap, or `Frames` after a split, filter or join. Both give
    # [..., *shape] for an array of rows [...].
    observations: NDArray[Any] = field(metadata=STEP)
    # [N] int64 indices into the labels, or [N, A] float32: numbers in the log's units, and labels' indices
    actions: NDArray[Any] = field(metadata=STEP)
    rewards: NDArray[np.float32] = field(metadata=STEP)  # [N]
    offsets: NDArray[np.int64]  # [E + 1]: episode e is rows offsets[e] to offsets[e + 1]
    # [E]: the task ended. Otherwise only the recording did
    terminated: NDArray[np.bool_] = field(metadata=EPISODE)
    # [E, *shape]: the state after the last action; zeros where unknown
    final_observations: NDArray[Any] = field(metadata=EPISODE)
    has_final: NDArray[np.bool_] = field(metadata=EPISODE)  # [E]
    # [N, labels]: the actions that were allowed
    action_masks: NDArray[np.bool_] | None = field(default=None, metadata=STEP)
    sequential: bool = True  # false for shuffled transitions, which are held as one-step episodes
    recipe: dict[str, JsonValue] = field(default_factory=dict)  # how `collect` made the log
    # [N]: the logging policy's probability or density
    action_probs: NDArray[np.float32] | None = field(
        default=None, metadata=STEP | {"extra": Extra("<f4", "action_prob", trained_on=False)}
    )
    # [E]: earned before the first state that the log kept
    earlier_rewards: NDArray[np.float32] | None = field(default=None, metadata=EPISODE)
    origin: Origin | None = None  # what its reader noticed
    # [N]: the action cost a life, whether or not the game went on
    life_lost: NDArray[np.bool_] | None = field(
        default=None, metadata=STEP | {"extra": Extra("?", "life_lost", zero_if_absent=True)}
    )
    # [E, 32]: a frame store's hash of each episode's frames
    frame_digests: NDArray[np.uint8] | None = field(default=None, metadata=EPISODE)
    continuing: bool = False  # the episodes are pieces of one unbroken record, in order of time
    reward_expression: str | None = None  # what the rewards were computed by, over the log's columns

    @classmethod
    def of(cls, steps: Steps) -> Self:
        return cls(**{column.name: getattr(steps, column.name) for column in fields(steps)})

    def noted(self, findings: Sequence[Finding]) -> Self:
        if not findings:
            return self
        return replace(self, origin=replace(self.source, findings=(*self.source.findings, *findings)))

    @property
    def steps(self) -> int:
        return len(self.rewards)

    @property
    def episodes(self) -> int:
        return len(self.terminated)

    @property
    def on_disk(self) -> bool:
        """Whether the observations are a frame store's, and may be larger than memory."""
        return self.frame_digests is not None and isinstance(self.observations, np.memmap | frames.Frames)

    @cached_property
    def episode_digests(self) -> NDArray[np.uint8]:
        """A hash of each episode's observations, [E, 32]."""
        if self.on_disk and self.frame_digests is not None:
            return self.frame_digests
        return frames.digests(self.observations, self.offsets)

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    @cached_property
    def returns(self) -> NDArray[np.float64]:
        returns = np.add.reduceat(self.rewards, self.offsets[:-1], dtype=np.float64)
        return returns if self.earlier_rewards is None else returns + self.earlier_rewards

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that training sees. Names of files, columns and environments do not count."""
        digest = hashlib.sha256(repr((_labels(self.task.actions), self.sequential)).encode())
        unread = {name for name, extra in EXTRAS.items() if not extra.trained_on}
        unread.add("observations" if self.on_disk else "frame_digests")
        for name in (*PER_STEP, "offsets", *PER_EPISODE):
            if name not in unread and (array := getattr(self, name)) is not None:
                digest.update(f"{name}{array.dtype}{array.shape}".encode())
                for piece in frames.pieces(array):
                    digest.update(piece.data)
        return digest.hexdigest()

    @cached_property
    def source(self) -> Origin:
        """The origin, or a plain one if the dataset was put together by hand."""
        if self.origin and len(self.origin.places.numbers) == self.steps:
            return self.origin
        return Origin(Places.count("the arrays", self.steps))


PER_STEP = tuple(column.name for column in fields(Steps) if column.metadata.get("per") == "step")
PER_EPISODE = tuple(column.name for column in fields(Steps) if column.metadata.get("per") == "episode")
EXTRAS: dict[str, Extra] = {
    column.name: column.metadata["extra"] for column in fields(Steps) if "extra" in column.metadata
}


def _labels(actions: Actions) -> object:
    if actions.kind == "mixed":
        return [_labels(part.space) for part in actions.parts]
    return actions.labels if actions.kind == "discrete" else None
