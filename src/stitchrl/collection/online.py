"""Online DQN and SAC: the offline losses and loop, on a replay that grows as the learner plays."""

from typing import Any, Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from stitchrl.algos.dqn import DQNSettings, Ensemble
from stitchrl.algos.sac import SAC, SACSettings
from stitchrl.collection.players import NoisyPlayer
from stitchrl.collection.recording import Recording
from stitchrl.data.dataset import Dataset
from stitchrl.envs.batch import EnvBatch
from stitchrl.envs.play import play
from stitchrl.policy.policy import Policy, Provenance
from stitchrl.settings import Config, Fraction, Widths
from stitchrl.training.method import Learner, Phase, Schedule, Sync
from stitchrl.training.replay import Episodes, Replay
from stitchrl.training.trainer import fit_scaling


class Exploration(Config):
    random_steps: PositiveInt = 1000  # played at random first. They also decide the scaling
    final_noise: Fraction = 0.0
    noise_steps: PositiveInt = 1  # over which the share of random decisions falls from 1 to `final_noise`


class OnlineDQNSettings(DQNSettings, Exploration):
    hidden: Widths = (128, 128)
    batch_size: PositiveInt = 128
    lr: PositiveFloat = 1e-3
    schedule: Schedule = "constant"
    penalty: Literal["squared", "huber"] = "huber"
    alpha: NonNegativeFloat = 0.0
    bounded: bool = False  # the first episodes do not show what can be earned
    final_noise: Fraction = 0.05
    noise_steps: PositiveInt = 10_000


class OnlineSACSettings(SACSettings, Exploration):
    batch_size: PositiveInt = 128
    schedule: Schedule = "constant"
    stochastic: bool = True
    bounded: bool = False


OnlineSettings = OnlineDQNSettings | OnlineSACSettings


class OnlineLearner(Learner):
    """Plays an episode, then makes one update for each of its steps.

    Episodes that `history` already has are read from it. So a resumed or repeated run needs no simulator for
    them, and ends as an unbroken one does.
    """

    settings: OnlineSettings
    updates: Tensor

    def __init__(self, env: EnvBatch, history: Recording, settings: OnlineSettings, seed: int) -> None:
        self.env, self.history, self.seed = env, history, seed
        self.episodes = self.steps = 0  # in the replay
        warm_up = []
        while self.steps < min(settings.random_steps, history.length):
            warm_up.append(self._next_episode(None, noise=1.0))

        scaling = fit_scaling(Dataset.join(warm_up), settings, history.task)
        scaling.observation_gain[scaling.observation_gain == 0] = 1  # such a column may move later
        # No episode takes more than two rows for each step.
        replay = Replay(warm_up[0], scaling, torch.device("cpu"), spare_rows=2 * history.length)
        for episode in warm_up[1:]:
            replay.extend(Episodes.of(episode, scaling))

        super().__init__(replay, settings)
        self.method = (
            SAC(replay, settings) if isinstance(settings, SACSettings) else Ensemble(replay, settings)
        )
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def policy(self) -> Policy:
        algo, updates = "sac" if isinstance(self.method, SAC) else "dqn", int(self.updates)
        origin = Provenance(algo=algo, steps=updates, planned_steps=updates, logged_return=None)
        return Policy(self.history.task, self.replay.scaling, self.method.actor, origin)

    def sample(self) -> Any:
        while self.steps <= self.updates and self.steps < self.history.length:
            noise = np.interp(self.steps, [0, self.settings.noise_steps], [1, self.settings.final_noise])
            episode = self._next_episode(self.policy(), float(noise))
            self.replay.extend(Episodes.of(episode, self.replay.scaling))
        self.updates += 1
        return self.method.sample()

    def phases(self) -> list[Phase]:
        return self.method.phases()

    def syncs(self) -> list[Sync]:
        return self.method.syncs()

    def _next_episode(self, policy: Policy | None, noise: float) -> Dataset:
        if self.episodes == len(self.history.episodes):
            seed, limit = self.seed + self.episodes, min(self.env.step_limit(), self.history.room)
            player = NoisyPlayer(policy, self.env, [seed], noise, hold=True)
            self.history.add(*play(self.env, player, [seed], limit, record=True))
        episode = self.history.episodes[self.episodes]
        self.episodes, self.steps = self.episodes + 1, self.steps + episode.steps
        return episode


def steps_to_medium(history: Dataset, window: int = 10) -> int:
    """When the running mean return first got a third of the way from its start to its best, as D4RL's medium."""
    returns = history.returns[:-1] if history.episodes > 1 else history.returns  # the last one is cut short
    window = min(window, len(returns))
    running = np.convolve(returns, np.ones(window) / window, "valid")
    first = int(np.argmax(running >= running[0] + (running.max() - running[0]) / 3))
    return int(history.offsets[first + (window + 1) // 2])  # the middle of that window
