"""Small tasks with known answers, and settings that train on them in seconds."""

from functools import cache

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import stitchrl
from stitchrl.catalogue import algorithms

METHODS = sorted(algorithms())  # (name, kind of action): registering a method enrols it in the shared tests


def small(algo, kind, **settings):
    """Small networks, and short helper stages, for whichever method this is."""
    sizes = {"hidden": (32, 32), "width": 32, "layers": 1, "context": 3, "batch_size": 64}
    sizes |= {f"{model}_hidden": (32, 32) for model in ("critic", "forward", "inverse", "reward")}
    sizes |= {"model_hidden": (32, 32), "model_steps": 30, "clone_steps": 20} if algo == "svg" else {}
    fields = algorithms()[algo, kind].settings.model_fields
    if "members" in fields and fields["members"].default > 1:
        sizes["members"] = 4
    return {key: value for key, value in sizes.items() if key in fields} | {"quiet": True} | settings


class Valve(gymnasium.Env):
    """Match a valve to a pressure, three times, in awkward units. The best return is 0.

    Pressure is 1000 ± 100; the second observation is noise of size 0.001. The right opening runs from 30 to 70,
    within a range of 20 to 80, or is one of the settings 4, 5 and 6. A miss costs hundreds.
    The mixed kind has both an opening and a setting.
    """

    observation_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, kind):
        self.kind = kind
        self.action_space = self.of_kind(Box(20, 80, (1,)), Discrete(3, start=4), Dict)

    def of_kind(self, opening, setting, both=dict):
        mixed = both(opening=opening, setting=setting)
        return {"continuous": opening, "discrete": setting, "mixed": mixed}[self.kind]

    def best(self, observation):
        share = (observation[0] - 900) / 200
        return self.of_kind(np.array([30 + 40 * share]), 4 + min(int(3 * share), 2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.draw(), {}

    def draw(self):
        self.seen = np.array([self.np_random.uniform(900, 1100), self.np_random.normal(0, 1e-3)], np.float32)
        return self.seen

    def step(self, action):
        best, self.time = self.best(self.seen), self.time + 1
        opening, setting = [
            (action[name], best[name]) if self.kind == "mixed" else (action, best) for name in PARTS
        ]
        misses = np.abs(np.subtract(*opening)).sum() / 20, float(np.any(np.not_equal(*setting)))
        miss = np.mean(misses) if self.kind == "mixed" else self.of_kind(*misses)
        return self.draw(), -500 * miss, self.time == 3, False, {}


PARTS = "opening", "setting"
for _kind in "discrete", "continuous", "mixed":
    gymnasium.register(f"Valve{_kind.title()}-v0", Valve, kwargs={"kind": _kind})


def valve_id(kind):
    return f"Valve{kind.title()}-v0"


@cache
def valve_log(kind, skilled=False, steps=3000):
    """An operator who is mostly right, or one who mostly leaves the valve low, so that copying fails."""
    env, random = Valve(kind), np.random.default_rng(0)

    def operator(observation):
        if skilled or random.random() < 0.35:
            return env.best(observation)
        return env.of_kind(np.array([25.0]), 4)

    noise = 0.05 if skilled else 0.25
    return stitchrl.collect(valve_id(kind), policy=operator, noise=noise, steps=steps, quiet=True)


def play_along(policy, observations, rewards=None):
    """The actions for observations [T, B, D], with a reset of the first episode half-way."""
    agent, (steps, batch) = policy.start(observations.shape[1]), observations.shape[:2]
    resets = np.zeros((steps, batch), bool)
    resets[steps // 2, 0] = True
    rewards = np.full((steps, batch), -10.0) if rewards is None else rewards
    return np.array([as_array(agent.act(*step)) for step in zip(observations, rewards, resets, strict=True)])


def as_array(actions):
    return np.column_stack([*actions.values()]) if isinstance(actions, dict) else actions


def same_weights(first, second):
    first, second = first.weights().state_dict(), second.weights().state_dict()
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)
