"""A bank of policies whose true gains are known, to test `estimate` against.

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
    critic_steps: int | None = 600  # None for its default
    model_steps: int | None = 100
    stretch: int | None = None  # forces a verdict on a log that has too few episodes for one


def robot(name, env):
    return lambda data: Gym(env, data / f"locomotion/{name}-medium-replay.hdf5", trials=12)


CASES = {
    "plant": Case(lambda data: Plant(), model_steps=None),
    "treatment": Case(lambda data: Treatment(), critic_steps=6000, model_steps=None),
    "dmsd": Case(neorl2.DMSD, model_steps=None),
    "hopper": Case(robot("hopper", "Hopper-v4"), critic_steps=None),
    "obstacle": Case(lambda data: Obstacle()),
    "exact-rule": Case(lambda data: traps.ExactRule()),
    "wear": Case(lambda data: traps.Wear()),
    "hidden-cause": Case(lambda data: traps.HiddenCause(), critic_steps=2000),
    "reactor": Case(lambda data: traps.Reactor()),
    "safety-cheetah": Case(neorl2.SafetyHalfCheetah, True, stretch=200),
    "sepsis": Case(Sepsis, True, 2000),
    "mountaincar": Case(lambda data: Gym("MountainCar-v0", data / "mountaincar/dqn-seed0.npz"), True, 20_000),
    "highway": Case(
        lambda data: Gym("highway-fast-v0", trials=12, policy=cautious_driver, noise=0.3, steps=2000),
        True,
        2000,
    ),
    "careless": Case(lambda data: Obstacle(careless=0.05), True),
    "walker2d": Case(robot("walker2d", "Walker2d-v4"), True, 1500),
}


def policies(data, folder, case):
    """The default `train`'s candidates, a clone that averages, and a tuning grid with its checkpoints."""
    critic = "aem" if data.task.actions.kind == "discrete" else "qedt"
    found, recipes = (
        {},
        dict(clone=("bc", 2000), model=("svg", case.model_steps), critic=(critic, case.critic_steps)),
    )
    for name, (algo, steps) in recipes.items():
        stitchrl.train(
            data, algo, steps=steps, holdout=0.2, out=found.setdefault(name, folder / name), quiet=True
        )
    train = partial(stitchrl.train, data, steps=1200, holdout=0.2, hidden=(64, 64), quiet=True)
    if data.task.actions.kind != "discrete":
        train("bc", modes=1, out=found.setdefault("average", folder / "average"))
    for weight in 0.3, 3, 30:
        run, grid = folder / f"grid-{weight}", dict(algo="aac", value_weight=weight)
        if data.task.actions.kind == "discrete":
            grid = dict(algo="cql", alpha=1 / weight, target_period=20)
        train(out=run, **grid)
        found |= {f"{run.name}-{index}": path for index, path in enumerate([*snapshots(run)[:2], run])}
    return found


def measure(name, public, work):
    case = CASES[name]
    task = case.task(public)
    data = task.log()
    found = policies(data, work / name, case)
    runs, start = candidates(found), time.process_time()
    hearing = Hearing(runs, data, EstimateSettings(stretch=case.stretch), 0, True)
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
    baseline = BASELINE.dump_python(hearing.witnesses.baseline, mode="json")
    return dict(
        case=name,
        steps=data.steps,
        logger=logger.mean(),
        seconds=round(fitting, 1),
        baseline=baseline,
        policies=rows,
    )


def outcomes(result):
    """For each policy, what was said of it alone beside what is true."""
    baseline = BASELINE.validate_python(result["baseline"])
    for run, row in result["policies"].items():
        heard, true, error = TESTIMONY.validate_python(row["heard"]), row["gain"], 2 * row["error"]
        said = judge(heard, baseline, unseen=True)
        yield dict(
            run=run,
            true=true,
            said=said,
            among_many=judge(heard, baseline, True, allowance(len(result["policies"]))),
            harm=said.verdict == "better" and true < -HARM * baseline.spread,
            wrong=(said.verdict == "better" and true < 0) or (said.verdict == "worse" and true > 0),
            clear=true > max(CLEAR * baseline.spread, error),
            covered=said.interval and said.interval[0] <= true <= said.interval[1],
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
        count(lambda row: row["covered"], [row for row in rows if row["said"].interval]),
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
        "Intervals that hold",
        "Regret",
    ]
    return tabulate(lines, headers, "pipe", disable_numparse=True)


def choices(results):
    """What the default `train` would publish, of its three kinds of candidate."""
    lines = []
    for name, result in results.items():
        baseline, rows = BASELINE.validate_python(result["baseline"]), result["policies"]
        said = {
            run: judge(TESTIMONY.validate_python(rows[run]["heard"]), baseline, True, allowance(3))
            for run in ("clone", "model", "critic")
        }
        better = [run for run in said if said[run].verdict == "better"]
        better = [] if CASES[name].stretch else better  # by default, such a log has no verdict
        chosen = max(better, key=lambda run: said[run].gain.value, default="clone")
        scores = [f"{score:.4g}" for score in [result["logger"], *(rows[run]["score"] for run in said)]]
        lines.append(
            [name, *scores, chosen, f"{said[chosen].gain.value:+.3g}", f"{rows[chosen]['gain']:+.3g}"]
        )
    headers = ["Log", "Logger", "Clone", "Model", "Critic", "Published", "Its gain, as said", "True gain"]
    return tabulate(lines, headers, "pipe", disable_numparse=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        public, work, *names = sys.argv[1:]
        for name in names or CASES:
            result = measure(name, Path(public), Path(work))
            with RESULTS.open("a") as file:
                print(json.dumps(result, default=float), file=file)
    print(verdicts(read()), choices(read()), sep="\n\n")
