"""Make `medium` locomotion logs: the play of one partly trained, stochastic policy. They are not D4RL.

    python benchmarks/quality/medium_logs.py POLICIES OUT [--steps 100000]

POLICIES is a folder with SAC's actors as {hopper,walker2d,halfcheetah,ant}-medium-policy.safetensors. Each has
three layers x·w + b, named w0, b0 to w2, b2, which give the action's mean and then its log standard deviation.
"""

import argparse
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import stitchrl
from stitchrl.data.readers.d4rl import ROBOTS
from stitchrl.evaluation.aggregate import normalised


def sac_actor(path, seed):
    weights, random = load_file(path), np.random.default_rng(seed)

    def act(x):
        for layer in "01":
            x = np.maximum(x @ weights[f"w{layer}"] + weights[f"b{layer}"], 0)
        mean, log_std = np.split(x @ weights["w2"] + weights["b2"], 2)
        return np.tanh(random.normal(mean, np.exp(log_std.clip(-5, 2))))

    return act


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("policies", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--robots", nargs="+", choices=list(ROBOTS), default=list(ROBOTS))
    parser.add_argument("--steps", type=int, default=100_000, help="for each robot")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    for robot in args.robots:
        actor = sac_actor(args.policies / f"{robot}-medium-policy.safetensors", args.seed)
        out = args.out / f"{robot}-medium"
        data = stitchrl.collect(ROBOTS[robot], out, policy=actor, steps=args.steps, seed=args.seed)
        scores = np.array(
            [normalised(value, data.task.environment.reference_returns) for value in data.returns]
        )
        print(f"{robot}: {data.episodes} episodes, mean score {scores.mean():.1f}, best {scores.max():.1f}")


if __name__ == "__main__":
    main()
