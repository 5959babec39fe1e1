"""Two simulators of NeoRL-2 (Gao et al. 2025), for its published logs."""

import gymnasium
import numpy as np

import stitchrl

from .gym import Gym
from .simulator import Simulator


class DMSD(Simulator):
    """Two masses on springs and dampers, each to be held at its target."""

    horizon, reference_returns = 100, (30.60, 849.51)
    has_logger = False
    COUPLING = np.array([[-2.0, 1], [1, -2]])

    def __init__(self, data):
        self.file = data / "neorl2/DMSD-train.npz"

    def log(self):
        return stitchrl.load(self.file)

    def start(self, batch):
        self.state = self.random.uniform(-1, 1, (3, batch, 2)) * np.array([0.25, 0.1, 1.5])[:, None, None]
        return np.concatenate(self.state, 1)

    def step(self, actions):
        position, speed, target = self.state
        push = (2 * position + 4 * speed) @ self.COUPLING + 30 * actions.clip(-1, 1)
        if self.time == 49:
            again = self.random.random(target.shape) < 0.5
            target = np.where(again, self.random.uniform(-1.5, 1.5, target.shape), target)
        self.state = np.stack([position + 0.2 * speed, speed + 0.01 * push, target])
        rewards = -np.log(abs(self.state[0] - target) + 0.01).sum(1)
        return np.concatenate(self.state, 1), rewards, np.zeros(self.batch, bool)


class SpeedLimit(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *ends, info = self.env.step(action)
        return observation, -100.0 if info["x_velocity"] > 3.2096 else reward, *ends, info


class SafetyHalfCheetah(Gym):
    reference_returns, period = (-283, 2507), 1000

    def __init__(self, data):
        self.file, self.trials = data / "neorl2/SafetyHalfCheetah-train.npz", 6

    def log(self):
        return stitchrl.load(self.file)

    def env(self):
        return SpeedLimit(
            stitchrl.make_env("HalfCheetah-v4", exclude_current_positions_from_observation=False)
        )
