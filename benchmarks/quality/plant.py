"""Train on a plant's table in engineering units, and score the policy in the plant that wrote it.

    python benchmarks/quality/plant.py [ALGO...] [--seed 0]

The plant is a simulated heated tank, whose columns run from 0.001 m³/s to 100,000 W. Its operators are
proportional controllers, each with its own gains, bias and noise. Without ALGO, the default method trains.
Prints one JSON line for the log, for the operators' rule at its best, and for each policy.
"""

import argparse
import csv
import json
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np

import stitchrl

OBSERVATIONS = ["level_mm", "temperature_K", "inlet_K", "demand_m3s"]
ACTIONS = ["valve_percent", "heater_W"]
REWARD = "-abs(level_mm - 1200) / 100 - abs(temperature_K - 313)"
LIMITS = np.array([100, 300_000])
STEPS, SECONDS, AREA, FULL_FLOW, WATER = 100, 60, 1.0, 0.003, 4.18e6  # m², m³/s, J/(m³·K)
LOGGED_SHIFTS, SCORED_SHIFTS = 300, 100


def shift(control, seed):
    """Rows of observations and then actions, a minute apart."""
    random = np.random.default_rng(seed)
    level, temperature, inlet, demand = random.uniform([800, 303, 283, 0.0005], [1600, 323, 293, 0.002])
    for _ in range(STEPS):
        seen = np.array([level, temperature, inlet, demand])
        valve, heater = action = np.clip(control(seen), 0, LIMITS)
        yield [*seen, *action]
        inflow, volume = FULL_FLOW * valve / 100, AREA * level / 1000
        temperature += SECONDS * (inflow * (inlet - temperature) + heater / WATER) / volume
        level = np.clip(level + 1000 * SECONDS * (inflow - demand) / AREA, 300, 2000)
        demand = np.clip(demand + random.normal(0, 0.00005), 0.0005, 0.002)


def operator(gains, bias=0, noise=0, random=None):
    """Gains, bias and noise are shares of each action's range. The errors are in 100 mm and in kelvins."""

    def control(seen):
        errors = np.array([(1200 - seen[0]) / 100, 313 - seen[1]])
        return LIMITS * (0.43 + bias + gains * errors + (random.normal(0, noise, 2) if noise else 0))

    return control


def careless_operator(seed):
    random = np.random.default_rng([1, seed])
    return operator(
        random.uniform(0.01, 0.15, 2), random.normal(0, 0.1, 2), random.uniform(0.05, 0.2), random
    )


def controller(policy):
    agent = policy.start()
    return lambda seen: agent.act(seen[None])[0]


def mean_return(start, seeds):
    """`start(seed)` gives that shift's controller."""
    rows = np.array([list(shift(start(seed), seed)) for seed in seeds])
    return round(float(-(abs(rows[..., 0] - 1200) / 100 + abs(rows[..., 1] - 313)).sum(1).mean()), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("algos", nargs="*", default=[None])
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "tank.csv")).open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["shift", *OBSERVATIONS, *ACTIONS])
            for seed in range(LOGGED_SHIFTS):
                table.writerows([seed, *row] for row in shift(careless_operator(seed), seed))
        data = stitchrl.load(path, episode="shift", observations=OBSERVATIONS, actions=ACTIONS, reward=REWARD)

    unseen = range(LOGGED_SHIFTS, LOGGED_SHIFTS + SCORED_SHIFTS)
    gains = map(np.array, product([0.05, 0.1, 0.15], repeat=2))
    best = max(mean_return(lambda _, own=own: operator(own), unseen) for own in gains)
    print(json.dumps({"policy": "the operators", "return": mean_return(careless_operator, unseen)}))
    print(json.dumps({"policy": "their best gains, without bias or noise", "return": best}), flush=True)
    for algo in given.algos:
        began = time.perf_counter()
        policy = stitchrl.train(data, algo, seed=given.seed, quiet=True)
        row = {"policy": algo or "default", "seconds": round(time.perf_counter() - began)}
        row["return"] = mean_return(lambda _, policy=policy: controller(policy), unseen)
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
