"""Rewrite the docs' locomotion tables from the committed per-seed results.

    python benchmarks/figures/tables.py

A table stands under the line `<!-- generated: NAME -->`.
"""

import json
import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from stitchrl import study_table
from stitchrl.studies import formats
from stitchrl.studies.results import read_results

BENCHMARKS = Path(__file__).parents[1]
PAGE = BENCHMARKS.parent / "docs/locomotion.md"
BASELINES = ["QDT", "TS+BC", "S4RL", "IQL"]
LENGTHS = ["EDT", "EDT, history=10", "EDT, history=5"]
ABLATIONS = ["AAC, even_share=1", "AAC, value_weight=0", "AAC, focus=0", "AAC, backup_steps=1"]


def markdown(head, rows):
    return formats.markdown([head, *rows], []).rstrip().replace(" -", " −") + "\n"


def from_studies(names, rows=None, logs=None, first_seed=False):
    lines = [line for name in names for line in read_results(BENCHMARKS / "quality/studies/small" / name)]
    lines = [line for line in lines if line.log in (logs or [line.log]) and not (first_seed and line.seed)]
    head, *body = (cells[:-2] for cells in study_table(lines, rows=rows).text())  # less IQM and P(> baseline)
    for cells in body:
        cells.append(f"{fmean(line.train_seconds for line in lines if line.row == cells[0]):.0f}")
    head.append("Seconds")
    filled = [column for column in zip(head, *body, strict=True) if set(column[1:]) != {"–"}]
    head, *body = zip(*filled, strict=True)
    return markdown(head, body)


def race():
    methods = defaultdict(list)
    for line in (BENCHMARKS / "speed/results/race.jsonl").read_text().splitlines():
        methods[(run := json.loads(line))["algo"]].append(run)
    rows = []
    for algo, runs in methods.items():
        scores = [run["score"] for run in runs]
        means = [f"{fmean(run[key] for run in runs):,.0f}" for key in ("updates", "seconds")]
        name = "Our default" if algo == "default" else f"d3rlpy's {algo}"
        rows.append([name, *(f"{score:.1f}" for score in [*scores, fmean(scores)]), *means])
    logs = [run["log"].replace("medium-replay", "mr") for run in runs]
    return markdown(["Method", *logs, "Mean", "Updates", "Seconds"], rows)


TABLES = {
    "replay": lambda: from_studies(
        ["locomotion", "guided"],
        ["DT", "DT, target 60", "DT, expert target", *BASELINES, "EDT", "AAC", "QEDT"],
    ),
    "medium": lambda: from_studies(["medium"], ["DT", "DT, expert target", *BASELINES, *LENGTHS]),
    "lengths": lambda: from_studies(
        ["locomotion", "guided"], [*LENGTHS, "EDT, margin=0.2", "QEDT", "QEDT, history=10"]
    ),
    "ablations": lambda: from_studies(
        ["guided"], ["AAC", *ABLATIONS], ["walker2d-mr", "ant-mr"], first_seed=True
    ),
    "unseen": lambda: from_studies(["unseen"]),
    "race": race,
}


def regenerated(text):
    return re.sub(
        r"(<!-- generated: (\w+) -->\n\n)(?:\|.*\n)*", lambda found: found[1] + TABLES[found[2]](), text
    )


if __name__ == "__main__":
    PAGE.write_text(regenerated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
