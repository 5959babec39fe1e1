"""One decision's latency, from an exported file on one thread and from `agent.act`, at each method's default size.

OMP_NUM_THREADS=1 python benchmarks/speed/latency.py
"""

import tempfile
import time
from pathlib import Path

import numpy as np

import stitchrl
from stitchrl.exporting.check import Runner

DECISIONS = 3000
# One method for each kind of actor. The weights do not change the time, so they are barely trained.
METHODS = {"edt": False, "dt": False, "iql": False, "cql": False, "aem": True, "dqn": True, "bcq": True}


def log(discrete, steps=2000):
    """Hopper's sizes."""
    random = np.random.default_rng(0)
    return stitchrl.Dataset.from_arrays(
        observations=random.normal(size=(steps, 11)),
        actions=random.integers(5, size=steps) if discrete else random.normal(size=(steps, 3)),
        rewards=random.normal(size=steps),
        terminals=np.arange(steps) % 1000 == 999,
    )


def milliseconds(act, observations):
    """The median and 99th percentile in the thread's own CPU time, which other work on the machine does not add to."""
    times = []
    for seen in observations:
        began = time.thread_time()
        act(observations=seen, rewards=np.zeros(1))
        times.append(1000 * (time.thread_time() - began))
    return " | ".join(f"{value:.3f}" for value in np.percentile(times[100:], [50, 99]))


def main():
    observations = np.random.default_rng(1).normal(size=(DECISIONS, 1, 11)).astype(np.float32)
    print(
        "| Method | ONNX, median | 99th percentile | `agent.act`, median | 99th percentile |\n|---|---|---|---|---|"
    )
    for algo, discrete in METHODS.items():
        policy = stitchrl.train(log(discrete), algo, steps=1, quiet=True)
        with tempfile.TemporaryDirectory() as scratch:
            runner = Runner(stitchrl.export(policy, Path(scratch, "policy.onnx")).path, batch=1)
        cells = [milliseconds(player.act, observations) for player in (runner, policy.start())]
        print(f"| `{algo}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
