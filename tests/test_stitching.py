"""Tasks whose best episode is in no log, but can be joined from parts of two."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import stitchrl


class Corridors(gymnasium.Env):
    """EDT's Figure 3. Two corridors meet at a junction, where one action earns 1 and the other nothing."""

    observation_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, length, discrete, start=None):
        self.length, self.start = length, start
        self.action_space = Discrete(2) if discrete else Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.time = self.start or (1 if seed % 2 else -1), 0
        return self.observe(), {}

    def observe(self):
        return np.array([self.time, self.side * (self.time < self.length)], np.float32)

    def step(self, action):
        self.time += 1
        ended = self.time > self.length
        return self.observe(), float(ended and np.sum(action) > 0.5), ended, False, {}


@pytest.mark.parametrize("discrete", [True, False])
@pytest.mark.parametrize("length", [1, 2, 3, 4])
def test_edt_takes_the_good_ending_from_the_bad_start(length, discrete):
    env = Corridors(length, discrete)

    def logger(_):  # every episode from the bad start ends badly, and only the junction's action shows it
        return int(env.side > 0 and env.time == length)

    data = stitchrl.collect(lambda: env, policy=logger, steps=40 * (length + 1), quiet=True)
    assert sorted(data.returns) == [0] * 20 + [1] * 20
    policy = stitchrl.train(data, "edt", steps=400, width=32, layers=2, quiet=True)

    def score(start, **settings):
        return stitchrl.evaluate(
            policy, lambda: Corridors(length, discrete, start), 1, **settings
        ).mean_return

    assert score(-1) == 1
    assert score(-1, margin=0) == 1
    assert score(-1, condition="sample") == 1
    assert score(-1, history=10) == 0
    assert score(1) == score(1, history=10) == 1


class Forks(gymnasium.Env):
    """Steer hard up or down at each fork, or end in the ditch with nothing. Positions are a little noisy.

    From home, down leads to 0.5 and up to the junction. From the junction, up leads to 1 and down to 0.
    """

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Box(-1, 1, (1,))
    PLACES = {
        "home": (0, 0),
        "away": (0, 3),
        "safe": (1, -1),
        "junction": (1, 1),
        "good": (2, 2),
        "bad": (2, 0),
    }
    ROADS = {"home": ("junction", "safe"), "away": ("junction", "junction"), "junction": ("good", "bad")}
    PRIZES = {"safe": 0.5, "good": 1.0, "bad": 0.0}

    def __init__(self, start=None):
        self.start = start

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.origin = self.start or ("away" if self.np_random.random() < 0.6 else "home")
        return self.observe(), {}

    def observe(self):
        return (self.PLACES[self.place] + self.np_random.normal(0, 0.03, 2)).astype(np.float32)

    def step(self, action):
        if self.place in self.PRIZES or abs(action[0]) < 0.7:
            return self.observe(), self.PRIZES.get(self.place, 0.0), True, False, {}
        self.place = self.ROADS[self.place][int(action[0] < 0)]
        return self.observe(), 0.0, False, False, {}


@pytest.fixture(scope="module")
def forks_log():
    """From home, the logger takes the safe road or else goes wrong at the junction. Only from away does it win."""
    env, random = Forks(), np.random.default_rng(0)

    def logger(_):
        wrong = env.place == "junction" and env.origin == "home"
        down = wrong or (env.place == "home" and random.random() < 0.3)
        return [random.uniform(0.75, 1) * (-1 if down else 1)]

    data = stitchrl.collect(lambda: env, policy=logger, steps=3000, quiet=True)
    assert data.returns[data.observations[data.offsets[:-1], 1] < 1].max() == 0.5
    return data


TRANSFORMER, SMALL = {"steps": 1200, "width": 32, "layers": 2}, (64, 64)
MODELS = {f"{model}_hidden": SMALL for model in ("forward", "inverse", "reward")}


@pytest.mark.parametrize(
    ("algo", "settings", "stitches"),
    [
        ("bc", {"steps": 2000, "hidden": SMALL}, False),
        ("tsbc", {"steps": 2000, "hidden": SMALL, **MODELS}, True),
        ("dt", TRANSFORMER, False),
        ("qdt", TRANSFORMER | {"critic_hidden": SMALL, "critic_steps": 2500}, True),
    ],
)
def test_stitching_from_home(forks_log, algo, settings, stitches):
    # With several modes, the commonest turn at each fork would win without any stitching.
    policy = stitchrl.train(forks_log, algo, modes=1, quiet=True, **settings)
    score = stitchrl.evaluate(policy, lambda: Forks("home"), quiet=True).mean_return
    assert score >= 0.9 if stitches else score <= 0.5
