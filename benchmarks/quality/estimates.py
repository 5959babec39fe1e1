"""`estimate` against the truth, on the banks of policies that `policy_bank.py` makes.

python benchmarks/quality/estimates.py bank/cartpole bank/hopper >> benchmarks/quality/results/estimates.jsonl   # measure
python benchmarks/quality/estimates.py --table benchmarks/quality/results/estimates.jsonl                        # summarise
"""

import argparse
import json
import math
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import stitchrl

CLEAR = 0.05  # a clear gain is this share of the logger's return, and twice its own standard error
KEPT = ("value", "value_interval", "gain", "gain_interval", "verdict", "unsupported", "converged", "backups")


def measure(folder, seed, settings):
    truth = json.loads((folder / "truth.json").read_text())
    data = stitchrl.load(truth["log"], env=truth["env"])
    runs = {name: folder / f"{name}.safetensors" for name in truth["policies"]}
    began = time.process_time()
    result = stitchrl.estimate(runs, data, discount=truth["discount"], seed=seed, quiet=True, **settings)
    shared = {"discount": result.discount, "steps": result.steps, "self_check": vars(result.self_check)}
    shared["cpu_seconds_for_task"] = time.process_time() - began
    for policy in result.policies:
        line = {"task": folder.name, "policy": policy.run} | {key: getattr(policy, key) for key in KEPT}
        line |= {"true": truth["policies"][policy.run], "logger": truth["logger"], **shared}
        print(
            json.dumps(json.loads(json.dumps(line), parse_float=lambda text: round(float(text), 3))),
            flush=True,
        )


def true_gain(line, kind="limited"):
    (value, error), (logged, logged_error) = line["true"][kind], line["logger"][kind]
    return value - logged, math.hypot(error, logged_error)


def clearly_better(line):
    gain, error = true_gain(line)
    return gain > max(CLEAR * abs(line["logger"]["limited"][0]), 2 * error)


def correlation(lines, kind):
    return spearmanr([line["value"] for line in lines], [line["true"][kind][0] for line in lines]).statistic


def row(name, tasks):
    lines = [line for task in tasks for line in task]

    def count(holds, among=lambda line: True):
        chosen = [line for line in lines if among(line)]
        return f"{sum(map(holds, chosen))} of {len(chosen)}"

    def better(line):
        return line["verdict"] == "better"

    def within(interval, value):
        return interval[0] <= value <= interval[1]

    cells = [
        *(f"{np.mean([correlation(task, kind) for task in tasks]):.2f}" for kind in ("value", "return")),
        count(better, lambda line: true_gain(line)[0] <= 0),
        count(better, clearly_better),
        count(lambda line: true_gain(line, "return")[0] <= 0, better),
        count(lambda line: within(line["value_interval"], line["true"]["value"][0])),
        count(lambda line: within(line["gain_interval"], true_gain(line)[0])),
    ]
    return f"| {name} | {' | '.join(cells)} |"


def table(path, tuned):
    tasks = defaultdict(list)
    for line in map(json.loads, path.read_text().splitlines()):
        tasks[line["task"]].append(line)
    heads = ["Task", "Rank correlation", "With the undiscounted return", "Not better, called better"]
    heads += ["Clearly better, called better", "Called better, lower total", "Value covered", "Gain covered"]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for name, lines in tasks.items():
        print(row(name + " (tuned on)" * (name in tuned), [lines]))
    if others := [lines for name, lines in tasks.items() if name not in tuned]:
        print(row("**Not tuned on**", others))
    print(row("**All**", tasks.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("banks", type=Path, nargs="*")
    parser.add_argument("--table", type=Path)
    parser.add_argument("--tuned", nargs="*", default=["mountaincar", "pendulum", "walker2d"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    for folder in given.banks:
        measure(folder, given.seed, dict(setting.split("=") for setting in given.set))
    if given.table:
        table(given.table, given.tuned)


if __name__ == "__main__":
    main()
