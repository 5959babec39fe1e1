"""The cases of `speed.py`. Each takes the command's options, and gives one row for each of its sides."""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import loading
import torch
from equal import equal_settings
from peak import peak, update_flops
from turns import BLOCKS, TIMED, take_turns

from stitchrl.catalogue import find
from stitchrl.device import has_bfloat16


class Size(NamedTuple):
    rows: int  # of the log
    batches: int  # times the usual batch
    episode: int  # steps, in evaluation


SIZES = {"small": Size(100_000, 1, 200), "large": Size(1_000_000, 4, 500)}
WIDE = {"hidden": (256, 256), "batch_size": 256}
DEEP = {"hidden": (256, 128, 64), "batch_size": 200}
TRANSFORMER = {"layers": 3, "width": 128, "heads": 1, "context": 20, "dropout": 0.1, "batch_size": 64}

GPU_MS = 1.5  # between our update and d3rlpy's


class Method(NamedTuple):
    algo: str
    discrete: bool
    settings: dict
    ms: float  # roughly our update on two cores. It only sets how many are made
    against: str | None = None
    plain_ms: float | None = None  # for a baseline too slow to make as many
    rows: int | None = None


def paired(algo, discrete, sizes, ms):
    return Method(algo, discrete, equal_settings(algo, discrete, **sizes), ms, "d3rlpy")


METHODS = {
    "iql": paired("iql", False, WIDE, 3.5),
    "td3bc": paired("td3bc", False, WIDE, 3),
    "rebrac": paired("rebrac", False, WIDE, 3.5),
    "cql": paired("cql", False, WIDE | {"samples": 10}, 35),
    "cql-discrete": paired("cql", True, WIDE, 1.5),
    "bc": paired("bc", False, WIDE, 1),
    "bc-discrete": paired("bc", True, WIDE, 1),
    "dqn": paired("dqn", True, DEEP, 1),
    "qrdqn": paired("qrdqn", True, DEEP, 2),
    "bcq": paired("bcq", True, DEEP, 2),
    "ensemble": paired("ensemble", True, DEEP, 15),
    "dt": paired("dt", False, TRANSFORMER, 60),
    "edt": Method("edt", False, TRANSFORMER, 60, "plain"),
    "aem": Method("aem", True, DEEP, 1.5, "plain", plain_ms=30),
    "rem": Method("rem", True, DEEP, 1.5),
    "iql-discrete": Method("iql", True, WIDE, 3.5),
    "s4rl": Method("s4rl", False, WIDE | {"samples": 10}, 40),
    "aac": Method("aac", False, WIDE, 5),
    # The earlier stages of these three are cut to one update. TS+BC's search is slow, so its log is short.
    "qdt": Method("qdt", False, TRANSFORMER | {"critic_steps": 1}, 60),
    "qedt": Method("qedt", False, TRANSFORMER | {"critic_steps": 1}, 60),
    "tsbc": Method("tsbc", False, WIDE | {"passes": 1, "model_steps": 1, "value_steps": 1}, 1, rows=10_000),
}
PLAIN_LOSSES = {"modes": 1, "caution": 0.0, "bounded": False}  # as the other side's
for _method in METHODS.values():
    _fields = find(_method.algo, "discrete" if _method.discrete else "continuous").settings.model_fields
    _method.settings.update({key: value for key, value in PLAIN_LOSSES.items() if key in _fields})


class Side(NamedTuple):
    name: str
    function: str  # in `speed_jobs`
    arguments: dict
    baseline: bool = False


def compare(options, unit, sides):
    sides = [side for side in sides if options.peer or side.name != "d3rlpy"]
    results = take_turns(
        [(options.peer if s.name == "d3rlpy" else sys.executable, s.function, s.arguments) for s in sides]
    )
    return [
        {"side": side.name, "baseline": side.baseline, "count": side.arguments.get("count", 1), "unit": unit}
        | result
        for side, result in zip(sides, results, strict=True)
    ]


def beside_d3rlpy(options, unit, job, arguments, **theirs):
    ours = Side("stitchrl", f"{job}_stitchrl", arguments)
    return compare(options, unit, [ours, Side("d3rlpy", f"{job}_d3rlpy", arguments | theirs, baseline=True)])


def steps_for(seconds, ms):
    """Whole blocks of an even length, since some phases run in every other update."""
    return 2 * BLOCKS * max(1, round(1000 * seconds / ms / TIMED / 2))


def training_job(method, options, seconds):
    size = SIZES[options.size]
    return {
        "algo": method.algo,
        "log": {"rows": method.rows or size.rows, "discrete": method.discrete},
        "settings": method.settings | {"batch_size": method.settings["batch_size"] * size.batches},
        "count": steps_for(seconds, GPU_MS if options.device == "cuda" else method.ms * size.batches),
        "device": options.device,
    }


