"""The one in-memory form of a log."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stitchrl.data import combine
from stitchrl.data.options import COLUMN_OPTIONS, Options
from stitchrl.data.origin import Places
from stitchrl.data.readers.build import build
from stitchrl.data.readers.encoding import as_array
from stitchrl.data.readers.rows import Rows
from stitchrl.data.steps import Steps
from stitchrl.data.storage import frame_files, saved
from stitchrl.errors import StitchError
from stitchrl.spaces import Environment


class Episode(NamedTuple):
    observations: NDArray[Any]  # [T, *shape], encoded
    actions: Any  # [T, A], [T] labels, or mixed actions by name
    rewards: NDArray[np.float32]  # [T]
    terminated: bool


class Dataset(Steps):
    """N steps in E episodes, end to end. Row i holds a state, the action taken there and its reward."""

    @staticmethod
    def from_arrays(
        *,
        observations: Any,
        actions: ArrayLike | Mapping[str, Any],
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

        `observations` and `actions` may be named arrays, and `observations` may have one more row in each
        episode. `dones` is for a log with one flag for both terminals and time limits. `action_masks` has a
        column for each action number, or for each logged action. Arrays that already have the right type are
        shared, not copied.
        """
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
        return Dataset.of(build(rows, settings))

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
        first = combine.random_episodes(self, fraction, seed)
        return combine.select(self, np.flatnonzero(first)), combine.select(self, np.flatnonzero(~first))

    @staticmethod
    def join(datasets: Sequence[Dataset]) -> Dataset:
        """The episodes of several logs of one task."""
        return combine.join(datasets)

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write a folder that `stitchrl.load` and Minari open. A kill leaves the old dataset or the new.

        A log whose frames are on disk is written as a frame store, which Minari does not open.
        """
        if self.on_disk:
            frame_files.write(Path(path).expanduser(), [self], recipe=self.recipe)
        else:
            saved.save(self, Path(path).expanduser(), overwrite)
