"""Score d3rlpy's methods after a fixed training time, and our default method after fixed updates.

    python benchmarks/speed/race.py PYTHON LOG ENV [--seconds 100] [--steps 1400] [--only iql rebrac dt default]

PYTHON is an interpreter that has d3rlpy. Its methods get our small networks and our high, decaying learning
rates, which suit runs of minutes, and stop when the time is up. Ours is given `--steps`. Prints one JSON line
for each run, whose time is that of training on one thread.
"""

import argparse
import json
import math
import sys
import time
from pathlib import Path

import numpy as np
from equal import d3rlpy_config, d3rlpy_scalers, equal_settings
from peer import call, mean_return, saved_arrays

NETWORKS = dict(hidden=(128, 128), batch_size=256, target_rate=0.02)
TRANSFORMER = dict(layers=3, width=64, heads=2, context=10, dropout=0.0, batch_size=64, lr=2e-3)
SIZES = {"iql": NETWORKS, "td3bc": NETWORKS, "rebrac": NETWORKS, "dt": TRANSFORMER}
ENDLESS = 10**7  # updates


class TimeIsUp(Exception):
    pass


def run_d3rlpy(file, env, algo, seed, seconds, episodes, best_return):
    import d3rlpy
    import torch._dynamo  # noqa: F401  (its optimisers import this on first use, which is not training)

    def watch(_, epoch, updates):
        if (share := (time.perf_counter() - began) / seconds) > 1:
            raise TimeIsUp(updates)
        for part in vars(learner.impl.modules).values():
            for group in (
                part.optim.param_groups if isinstance(part, d3rlpy.optimizers.OptimizerWrapper) else ()
            ):
                group["lr"] = settings["lr"] * (1 + math.cos(math.pi * share)) / 2

    d3rlpy.seed(seed)
    arrays = dict(np.load(file))
    scalers = d3rlpy_scalers(algo, arrays, fitted=True)
    if algo == "dt":  # its returns-to-go go in as they are
        scalers["reward_scaler"] = d3rlpy.preprocessing.MultiplyRewardScaler(1 / best_return)
    settings = equal_settings(algo, False, **SIZES[algo])
    learner = d3rlpy_config(algo, False, settings, ENDLESS, **scalers).create()
    data, quiet = d3rlpy.dataset.MDPDataset(**arrays), d3rlpy.logging.NoopAdapterFactory()
    began = time.perf_counter()
    try:
        learner.fit(data, ENDLESS, ENDLESS, logger_adapter=quiet, show_progress=False, callback=watch)
    except TimeIsUp as stop:
        (updates,) = stop.args

    def start():
        if algo == "dt":
            return learner.as_stateful_wrapper(best_return).predict
        return lambda seen, reward: learner.predict(seen[None])[0]

    return {"updates": updates, "seconds": seconds, "return": mean_return(start, env, episodes)}


def run_ours(log, env, seed, steps, episodes):
    import stitchrl

    data = stitchrl.load(log, env=env)
    began = time.perf_counter()
    policy = stitchrl.train(data, steps=steps, seed=seed, device="cpu", quiet=True)
    seconds = round(time.perf_counter() - began)
    played = stitchrl.evaluate(policy, episodes=episodes, seed=seed, quiet=True)
    return {"updates": steps, "seconds": seconds, "return": round(played.mean_return, 1)}


def main():
    import stitchrl
    from stitchrl.evaluation.aggregate import normalised

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("python", "log", "env"):
        parser.add_argument(name)
    parser.add_argument(
        "--only", nargs="+", choices=[*SIZES, "default"], default=["iql", "rebrac", "dt", "default"]
    )
    for name, default in {"seconds": 100, "steps": 1400, "seed": 0, "episodes": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()

    data = stitchrl.load(given.log, env=given.env)
    with saved_arrays(data) as file:
        for algo in given.only:
            if algo == "default":
                job = (str(Path(given.log).absolute()), given.env, given.seed, given.steps, given.episodes)
                result = call(sys.executable, "race.run_ours", job, threads=1)
            else:
                best = float(data.returns.max())
                job = (file, given.env, algo, given.seed, given.seconds, given.episodes, best)
                result = call(given.python, "race.run_d3rlpy", job, threads=1)
            score = normalised(result["return"], data.task.environment.reference_returns)
            row = {"log": Path(given.log).stem, "algo": algo, "seed": given.seed, "episodes": given.episodes}
            print(json.dumps(row | result | {"score": round(score, 1)}), flush=True)


if __name__ == "__main__":
    main()
