"""A steam-heated tank, as a historian records it: a row every 5 minutes, with no episodes and no reward.

The valve acts after 3 steps and moves by 8 points a step at most. The cooler has three modes. The operator is a
sluggish PI loop and a rule.
"""

from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

import stitchrl

from .simulator import Simulator

COOLERS, GRADES = np.array(["off", "low", "high"]), np.array(["A", "B", "C"])
LOADS = np.array([0.8, 1.2, 1.7])  # the heat that each grade draws
DAY, RATE = 288, 8.0
REWARD = (
    "-abs(temp - 75) - 0.02 * valve - 20 * CAST(temp > 80 AS INT)"
    " - price * (CASE cooler WHEN 'high' THEN 2.0 WHEN 'low' THEN 0.7 ELSE 0.0 END)"
)


class Plant(Simulator):
    horizon, episodes = 2 * DAY, 90  # days
    period = DAY  # the steps that `returns` are for

    def __init__(self, dead_time=3):
        self.dead_time = dead_time

    def start(self, batch):
        self.temp, self.grade = self.random.normal(75, 1, batch), self.random.integers(3, size=batch)
        self.clock, self.weather = self.random.integers(DAY, size=batch) * (batch > 1), np.zeros(batch)
        self.pipe, self.last_error = [(LOADS[self.grade] + 1.2) / 0.045] * self.dead_time, None
        return self.observe()

    def observe(self):
        hour = self.clock % DAY / 12
        self.weather = 0.998 * self.weather + self.random.normal(0, 0.2, self.batch)
        self.seen = dict(
            temp=self.temp + self.random.normal(0, 0.1, self.batch),
            ambient=15 + self.weather + 5 * np.sin((hour - 9) * np.pi / 12),
            price=np.where((hour >= 8) & (hour < 20), 1.0, 0.4),
            grade=GRADES[self.grade],
            valve_pos=self.pipe[-1],
        )
        return self.seen

    def logger(self, seen):
        error = 75 - seen["temp"]
        change, self.last_error = 0 if self.last_error is None else error - self.last_error, error
        nudge = (self.habits.random(self.batch) < 0.02) * self.habits.normal(0, 5, self.batch)
        valve = seen["valve_pos"] + (3 * change + 0.35 * error + nudge).clip(-RATE, RATE)
        cooler = COOLERS[(seen["temp"] > 74.5).astype(int) + (seen["temp"] > 77.5)]
        return dict(valve=valve.clip(0, 100), cooler=cooler)

    def step(self, actions):
        seen, cooler = self.seen, (actions["cooler"][:, None] == COOLERS).argmax(1)
        valve = actions["valve"].clip(self.pipe[-1] - RATE, self.pipe[-1] + RATE).clip(0, 100)
        costs = abs(seen["temp"] - 75) + 0.02 * valve + 20 * (seen["temp"] > 80)
        costs += seen["price"] * np.array([0, 0.7, 2.0])[cooler]
        self.pipe.append(valve)
        lost = LOADS[self.grade] + 0.02 * (self.temp - seen["ambient"]) + np.array([0, 0.2, 0.6])[cooler]
        self.temp = self.temp + 0.045 * self.pipe.pop(0) - lost + self.random.normal(0, 0.08, self.batch)
        switches = self.random.random(self.batch) < 1 / 60
        self.grade = np.where(switches, self.random.integers(3, size=self.batch), self.grade)
        self.clock = self.clock + 1
        return self.observe(), -costs, np.zeros(self.batch, bool)

    def returns(self, policy, episodes=200, seed=1000):
        """For a day."""
        return super().returns(policy, episodes, seed) * DAY / self.horizon

    def write_csv(self, path, seed=0, days=None):
        """The operator's record, with outages and a few bad cells."""
        random, outage, rows = np.random.default_rng(seed + 1), 0, []
        for index, step in enumerate(self.play(None, 1, seed, (days or self.episodes) * DAY)):
            outage = random.integers(6, 100) if random.random() < 1 / 4000 else max(outage - 1, 0)
            cells = {name: values[0].item() for name, values in (step.observations | step.actions).items()}
            bad = random.random() < 1 / 3000
            cells["temp"] = str(random.choice(["Bad Input", ""])) if bad else f"{cells['temp']:.2f}"
            if not outage:
                rows.append({"timestamp": datetime(2026, 1, 1) + timedelta(minutes=5 * index), **cells})
        pl.DataFrame(rows).write_csv(path, float_precision=2, datetime_format="%Y-%m-%d %H:%M:%S")

    def log(self, seed=0, episodes=None):
        with TemporaryDirectory() as folder:
            self.write_csv(path := Path(folder, "plant.csv"), seed, episodes)
            return stitchrl.load(path, actions=["valve", "cooler"], reward=REWARD, bad_rows="split")
