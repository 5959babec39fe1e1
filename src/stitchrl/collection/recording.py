"""A log in the making."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector.utils import create_empty_array

from stitchrl.data import combine
from stitchrl.data.dataset import Dataset
from stitchrl.data.load import load
from stitchrl.data.options import Options
from stitchrl.data.origin import Places
from stitchrl.data.readers import encoding
from stitchrl.data.readers.rows import Rows
from stitchrl.envs.fleet import Description
from stitchrl.envs.play import Rollout
from stitchrl.errors import StitchError
from stitchrl.spaces import Actions, ContinuousActions, DiscreteActions, Environment, Task


def task_of(env: Description, environment: Environment | None) -> Task:
    """A task with all of the environment's actions, where a log's has only those that were taken."""
    space = env.action_space
    if isinstance(space, Discrete):
        actions: Actions = DiscreteActions(labels=tuple(range(space.start, space.start + space.n)))
    elif isinstance(space, Box) and space.is_bounded():
        actions = ContinuousActions(low=tuple(space.low.flat), high=tuple(space.high.flat))
    else:
        raise StitchError(f"Collecting needs Discrete or bounded Box actions, not {space}.")
    blank = create_empty_array(env.observation_space, 1)
    sample = Rows(
        places=Places.count("the environment", 1),
        observations=dict(enumerate(blank)) if isinstance(blank, tuple) else blank,
        categories=encoding.declared_categories(env.observation_space),
        actions=None,
        rewards=np.zeros(1),
    )
    observations = encoding.encode_observations(sample, Options())
    return Task(observations=observations, actions=actions, environment=environment)


class Recording:
    """Whole episodes up to `length` steps in all. It starts from those already saved at `path`."""

    def __init__(self, task: Task, length: int, recipe: dict[str, Any], path: Path | None) -> None:
        self.task, self.length, self.recipe, self.path = task, length, recipe, path
        self.episodes: list[Dataset] = []
        if path and (path / "data").exists():
            saved = self._with_all_actions(load(path))
            self.episodes = [combine.select(saved, np.array([index])) for index in range(saved.episodes)]
        self.steps = sum(episode.steps for episode in self.episodes)

    @property
    def room(self) -> int:
        return self.length - self.steps

    def add(self, played: Rollout) -> None:
        """Append as much of the episode as there is room for."""
        if not (steps := min(len(played.rewards), self.room)):
            return
        observations = self.task.observations.encode(played.observations[: steps + 1])
        actions = self.task.actions.encode(np.array(played.actions[:steps]))
        masks = np.array(played.masks[:steps]) if played.masked else None
        if masks is not None and not masks[np.arange(steps), actions.tolist()].all():
            raise StitchError(
                "The policy took an action that the environment's `action_mask` forbids. Keep to the mask, or "
                "remove it from `info` with a wrapper if it is only advice."
            )
        episode = Dataset(
            task=self.task,
            observations=observations[:-1],
            actions=actions,
            rewards=np.array(played.rewards[:steps], dtype=np.float32),
            offsets=np.array([0, steps]),
            terminated=np.array([played.terminated and steps == len(played.rewards)]),
            final_observations=observations[-1:],
            has_final=np.array([True]),
            action_masks=masks,
            life_lost=np.diff(played.lives[: steps + 1]) < 0 if self.task.is_atari else None,
        )
        self.episodes.append(episode)
        self.steps += steps

    def dataset(self) -> Dataset:
        return replace(Dataset.join(self.episodes), recipe=self.recipe, origin=None)

    def save(self) -> None:
        if self.path and self.episodes:
            self.dataset().save(self.path, overwrite=True)

    def _with_all_actions(self, data: Dataset) -> Dataset:
        space, taken, masks = self.task.actions, data.task.actions, None
        if data.action_masks is not None:
            masks = np.zeros((data.steps, space.size), dtype=bool)
            masks[:, space.encode(taken.decode(np.arange(taken.size))).tolist()] = data.action_masks
        actions = space.encode(taken.decode(data.actions))
        return replace(data, task=self.task, actions=actions, action_masks=masks)
