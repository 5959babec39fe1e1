"""Playing episodes side by side. Evaluation and log collection both stand on this."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from gymnasium.spaces import Discrete

from stitchrl.envs.actions import unflatten
from stitchrl.envs.batch import EnvBatch
from stitchrl.envs.telemetry import Telemetry
from stitchrl.errors import StitchError


class Player(Protocol):
    """The part of `Agent` that playing needs."""

    def act(self, observations: list[Any], rewards: list[float], *, masks: Any) -> Any:
        """A policy's batch of actions, or a list of the environment's own."""

    def keep(self, rows: list[int]) -> None: ...


@dataclass
class Rollout:
    observations: list[Any] = field(default_factory=list)  # one more than the actions
    masks: list[Any] = field(default_factory=list)  # likewise, where the environment gives `action_mask`
    actions: list[Any] = field(default_factory=list)  # the environment's own, if they are recorded
    rewards: list[float] = field(default_factory=list)
    telemetry: list[Telemetry] = field(default_factory=list)  # one more than the actions, or none
    lives: list[int] = field(default_factory=list)  # likewise
    masked: bool = False
    terminated: bool = False
    truncated: bool = False  # by the environment. With neither flag, `max_steps` cut the episode

    def see(self, observation: Any, info: dict[str, Any], record: bool) -> None:
        if record:  # an environment may reuse its arrays
            observation = copy.deepcopy(observation)
        else:
            del self.observations[:], self.masks[:]
        self.observations.append(observation)
        if isinstance(info.get("driving"), Telemetry):
            self.telemetry.append(info["driving"])
        if "lives" in info:
            self.lives.append(info["lives"])
        ended = self.terminated or self.truncated
        if self.rewards and not ended and ("action_mask" in info) != self.masked:
            raise StitchError(
                "The environment must give `action_mask` at its reset and at every step, or never."
            )
        if "action_mask" in info:
            self.masked = True
            self.masks.append(np.array(info["action_mask"], dtype=bool))


def play(
    envs: EnvBatch, player: Player, seeds: Sequence[int], max_steps: int, record: bool = False
) -> list[Rollout]:
    """One episode for each seed. Ended ones leave the batch. Without `record`, past observations are dropped."""
    episodes = [Rollout() for _ in seeds]
    running = list(enumerate(episodes))
    starts = envs.reset(seeds)
    for episode, (observation, info) in zip(episodes, starts, strict=True):
        if "action_mask" in info and not isinstance(envs.about.action_space, Discrete):
            raise StitchError(
                f"An `action_mask` can be kept to only with Discrete actions, not {envs.about.action_space}. "
                "Remove it from `info` with a wrapper."
            )
        episode.see(observation, info, record)

    for _ in range(max_steps):
        actions = player.act(
            [episode.observations[-1] for _, episode in running],
            [episode.rewards[-1] if episode.rewards else 0.0 for _, episode in running],
            masks=np.array([episode.masks[-1] for _, episode in running]) if episodes[0].masked else None,
        )
        if not isinstance(actions, list):
            actions = unflatten(envs.about.action_space, envs.actions.to_env(actions))

        kept, calls = [], {}
        for (env, episode), action in zip(running, actions, strict=True):
            calls[env] = action
            if record:
                episode.actions.append(copy.deepcopy(action))
        for row, ((_, episode), outcome) in enumerate(zip(running, envs.step(calls), strict=True)):
            observation, reward, episode.terminated, episode.truncated, info = outcome
            episode.rewards.append(float(reward))
            episode.see(observation, info, record)
            if not (episode.terminated or episode.truncated):
                kept.append(row)
        if not kept:
            break
        if len(kept) < len(running):
            running = [running[row] for row in kept]
            player.keep(kept)
    return episodes
