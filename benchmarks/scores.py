"""Train with the defaults through the command line, and score the last checkpoint over 100 episodes.

    python benchmarks/scores.py LOG ENV ALGO... [--seeds 0 1 2] [--threads N] [--acting history=10]...

Prints one JSON line for each run. `seconds` is the whole `train` command, start-up and loading included.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def stitchrl(*arguments, threads):
    command = [Path(sys.executable).with_name("stitchrl"), *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout


def measure(log, env, algo, seed, threads, acting):
    with tempfile.TemporaryDirectory() as run:
        began = time.perf_counter()
        stitchrl("train", log, "--env", env, "--algo", algo, "--seed", seed, "--out", run, threads=threads)
        row = {"log": Path(log).stem, "algo": algo, "seed": seed, "threads": threads}
        row["seconds"] = round(time.perf_counter() - began)
        for setting in [None, *acting]:
            options = ["--json", *(["--set", setting] if setting else [])]
            result = json.loads(stitchrl("evaluate", run, *options, threads=threads))
            row[setting or "score"] = round(result["normalized_score"] or result["mean_return"], 1)
        return row


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("log")
    parser.add_argument("env")
    parser.add_argument("algos", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--acting", action="append", default=[], help="also score with this acting setting")
    given = parser.parse_args()
    for algo in given.algos:
        for seed in given.seeds:
            print(
                json.dumps(measure(given.log, given.env, algo, seed, given.threads, given.acting)), flush=True
            )


if __name__ == "__main__":
    main()
