"""Logs that are made to mislead an estimator."""

import numpy as np

from .simulator import Simulator


class ExactRule(Simulator):
    """An unstable loop whose logger follows one rule without noise, so the log shows no other action."""

    horizon, episodes = 60, 400

    def start(self, batch):
        self.state = self.random.normal(0, 0.5, (batch, 2))
        return dict(angle=self.state[:, 0], rate=self.state[:, 1])

    def logger(self, seen):
        return 3 * np.tanh(-0.6 * seen["angle"] - 0.4 * seen["rate"])[:, None]

    def step(self, actions):
        (angle, rate), torque = self.state.T, actions[:, 0].clip(-3, 3)
        costs = angle**2 + 0.1 * torque**2
        rate = rate + 0.2 * (angle + torque) + self.random.normal(0, 0.05, self.batch)
        self.state = np.stack([angle + 0.2 * rate, rate], 1).clip(-5, 5)
        return dict(angle=self.state[:, 0], rate=self.state[:, 1]), -costs, np.zeros(self.batch, bool)


class Wear(Simulator):
    """A machine earns by its speed, and wears by the speed's square. Pushing it gains early and fails late."""

    horizon, episodes = 300, 250

    def start(self, batch):
        self.wear, self.pace = self.random.uniform(0, 0.1, batch), self.habits.uniform(0.25, 0.9, batch)
        self.price = self.random.normal(1, 0.2, batch)
        return dict(wear=self.wear, price=self.price)

    def logger(self, seen):
        return (self.pace + self.habits.normal(0, 0.1, self.batch)).clip(0, 1)[:, None]

    def step(self, actions):
        speed, price = actions[:, 0].clip(0, 1), self.price
        self.wear = self.wear + 0.01 * speed**2 + self.random.normal(0, 0.001, self.batch)
        self.price = 1 + 0.9 * (price - 1) + self.random.normal(0, 0.09, self.batch)
        broken = self.wear > 1
        return dict(wear=self.wear, price=self.price), speed * price - 30 * broken, broken


class HiddenCause(Simulator):
    """Sellers give a discount to those who seem keen, which is not logged. It wins few sales and costs margin."""

    horizon, episodes = 5, 6000

    def start(self, batch):
        self.chances = []
        return self.customer()

    def customer(self):
        self.loyalty, self.keen = self.random.normal(size=self.batch), self.random.random(self.batch) < 0.5
        return dict(loyalty=self.loyalty, basket=self.random.normal(size=self.batch))

    def logger(self, seen):
        chance = np.where(self.keen, 0.7, 0.3)
        offered = self.habits.random(self.batch) < chance
        self.chances.append(np.where(offered, chance, 1 - chance))
        return np.where(offered, "discount", "none")

    def probabilities(self, kept):
        return np.stack(self.chances, 1)[kept]

    def step(self, actions):
        offered = actions == "discount"
        sold = (
            self.random.random(self.batch)
            < 0.2 + 0.5 * self.keen + 0.1 * np.tanh(self.loyalty) + 0.02 * offered
        )
        return self.customer(), sold * (1 - 0.2 * offered), np.full(self.batch, self.time == self.horizon - 1)


class Reactor(Simulator):
    """An exothermic reaction: the yield is best just below the temperature at which it runs away."""

    horizon, episodes = 80, 500

    def start(self, batch):
        self.heat, self.feed = self.random.normal(0.5, 0.2, batch), self.random.uniform(0.6, 1, batch)
        self.aim = self.habits.uniform(0.2, 1.8, batch)
        return dict(heat=self.heat, feed=self.feed)

    def logger(self, seen):
        cooling = 0.35 + 0.6 * (self.heat - self.aim) + self.habits.normal(0, 0.12, self.batch)
        return cooling.clip(0, 1)[:, None]

    def step(self, actions):
        cooling, rate = actions[:, 0].clip(0, 1), 0.03 * self.feed * np.exp(1.3 * self.heat.clip(max=4))
        self.feed = (self.feed + 0.25 * (1 - self.feed) - rate).clip(0, 1)
        noise = self.random.normal(0, 0.03, self.batch)
        self.heat = (self.heat + 2 * rate + 0.05 - 0.3 * cooling * (1 + 0.3 * self.heat) + noise).clip(-1, 5)
        tripped = self.heat > 2.2
        return dict(heat=self.heat, feed=self.feed), 10 * rate - 0.3 * cooling - 20 * tripped, tripped
