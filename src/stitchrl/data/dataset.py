"""The one in-memory form of a log."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import JsonValue

from stitchrl.data.options import COLUMN_OPTIONS, Options
from stitchrl.data.origin import Origin, Places
from stitchrl.data.readers.encoding import as_array
from stitchrl.data.readers.rows import Rows
from stitchrl.data.storage import frames
from stitchrl.errors import StitchError
from stitchrl.spaces import DiscreteActions, Environment, Task

PER_STEP = ("observations", "actions", "rewards", "action_masks", "action_probs", "life_lost")
PER_EPISODE = ("terminated", "final_observations", "has_final", "earlier_rewards", "frame_digests")


class Episode(NamedTuple):
    observations: NDArray[Any]  # [T, *shape], encoded
    actions: NDArray[Any]  # [T, A], or [T] labels
    rewards: NDArray[np.float32]  # [T]
    terminated: bool


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """N steps in E episodes, end to end. Row i holds a state, the action taken there and its reward."""

    task: Task
    # [N, *shape]. If `on_disk`, a read-only np.memmap, or `Frames` after a split, filter or join. Both give
    # [..., *shape] for an array of rows [...].
    observations: NDArray[Any]
    actions: NDArray[Any]  # [N, A] float32 in the log's units, or [N] int64 indices into the labels
    rewards: NDArray[np.float32]  # [N]
    offsets: NDArray[np.int64]  # [E + 1]: episode e is rows offsets[e] to offsets[e + 1]
    terminated: NDArray[np.bool_]  # [E]: the task ended. Otherwise only the recording did
    final_observations: NDArray[Any]  # [E, *shape]: the state after the last action; zeros where unknown
    has_final: NDArray[np.bool_]  # [E]
    action_masks: NDArray[np.bool_] | None = None  # [N, labels]: the actions that were allowed
    sequential: bool = True  # false for shuffled transitions, which are held as one-step episodes
    recipe: dict[str, JsonValue] = field(default_factory=dict)  # how `collect` made the log
    action_probs: NDArray[np.float32] | None = None  # [N]: the logging policy's probability or density
    earlier_rewards: NDArray[np.float32] | None = None  # [E]: earned before the first state that the log kept
    origin: Origin | None = None  # what its reader noticed
    life_lost: NDArray[np.bool_] | None = None  # [N]: the action cost a life, whether or not the game went on
    frame_digests: NDArray[np.uint8] | None = None  # [E, 32]: a frame store's hash of each episode's frames
    continuing: bool = False  # the episodes are pieces of one unbroken record, in order of time
    reward_expression: str | None = None  # what the rewards were computed by, over the log's columns

    @staticmethod
    def from_arrays(
        *,
        observations: Any,
        actions: ArrayLike,
        rewards: ArrayLike,
        terminals: ArrayLike | None = None,
        timeouts: ArrayLike | None = None,
        next_observations: Any = None,
        action_masks: ArrayLike | None = None,
        action_probs: ArrayLike | None = None,
        dones: ArrayLike | None = None,
        env: str | Environment | None = None,
        discrete: bool | None = None,
        **options: Any,
    ) -> Dataset:
        """Flat arrays with one row for each step, as in D4RL. The other options are those of `load`.

        `observations` may be named arrays, and may have one more row in each episode. `dones` is for a log
        with one flag for both terminals and time limits. `action_masks` has a column for each action number,
        or for each logged action. Arrays that already have the right type are shared, not copied.
        """
        from stitchrl.data.readers.build import build

        rows = Rows(
            places=Places.count("the arrays", len(as_array(rewards, "rewards"))),
            observations=observations,
            next_observations=next_observations,
            actions=actions,
            rewards=rewards,
            terminals=terminals,
            timeouts=timeouts,
            dones=dones,
            action_masks=action_masks,
            action_probs=action_probs,
        )
        settings = Options(env=env, discrete=discrete, **options)
        settings.refuse(COLUMN_OPTIONS, "arrays")
        return build(rows, settings)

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
        labels = self.task.actions.labels if isinstance(self.task.actions, DiscreteActions) else None
        digest = hashlib.sha256(repr((labels, self.sequential)).encode())
        unread = ("action_probs", "observations" if self.on_disk else "frame_digests")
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

    def __repr__(self) -> str:
        return (
            f"Dataset({self.episodes:,} episodes, {self.steps:,} steps, observations "
            f"{self.task.observations.shape}, {self.task.actions.size} {self.task.actions.kind} actions, "
            f"mean return {self.returns.mean():.4g})"
        )

    def episode(self, index: int) -> Episode:
        index = range(self.episodes)[index]
        rows = slice(*self.offsets[index : index + 2])
        actions = self.task.actions.decode(self.actions[rows])
        return Episode(self.observations[rows], actions, self.rewards[rows], bool(self.terminated[index]))

    def filter(self, keep: ArrayLike | Callable[[Episode], object]) -> Dataset:
        """The episodes chosen by a mask such as `data.returns > 0`, by their indices, or by a function."""
        from stitchrl.data import combine

        chosen = np.asarray(
            [bool(keep(self.episode(i))) for i in range(self.episodes)] if callable(keep) else keep
        )
        try:
            episodes = np.arange(self.episodes)[chosen].ravel() if chosen.size else chosen
        except IndexError as error:
            raise StitchError(
                f"A filter is a mask or indices over the {self.episodes:,} episodes: {error}"
            ) from error
        if not len(episodes):
            raise StitchError("The filter keeps no episodes.")
        return combine.join([combine.select(self, episodes)])  # joining fits the action space to what is left

    def split(self, fraction: float = 0.9, *, seed: int = 0) -> tuple[Dataset, Dataset]:
        """A random `fraction` of the episodes, and the rest. Both keep the whole dataset's task."""
        from stitchrl.data import combine

        if not 0 < fraction < 1 or self.episodes < 2:
            raise StitchError(
                f"Splitting needs a fraction between 0 and 1 and at least 2 episodes, not {fraction} and "
                f"{self.episodes}."
            )
        order = np.random.default_rng(seed).permutation(self.episodes)
        size = min(max(round(fraction * self.episodes), 1), self.episodes - 1)
        return combine.select(self, np.sort(order[:size])), combine.select(self, np.sort(order[size:]))

    @staticmethod
    def join(datasets: Sequence[Dataset]) -> Dataset:
        """The episodes of several logs of one task."""
        from stitchrl.data import combine

        return combine.join(datasets)

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write a folder that `stitchrl.load` and Minari open. A kill leaves the old dataset or the new.

        A log whose frames are on disk is written as a frame store, which Minari does not open.
        """
        from stitchrl.data import frame_store
        from stitchrl.data.storage import saved

        if self.on_disk:
            frame_store.write(Path(path).expanduser(), [self], recipe=self.recipe)
        else:
            saved.save(self, Path(path).expanduser(), overwrite)
