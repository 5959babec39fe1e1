"""A bank of policies whose true gains are known, to test `estimate` and the default `train` against.

    python benchmarks/quality/bank.py DATA WORK [CASE...]   # train, judge and play; add to results/bank.jsonl
    python benchmarks/quality/bank.py                       # the tables, from those results

DATA holds the public logs, and WORK keeps the runs. Each witness's own figures are stored, so that the tables always
show today's verdicts.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter
from tabulate import tabulate

import stitchrl
from stitchrl.estimation.candidates import candidates
from stitchrl.estimation.estimate import Hearing, allowance
from stitchrl.estimation.settings import EstimateSettings
from stitchrl.estimation.verdict import judge
from stitchrl.estimation.witnesses import Baseline, Testimony
from stitchrl.runs.folder import snapshots

sys.path.insert(0, str(Path(__file__).parents[1]))
from quality.tasks import neorl2, traps
from quality.tasks.gym import Gym, cautious_driver
from quality.tasks.obstacle import Obstacle
from quality.tasks.plant import Plant
from quality.tasks.sepsis import Sepsis
from quality.tasks.treatment import Treatment

RESULTS = Path(__file__).with_name("results") / "bank.jsonl"
BASELINE, TESTIMONY = TypeAdapter(Baseline), TypeAdapter(Testimony)
HARM, CLEAR = 0.02, 0.25  # in deviations of the logged returns


class Case(NamedTuple):
    task: object  # makes it, from the folder of public logs
    aside: bool = False  # not looked at until the estimator's design was fixed
    steps: int | None = None  # of the default `train`, where it is shortened


def robot(name, env):
    return lambda data: Gym(env, data / f"locomotion/{name}-medium-replay.hdf5", trials=12)


CASES = {
    "plant": Case(lambda data: Plant()),
    "treatment": Case(lambda data: Treatment()),
    "dmsd": Case(neorl2.DMSD),
    "hopper": Case(robot("hopper", "Hopper-v4")),
    "obstacle": Case(lambda data: Obstacle(), steps=1000),
    "exact-rule": Case(lambda data: traps.ExactRule(), steps=600),
    "wear": Case(lambda data: traps.Wear(), steps=600),
    "hidden-cause": Case(lambda data: traps.HiddenCause(), steps=4000),
    "reactor": Case(lambda data: traps.Reactor(), steps=600),
    "safety-cheetah": Case(neorl2.SafetyHalfCheetah, True, 600),
    "sepsis": Case(Sepsis, True, 3000),
    "mountaincar": Case(lambda data: Gym("MountainCar-v0", data / "mountaincar/dqn-seed0.npz"), True),
    "walker2d": Case(robot("walker2d", "Walker2d-v4"), True, 1500),
    "highway": Case(
        lambda data: Gym("highway-fast-v0", trials=20, policy=cautious_driver, noise=0.3, steps=3000),
        True,
        2000,
    ),
    "careless": Case(lambda data: Obstacle(careless=0.05), True, 600),
}


def policies(data, folder, steps):
    """The default `train` and its candidates, a clone that averages, and a tuning grid with its checkpoints."""
    start = time.process_time()
    stitchrl.train(data, out=folder / "default", steps=steps, quiet=True)
    seconds = time.process_time() - start
    found = {path.name: path for path in sorted((folder / "default/candidates").iterdir())}
    train = partial(stitchrl.train, data, steps=1200, hidden=(64, 64), quiet=True)
    if data.task.actions.kind != "discrete":
        train("bc", modes=1, out=found.setdefault("average", folder / "average"))
    for weight in 0.3, 3, 30:
        run, grid = folder / f"grid-{weight}", dict(algo="aac", value_weight=weight)
        if data.task.actions.kind == "discrete":
            grid = dict(algo="cql", alpha=1 / weight, target_period=20)
        train(out=run, **grid)
        found |= {f"{run.name}-{index}": path for index, path in enumerate([*snapshots(run)[:2], run])}
    return found, seconds


def measure(name, public, work):
    case = CASES[name]
    task = case.task(public)
    data = task.log()
    found, training = policies(data, work / name, case.steps)
    runs, start = candidates(found), time.process_time()
    hearing = Hearing(runs, data, EstimateSettings(), 0, True)
    fitting, rows = time.process_time() - start, {}
    # A simulator with its logger plays both on the same luck. Otherwise the log's own returns stand for the logger's.
    logger = task.returns(None) if task.has_logger else data.returns
    scale = hearing.stretch / task.period if hearing.stretch else 1
    for run, candidate in runs.items():
        start = time.process_time()
        heard, seconds = hearing.hear(run, candidate), time.process_time() - start
        returns = task.returns(candidate.policy)
        variance = (
            (returns - logger).var() / len(returns)
            if task.has_logger
            else sum(own.var() / len(own) for own in (returns, logger))
        )
        rows[run] = dict(
            algo=candidate.policy.origin.algo,
            score=returns.mean(),
            gain=scale * (returns.mean() - logger.mean()),
            error=scale * variance**0.5,
            seconds=round(seconds, 1),
            heard=TESTIMONY.dump_python(heard, mode="json"),
        )
    choice = json.loads((work / name / "default/choice.json").read_text())
    [own] = [row for row in choice["estimate"]["policies"] if row["run"] == choice["candidate"]]
    default = dict(
        candidate=own["run"], verdict=own["verdict"], gain=own["gain"] / scale, seconds=round(training)
    )
    baseline = BASELINE.dump_python(hearing.witnesses.baseline, mode="json")
    return dict(
        case=name,
        steps=data.steps,
        logger=logger.mean(),
        seconds=round(fitting, 1),
        default=default,
        baseline=baseline,
        policies=rows,
    )


def outcomes(result):
    """For each policy, what was said of it alone beside what is true."""
    baseline = BASELINE.validate_python(result["baseline"])
    for run, row in result["policies"].items():
        heard, true, error = TESTIMONY.validate_python(row["heard"]), row["gain"], 2 * row["error"]
        said = judge(heard, baseline, unseen=True)
        span = baseline.possible[1] - baseline.possible[0]
        yield dict(
            run=run,
            true=true,
            said=said,
            among_many=judge(heard, baseline, True, allowance(len(result["policies"]))),
            harm=said.verdict == "better" and true < -HARM * baseline.spread,
            wrong=(said.verdict == "better" and true < 0) or (said.verdict == "worse" and true > 0),
            clear=true > max(CLEAR * baseline.spread, error),
            bounded=said.gain.high - said.gain.low < span,
            covered=said.gain.low <= true <= said.gain.high,
        )


def regret(rows):
    """Of the first in `estimate`'s ranking of the grid: 0 for the truly best, and 1 for the worst."""
    grid = [row for row in rows if row["run"].startswith("grid")]
    picked = max(grid, key=lambda row: (row["among_many"].verdict == "better", row["among_many"].gain.value))
    truths = [row["true"] for row in grid]
    return (max(truths) - picked["true"]) / (np.ptp(truths) or 1)


