"""What the tasks share: playing many episodes at once, logging them, and scoring a policy."""

from typing import NamedTuple

import numpy as np

import stitchrl


class Step(NamedTuple):
    observations: dict
    actions: np.ndarray | dict
    rewards: np.ndarray
    running: np.ndarray
    ended: np.ndarray


class Simulator:
    """A batch of episodes. `start`, `step` and `logger` keep their state on the instance."""

    horizon: int
    episodes: int  # in its log
    has_logger = True  # it can play the logger, beside a policy

    def start(self, batch):
        """-> the observations, by column."""

    def step(self, actions):
        """-> the next observations, the rewards, and which episodes ended."""

    def logger(self, seen):
        """-> the actions of whoever wrote the log."""

    def play(self, policy, batch, seed, steps=None):
        """`policy` is a `Policy`, a function of the observations, or None for the logger."""
        # Apart, so that every policy meets the same luck.
        self.random, self.habits = np.random.default_rng(seed).spawn(2)
        self.time, self.batch = 0, batch
        seen, rewards, running = self.start(batch), np.zeros(batch), np.ones(batch, bool)
        agent = policy.start(batch) if isinstance(policy, stitchrl.Policy) else None
        for time in range(steps or self.horizon):
            self.time = time
            actions = agent.act(seen, rewards) if agent else (policy or self.logger)(seen)
            following, rewards, ended = self.step(actions)
            yield Step(seen, actions, rewards * running, running, ended & running)
            seen, running = following, running & ~ended
            if not running.any():
                break

    def returns(self, policy, episodes=1000, seed=1000):
        return sum(step.rewards for step in self.play(policy, episodes, seed))

    def log(self, seed=0, episodes=None):
        steps = list(self.play(None, episodes or self.episodes, seed))
        kept = np.array([step.running for step in steps]).T

        def rows(values):
            if isinstance(values[0], dict):
                return {name: rows([value[name] for value in values]) for name in values[0]}
            return np.stack(values, 1)[kept]

        observations, actions, rewards, _, ended = map(rows, zip(*steps, strict=True))
        last = np.arange(len(steps)) == self.horizon - 1
        return stitchrl.Dataset.from_arrays(
            observations=observations,
            actions=actions,
            rewards=rewards,
            terminals=ended,
            timeouts=np.broadcast_to(last, kept.shape)[kept] & ~ended,
            action_probs=self.probabilities(kept),
            final_rows=False,
        )

    def probabilities(self, kept):
        """Of the logged actions, if the logger wrote them down."""
