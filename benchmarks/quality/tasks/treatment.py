"""Hospital stays of 5 to 20 days, four treatments, and one reward at the end: 1 if the patient lives.

Clinicians seldom try `drug_b`, which suits patients who have the marker, or `surgery`, which mostly harms.
"""

import numpy as np
from scipy.special import expit

from .simulator import Simulator

TREATMENTS = np.array(["wait", "drug_a", "drug_b", "surgery"])


class Treatment(Simulator):
    horizon, episodes = 20, 4000

    def start(self, batch):
        self.severity, self.toxicity = self.random.uniform(3, 7, batch), np.zeros(batch)
        self.age, self.marker = self.random.integers(30, 90, batch), self.random.random(batch) < 0.4
        return self.observe(0)

    def observe(self, day):
        state = dict(day=np.full(self.batch, day), severity=self.severity, toxicity=self.toxicity)
        return state | dict(age=self.age, marker=np.where(self.marker, "pos", "neg"))

    def logger(self, seen):
        waits, draw = 0.97 * (1 - expit(1.2 * (self.severity - 5))), self.habits.random(self.batch)
        return TREATMENTS[(draw > waits).astype(int) + (draw > 0.97) + (draw > 0.995)]

    @staticmethod
    def rule(seen):
        """Written by hand, to show the headroom."""
        return np.where(seen["toxicity"] > 2.5, "wait", np.where(seen["marker"] == "pos", "drug_b", "drug_a"))

    def step(self, actions):
        given = (actions[:, None] == TREATMENTS).argmax(1)
        effect = np.choose(
            given, [0, np.where(self.marker, -0.2, -0.6), np.where(self.marker, -0.8, 0.1), -1]
        )
        drift = 0.2 + 0.003 * (self.age - 60) + self.random.normal(0, 0.45, self.batch)
        self.severity = (self.severity + drift + effect).clip(0, 12)
        self.toxicity = 0.85 * self.toxicity + np.array([0, 0.45, 0.45, 4])[given]
        settled = (self.severity < 2) | (self.severity > 9) | (self.toxicity > 5)
        ended = (self.time >= 4) & settled | (self.time == self.horizon - 1)
        lives = self.random.random(self.batch) < expit(-0.7 * (self.severity - 6) - 0.8 * (self.toxicity - 2))
        return self.observe(self.time + 1), 1.0 * (lives & ended), ended