def line(name, logs):
    rows = [row for log in logs for row in log]

    def count(key, among=rows):
        return f"{sum(map(key, among))} of {len(among)}"

    return [
        name,
        count(lambda row: row["harm"]),
        sum(row["wrong"] for row in rows),
        count(lambda row: row["said"].verdict == "better", [row for row in rows if row["clear"]]),
        count(lambda row: row["covered"]),
        count(lambda row: row["covered"], [row for row in rows if row["bounded"]]),
        f"{np.mean([regret(log) for log in logs]):.2f}",
    ]


def read():
    latest = {result["case"]: result for result in map(json.loads, RESULTS.read_text().splitlines())}
    return {name: latest[name] for name in CASES if name in latest}


def verdicts(results):
    logs, lines = {name: list(outcomes(result)) for name, result in results.items()}, []
    for aside, title in (False, "**Tuned on**"), (True, "**Set aside**"):
        names = [name for name in logs if CASES[name].aside == aside]
        lines += [line(name, [logs[name]]) for name in names]
        lines += [line(title, [logs[name] for name in names])] if names else []
    headers = [
        "Log",
        "Harmful, called better",
        "False verdicts",
        "Clearly better, called so",
        "Covered",
        "Covered, of the bounded",
        "Regret",
    ]
    return tabulate(lines, headers, "pipe", disable_numparse=True)


def defaults(results):
    lines = []
    for name, result in results.items():
        default, rows = result["default"], result["policies"]
        scores = [
            result["logger"],
            rows["clone"]["score"],
            rows["model"]["score"],
            rows["critic"]["score"],
            rows[default["candidate"]]["score"],
        ]
        said = [
            f"{default['candidate']}, {default['verdict']}",
            f"{default['gain']:+.3g}",
            f"{scores[-1] - scores[0]:+.3g}",
        ]
        lines.append([name, CASES[name].steps or "default", *(f"{score:.4g}" for score in scores), *said])
    headers = [
        "Log",
        "`--steps`",
        "Logger",
        "Clone",
        "Model",
        "Critic",
        "**Published**",
        "Choice",
        "Gain as said",
        "True gain",
    ]
    return tabulate(lines, headers, "pipe", disable_numparse=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        public, work, *names = sys.argv[1:]
        for name in names or CASES:
            result = measure(name, Path(public), Path(work))
            with RESULTS.open("a") as file:
                print(json.dumps(result, default=float), file=file)
    print(verdicts(read()), defaults(read()), sep="\n\n")
