"""A log in the making."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector.utils import create_empty_array

from stitchrl.data import combine
from stitchrl.data.dataset import Dataset
from stitchrl.data.load import load
from stitchrl.data.options import Options
from stitchrl.data.origin import Places
from stitchrl.data.readers import actions as logged_actions
from stitchrl.data.readers import encoding
from stitchrl.data.readers.rows import Rows
from stitchrl.envs.actions import ActionMap, bounds, flatten, leaves
from stitchrl.envs.batch import EnvInfo
from stitchrl.envs.play import Rollout
from stitchrl.errors import StitchError
from stitchrl.spaces import Environment, Task


def task_of(env: EnvInfo, environment: Environment | None) -> Task:
    """A task with all of the environment's actions, where a log's has only those that were taken."""
    parts, kinds = {}, {}
    for name, space in leaves(env.action_space).items():
        low, high = bounds(space)
        if not np.isfinite(np.stack([low, high])).all():
            raise StitchError(f"Collecting draws random actions, so they need bounds. {space} has none.")
        kinds[name] = not isinstance(space, Box)
        parts[name] = (
            np.minimum(np.add.outer(np.arange((high - low).max() + 1), low), high)
            if kinds[name]
            else np.stack([low, high]).astype(np.float32)
        )
    rows = max(map(len, parts.values()))  # of a log that takes every label and reaches every bound
    actions, _ = logged_actions.encode(
        {name: part[np.arange(rows) % len(part)] for name, part in parts.items()}, dict(kinds)
    )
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

    def __init__(
        self, task: Task, env: EnvInfo, length: int, recipe: dict[str, Any], path: Path | None
    ) -> None:
        self.task, self.length, self.recipe, self.path = task, length, recipe, path
        self._actions = ActionMap(task.actions, env.action_space)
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
        taken = np.stack([flatten(self._actions.space, action) for action in played.actions[:steps]])
        actions = self.task.actions.encode(self._actions.to_policy(taken))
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
        if data.action_masks is not None and space.kind == "discrete" and taken.kind == "discrete":
            masks = np.zeros((data.steps, space.size), dtype=bool)
            masks[:, space.encode(taken.decode(np.arange(taken.size))).tolist()] = data.action_masks
        actions = space.encode(taken.decode(data.actions))
        return replace(data, task=self.task, actions=actions, action_masks=masks)
