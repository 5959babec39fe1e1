"""People steer round an obstacle, half of them on the left and half on the right. Their average hits it."""

import numpy as np

from .simulator import Simulator


class Obstacle(Simulator):
    horizon, episodes = 40, 600

    def __init__(self, careless=0.0):
        self.careless = careless  # the share of trips that never swerve

    def start(self, batch):
        self.ahead, self.offset = self.random.uniform(20, 24, batch), self.random.normal(0, 0.25, batch)
        self.heading = np.zeros(batch)
        # Each trip's side, clearance and moment to swerve. None of them is logged.
        self.clearance = self.habits.choice([-1, 1], batch) * self.habits.uniform(1.5, 2.8, batch)
        self.clearance *= self.habits.random(batch) >= self.careless
        self.swerve = self.habits.uniform(11, 16, batch)
        return self.observe()

    def observe(self):
        return dict(ahead=self.ahead, offset=self.offset, heading=self.heading)

    def logger(self, seen):
        goal = np.where((self.ahead < self.swerve) & (self.ahead > -1), self.clearance, 0)
        steer = 0.45 * (goal - self.offset) - 3 * self.heading + self.habits.normal(0, 0.12, self.batch)
        return steer.clip(-1, 1)[:, None]

    def step(self, actions):
        steer = actions[:, 0].clip(-1, 1)
        self.heading = (self.heading + 0.12 * steer + self.random.normal(0, 0.004, self.batch)).clip(
            -0.7, 0.7
        )
        self.ahead, self.offset = self.ahead - np.cos(self.heading), self.offset + np.sin(self.heading)
        crashed = ((abs(self.ahead) < 1.5) & (abs(self.offset) < 1)) | (abs(self.offset) > 4)
        arrived = (self.ahead < -10) | (self.time == self.horizon - 1)
        return self.observe(), 1 - 0.2 * abs(self.offset) - 0.3 * steer**2 - 30 * crashed, crashed | arrived

    def crashes(self, policy, episodes=1000, seed=1000):
        return sum((step.rewards < -20).sum() for step in self.play(policy, episodes, seed)) / episodes
