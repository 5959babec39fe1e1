"""Small tasks with known answers, and settings that train on them in seconds."""

from functools import cache

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

import stitchrl
from stitchrl.training.registry import algorithms

METHODS = sorted(
    key for key in algorithms() if key[1] != "mixed"
)  # (name, kind of action): registering a method enrols it in the shared tests


def small(algo, kind, **settings):
    """Small networks, and short helper stages, for whichever method this is."""
    sizes = {"hidden": (32, 32), "width": 32, "layers": 1, "context": 3, "batch_size": 64}
    sizes |= {f"{model}_hidden": (32, 32) for model in ("critic", "forward", "inverse", "reward")}
    fields = algorithms()[algo, kind].settings.model_fields
    if "members" in fields and fields["members"].default > 1:
        sizes["members"] = 4
    return {key: value for key, value in sizes.items() if key in fields} | {"quiet": True} | settings


class Valve(gymnasium.Env):
    """Match a valve to a pressure, three times, in awkward units. The best return is 0.

    Pressure is 1000 ± 100; the second observation is noise of size 0.001. The right opening runs from 30 to 70,
    within a range of 20 to 80, or is one of the settings 4, 5 and 6. A miss costs hundreds.
    """

    observation_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, kind):
        self.discrete = kind == "discrete"
        self.action_space = Discrete(3, start=4) if self.discrete else Box(20, 80, (1,))

    def best(self, observation):
        share = (observation[0] - 900) / 200
        return 4 + min(int(3 * share), 2) if self.discrete else np.array([30 + 40 * share])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.draw(), {}

    def draw(self):
        self.seen = np.array([self.np_random.uniform(900, 1100), self.np_random.normal(0, 1e-3)], np.float32)
        return self.seen

    def step(self, action):
        miss = np.abs(action - self.best(self.seen)).sum()
        self.time += 1
        return self.draw(), -500 * (min(miss, 1) if self.discrete else miss / 20), self.time == 3, False, {}


gymnasium.register("ValveDiscrete-v0", Valve, kwargs={"kind": "discrete"})
gymnasium.register("ValveContinuous-v0", Valve, kwargs={"kind": "continuous"})


def valve_id(kind):
    return f"Valve{kind.title()}-v0"


@cache
def valve_log(kind, skilled=False, steps=3000):
    """An operator who is mostly right, or one who mostly leaves the valve low, so that copying fails."""
    env, random = Valve(kind), np.random.default_rng(0)

    def operator(observation):
        if skilled or random.random() < 0.35:
            return env.best(observation)
        return 4 if env.discrete else np.array([25.0])

    noise = 0.05 if skilled else 0.25
    return stitchrl.collect(valve_id(kind), policy=operator, noise=noise, steps=steps, quiet=True)


def play_along(policy, observations, rewards=None):
    """The actions for observations [T, B, D], with a reset of the first episode half-way."""
    agent, (steps, batch) = policy.start(observations.shape[1]), observations.shape[:2]
    resets = np.zeros((steps, batch), bool)
    resets[steps // 2, 0] = True
    rewards = np.full((steps, batch), -10.0) if rewards is None else rewards
    return np.array([agent.act(*step) for step in zip(observations, rewards, resets, strict=True)])


def same_weights(first, second):
    first, second = first.weights().state_dict(), second.weights().state_dict()
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)
