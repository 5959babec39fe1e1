"""Score and time methods beside d3rlpy's, with equal data, scaling, networks, settings and updates.

    python benchmarks/speed/peer.py PYTHON LOG ENV ALGO... [--steps 6000] [--width 64] [--seeds 0 1 2] [--threads 1]

PYTHON is an interpreter that has d3rlpy. Prints one JSON line for each run. Times are those of the training
call alone. With `--episodes 0`, nothing is evaluated.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import gymnasium
import numpy as np
from equal import d3rlpy_config, d3rlpy_scalers, equal_settings

BATCH = 256


def train_ours(arrays, algo, settings, seed, steps):
    from stitchrl import Dataset, train

    data = Dataset.from_arrays(**arrays)
    began = time.perf_counter()
    policy = train(data, algo, steps=steps, seed=seed, device="cpu", quiet=True, **settings)
    return time.perf_counter() - began, policy.start().act


def train_d3rlpy(arrays, algo, settings, seed, steps):
    import d3rlpy
    import torch._dynamo  # noqa: F401  (its optimisers import this on first use, which is not training)

    d3rlpy.seed(seed)
    config = d3rlpy_config(algo, arrays["actions"].ndim == 1, settings, steps, **d3rlpy_scalers(algo, arrays))
    data, learner = d3rlpy.dataset.MDPDataset(**arrays), config.create()
    began = time.perf_counter()
    learner.fit(data, steps, steps, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
    return time.perf_counter() - began, learner.predict


def mean_return(start, env_id, episodes):
    """`start()` gives one episode's function from an observation and the last reward to an action."""
    env, total = gymnasium.make(env_id), 0.0
    for episode in range(episodes):
        (seen, _), reward, ended, act = env.reset(seed=episode), 0.0, False, start()
        while not ended:
            seen, reward, terminated, truncated, _ = env.step(act(seen, reward))
            total, ended = total + float(reward), terminated or truncated
    return round(total / episodes, 1)


def work(library, file, env, algo, seed, steps, width, episodes):
    train = train_ours if library == "stitchrl" else train_d3rlpy
    arrays = dict(np.load(file))
    settings = equal_settings(algo, arrays["actions"].ndim == 1, hidden=(width, width), batch_size=BATCH)
    seconds, act = train(arrays, algo, settings, seed, steps)
    earned = mean_return(lambda: lambda seen, _: act(seen[None])[0], env, episodes) if episodes else None
    return {"seconds": round(seconds, 2), "return": earned}


def call(python, function, arguments, threads):
    """Run a benchmark's "module.function" in a process of its own, and return its result."""
    module = function.partition(".")[0]
    done = subprocess.run(
        [python, "-c", f"import json, {module}; print(json.dumps({function}(*{arguments!r})))"],
        cwd=Path(__file__).parent,
        env=os.environ | {"OMP_NUM_THREADS": str(threads)},
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


@contextmanager
def saved_arrays(data):
    """A file of the arrays that both libraries take."""
    flags = np.zeros((2, data.steps), dtype=bool)
    flags[:, data.offsets[1:] - 1] = data.terminated, ~data.terminated
    arrays = {name: getattr(data, name) for name in ("observations", "actions", "rewards")}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := f"{folder}/log.npz", **arrays, terminals=flags[0], timeouts=flags[1])
        yield file


def main():
    import stitchrl

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("python", "log", "env"):
        parser.add_argument(name)
    parser.add_argument("algos", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    for name, default in {"steps": 6000, "width": 64, "threads": 1, "episodes": 100}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()

    with saved_arrays(stitchrl.load(given.log, env=given.env)) as file:
        for algo in given.algos:
            for seed in given.seeds:
                row = {"log": Path(given.log).stem, "algo": algo, "seed": seed}
                row |= {name: getattr(given, name) for name in ("steps", "width", "threads")}
                for library, python in {"stitchrl": sys.executable, "d3rlpy": given.python}.items():
                    job = (library, file, given.env, algo, seed, given.steps, given.width, given.episodes)
                    row[library] = call(python, "peer.work", job, given.threads)
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
