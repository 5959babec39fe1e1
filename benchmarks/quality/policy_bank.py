"""Policies of varied skill for one log, with their true values from its simulator. `estimates.py` reads them.

python benchmarks/quality/policy_bank.py bank/cartpole LOG CartPole-v1
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np

import stitchrl
from stitchrl.envs.catalog import time_limit
from stitchrl.envs.make import open_envs
from stitchrl.envs.play import play
from stitchrl.envs.simulators import is_highway

MLP = {"hidden": (64, 64)}
TRANSFORMER = {"layers": 2, "width": 32, "context": 6, "steps": 1500}
# Name -> method, the quantiles of return between which its episodes lie, and settings.
RECIPES = {
    "bc-untrained": ("bc", (0, 1), MLP | {"steps": 1}),
    "bc-worst": ("bc", (0, 0.3), MLP | {"steps": 1000}),
    "bc": ("bc", (0, 1), MLP | {"steps": 2000}),
    "bc-best": ("bc", (0.9, 1), MLP | {"steps": 2000}),
    "iql": ("iql", (0, 1), MLP | {"steps": 4000}),
    "dt": ("dt", (0, 1), TRANSFORMER),
    "edt": ("edt", (0, 1), TRANSFORMER),
}
BY_KIND = {
    "discrete": {
        "dqn-short": ("dqn", (0, 1), MLP | {"steps": 1000}),
        "aem": ("aem", (0, 1), MLP | {"steps": 6000, "members": 8}),
    },
    "continuous": {
        "td3bc-short": ("td3bc", (0, 1), MLP | {"steps": 600}),
        "td3bc": ("td3bc", (0, 1), MLP | {"steps": 5000}),
    },
}


def discounted(rewards, discount):
    return float(np.dot(rewards, discount ** np.arange(len(rewards))))


def mean_and_error(values):
    return [float(np.mean(values)), float(np.std(values, ddof=1) / math.sqrt(len(values)))]


def truth(policy, env, episodes, discount, limit):
    """`value` runs on past the time limit, as the estimate does. `limited` and `return` stop there, as the log did."""
    steps = max(limit, round(math.log(0.01) / math.log(discount)))
    settings = {"duration" if is_highway(env) else "max_episode_steps": steps}
    with open_envs(env, episodes, policy.task, settings=settings, workers=0) as (_, envs):
        seeds = np.arange(10**6, 10**6 + episodes).reshape(-1, envs.count).tolist()
        played = [one.rewards for some in seeds for one in play(envs, policy.start(len(some)), some, steps)]
    return {
        "value": mean_and_error([discounted(rewards, discount) for rewards in played]),
        "limited": mean_and_error([discounted(rewards[:limit], discount) for rewards in played]),
        "return": mean_and_error([sum(rewards[:limit]) for rewards in played]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("log")
    parser.add_argument("env")
    parser.add_argument("--discount", type=float, default=0.99)
    parser.add_argument("--episodes", type=int, default=50)
    given = parser.parse_args()

    data = stitchrl.load(given.log, env=given.env)
    logged = [discounted(data.episode(index).rewards, given.discount) for index in range(data.episodes)]
    record = {"log": given.log, "env": given.env, "discount": given.discount, "policies": {}}
    record["logger"] = {"limited": mean_and_error(logged), "return": mean_and_error(data.returns)}
    limit = time_limit(data.task.environment) or int(data.lengths.max())
    order = np.argsort(data.returns, kind="stable")
    for name, (algo, (low, high), settings) in (RECIPES | BY_KIND[data.task.actions.kind]).items():
        file = given.folder / f"{name}.safetensors"
        if not file.exists():
            part = data.filter(np.sort(order[round(low * len(order)) : round(high * len(order))]))
            stitchrl.train(part, algo, quiet=True, **settings).save(file)
        true = truth(stitchrl.load_policy(file), given.env, given.episodes, given.discount, limit)
        record["policies"][name] = true
        print(given.folder.name, name, true, flush=True)
    (given.folder / "truth.json").write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main()
