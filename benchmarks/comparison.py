"""AEM beside its baselines, and without each of its three improvements.

    python benchmarks/comparison.py run LOG... [--env ID] [--share 0.1] [--episodes N] [--seeds 0 1 2] [--only NAME...]
    python benchmarks/comparison.py table

`run` appends a line for each training run to --results, and skips those that are there. `table` reads that
file, which by default is the published one.
"""

import argparse
import json
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from filelock import FileLock

import stitchrl
from stitchrl.envs.simulators import is_driving
from stitchrl.evaluation.statistics import mean_interval, share_interval

RESULTS = Path(__file__).parent / "results/comparison.jsonl"
METHODS = {
    "AEM": ("aem", {}),
    "Independent-AEM": ("aem", {"independent": True, "members": 5}),
    "REM": ("rem", {}),
    "Ensemble": ("ensemble", {}),
    "QR-DQN": ("qrdqn", {}),
    "DQN": ("dqn", {}),
    "CQL": ("cql", {}),
    "BC": ("bc", {"steps": 5000}),
    "BC of the best fifth": ("bc", {"steps": 5000, "top_percent": 20}),
    "EDT": ("edt", {"steps": 2500}),
}
ABLATIONS = {
    "AEM": ("aem", {}),
    "Without attention-weighted backups": ("aem", {"backup": "wqf"}),
    "Without KL regularisation": ("aem", {"kl_weight": 0}),
    "Without delayed updates": ("aem", {"delay": 1}),
}


def budget(algo, driving):
    """Driving logs get the defaults. Elsewhere, all Q methods get the same shorter run and fewer heads."""
    if driving or algo in ("bc", "edt"):
        return {}
    return {"steps": 10_000} | ({} if algo in ("dqn", "cql") else {"members": 10})


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def run(given):
    whole = stitchrl.load(given.logs, env=given.env)
    env = whole.task.environment.id
    log = env if given.share == 1 else f"{env}, {given.share:.0%}"
    done = {(row["log"], row["method"], row["seed"]) for row in rows(given.results)}
    for seed in given.seeds:
        data = whole if given.share == 1 else whole.split(given.share, seed=seed)[0]
        for name, (algo, own) in (METHODS | ABLATIONS).items():
            if (log, name, seed) in done or name not in (given.only or [name]):
                continue
            began, settings = time.process_time(), budget(algo, is_driving(env)) | own
            policy = stitchrl.train(data, algo, seed=seed, quiet=True, **settings)
            row = {"log": log, "method": name, "seed": seed, "seconds": round(time.process_time() - began)}
            if given.keep:
                policy.save(Path(given.keep, f"{log}-{name}-{seed}.safetensors"))
            result = stitchrl.evaluate(policy, episodes=given.episodes, seed=seed, workers=0, quiet=True)
            row |= {name: round(metric.mean, 4) for name, metric in result.driving.items()}
            row["returns"] = [round(value, 1) for value in result.returns]
            given.results.parent.mkdir(exist_ok=True)
            with FileLock(given.results.with_suffix(".lock")), given.results.open("a") as file:
                print(json.dumps(row, separators=(",", ":")), file=file)


def cell(runs):
    if not runs:
        return ""
    means = [np.mean(run["returns"]) for run in runs]
    text = f"{np.mean(means):.1f} ± {np.std(means, ddof=1) if len(runs) > 1 else np.nan:.1f}".replace(
        "-", "−"
    )
    return text + (f", {np.mean([run['crash'] for run in runs]):.0%}" if "crash" in runs[0] else "")


def table(path):
    results = defaultdict(list)
    for row in rows(path):
        results[row["log"], row["method"]].append(row)
    for names in METHODS, ABLATIONS:
        logs = [log for log in sorted({log for log, _ in results}) if results[log, list(names)[1]]]
        print(f"| | {' | '.join(logs)} |\n|{'---|' * (len(logs) + 1)}")
        for name in names:
            print(f"| {name} | {' | '.join(cell(results[log, name]) for log in logs)} |")
        print()
    for (log, name), runs in results.items():
        if name == "AEM" and runs and "crash" in runs[0]:
            returns = [value for run in runs for value in run["returns"]]
            print(
                f"AEM on {log}, {len(returns)} episodes: return {np.mean(returns):.1f} {mean_interval(returns)}"
            )
            for metric in ("success", "crash", "collision", "off_road"):
                count = round(sum(run[metric] * len(run["returns"]) for run in runs))
                print(
                    f"  {metric} {count / len(returns):.3f} {share_interval(np.arange(len(returns)) < count)}"
                )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=["run", "table"])
    parser.add_argument("logs", nargs="*")
    parser.add_argument("--env")
    parser.add_argument("--share", type=float, default=1, help="of the episodes, drawn anew for each seed")
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", choices=list(METHODS | ABLATIONS))
    parser.add_argument("--keep", help="a folder for the policies")
    parser.add_argument("--results", type=Path, default=RESULTS)
    given = parser.parse_args()
    run(given) if given.command == "run" else table(given.results)


if __name__ == "__main__":
    main()