def mixes_precision(job):
    kind = find(job["algo"], "discrete" if job["log"].get("discrete") else "continuous").settings
    field = kind.model_fields.get("mixed_precision")
    return bool(field and field.default and has_bfloat16(torch.device(job["device"])))


def with_shares(rows, job, precisions):
    """Add the share of the peak to the first rows, which are ours."""
    flops = update_flops(job["algo"], job["log"], job["settings"])
    for row, precision in zip(rows, precisions, strict=False):
        row |= {"flops": flops, "precision": precision, "peak_flops": peak(precision, job["device"])}
    return rows


def train(method, options):
    job = training_job(method, options, options.seconds)
    sides, precisions = [Side("stitchrl", "train_stitchrl", job)], ["float32"]
    if mixes_precision(job):
        exact = job | {"settings": job["settings"] | {"mixed_precision": False}}
        sides.append(Side("stitchrl, float32", "train_stitchrl", exact))
        precisions.insert(0, "bfloat16")
    if method.against:
        slow = method.plain_ms and {"count": steps_for(options.seconds, method.plain_ms)}
        sides.append(Side(method.against, f"train_{method.against}", job | (slow or {}), baseline=True))
    return with_shares(compare(options, "update", sides), job, precisions)


def flat(method, options):
    """A longer run, on the log and on one ten times as long."""
    job = training_job(method, options, 3 * options.seconds)
    sides = [
        Side(f"{rows:,} steps", "train_stitchrl", job | {"log": job["log"] | {"rows": rows}}, baseline)
        for rows, baseline in [(10 * job["log"]["rows"], False), (job["log"]["rows"], True)]
    ]
    rows = compare(options, "update", sides)
    for row in rows:
        first, *_, last = row["blocks_mb"]
        row["note"] = f"{first:,.0f} MB after the first timed block, {last:,.0f} MB after the last"
    return rows


def evaluate(options):
    length = SIZES[options.size].episode
    job = {"log": {"rows": 2000, "observations": 11, "actions": 3}, "settings": METHODS["dt"].settings}
    job |= {"count": options.episodes, "length": length}
    rows = beside_d3rlpy(
        options, "episode", "evaluate", job, count=min(options.peer_episodes, options.episodes)
    )
    for row in rows:
        row["note"] = f"{length} steps each"
        if row["count"] < options.episodes:
            row["note"] += "; it plays them one by one, so fewer give the same time for each"
    return rows


def export(algo, options):
    job = {"algo": algo, "log": {"rows": 2000}, "settings": METHODS[algo].settings}
    rows = beside_d3rlpy(options, "file", "export", job)
    rows[0]["note"] = "also plays the file, to check it"
    return rows


def load(kind, options):
    rows = SIZES[options.size].rows
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.csv" if kind == "csv" else "log.hdf5")
        if kind == "csv":
            loading.write_csv(path, 1, rows)
        else:
            loading.write_d4rl(path, rows)
        if kind == "minari":
            loading.write_minari(minari := Path(folder, "minari"), path)
            path = minari
        sides = {"stitchrl": (sys.executable, loading.OURS, "load(path)")}
        if options.peer and kind != "csv":
            work = loading.PEER_MINARI if kind == "minari" else loading.PEER_D4RL
            sides["d3rlpy"] = options.peer, loading.PEER, work
        for name, side in sides.items():
            began = time.perf_counter()
            seconds, _, most = loading.measure(*side, path, repeats=1)
            row = {
                "side": name,
                "baseline": name == "d3rlpy",
                "count": 1,
                "unit": "log",
                "ms": 1000 * seconds,
            }
            row |= {"process_seconds": time.perf_counter() - began, "peak_mb": most / 1e6}
            yield row | {"note": f"{rows:,} steps"}


def edt_action(options):
    count = steps_for(options.seconds, 1 if options.device == "cuda" else 15)
    return compare(
        options, "action", [Side("stitchrl", "act_stitchrl", {"count": count, "device": options.device})]
    )


def edt_paper(options):
    paper = find("edt", "continuous").resolve("paper", {})
    job = {
        "algo": "edt",
        "log": {"rows": SIZES["large"].rows},
        "count": paper.steps,
        "device": options.device,
    }
    job["settings"] = {"preset": "paper", "batch_size": paper.batch_size}
    rows = compare(options, "update", [Side("stitchrl", "train_stitchrl", job)])
    return with_shares(rows, job, ["bfloat16" if mixes_precision(job) else "float32"])


_ANYWHERE = {name: partial(train, method) for name, method in METHODS.items()}
_ANYWHERE |= {"edt-action": edt_action, "flat": partial(flat, METHODS["dqn"])}
CASES = {
    "cpu": _ANYWHERE
    | {"evaluate": evaluate}
    | {f"export-{algo}": partial(export, algo) for algo in ("iql", "dt")}
    | {f"load-{kind}": partial(load, kind) for kind in ("d4rl", "minari", "csv")},
    "cuda": _ANYWHERE | {"edt-paper": edt_paper},
}
