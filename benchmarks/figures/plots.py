"""Draw the EDT paper's figures, and an overview of the scores, from studies' output folders.

    python benchmarks/figures/plots.py STUDY_FOLDER... OUT [--only scores expectile search_step histories]

The scores and the two ablations (Figures 6 and 8) need only results.jsonl. The history lengths (Figures 7, 9
and 10) come from about 2,000 new steps of each EDT run.
"""

import argparse
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import stitchrl
from stitchrl.reporting.decisions import EPISODES, in_simulator
from stitchrl.studies.results import read_results

METHODS = ["S4RL", "TS+BC", "QDT", "IQL", "DT", "EDT", "QEDT"]
COLUMNS = 4


def grouped(lines, key):
    groups = defaultdict(list)
    for line in lines:
        groups[key(line)].append(line)
    return groups


def panels(lines, xlabel, ylabel, size):
    """A figure, and a panel and its lines for each log."""
    logs = grouped(lines, lambda line: line.log)
    columns, rows = min(len(logs), COLUMNS), -(-len(logs) // COLUMNS)
    figure, pairs = Figure((size[0] * columns, size[1] * rows), layout="constrained"), []
    for place, (log, own) in enumerate(logs.items(), 1):
        axes = figure.add_subplot(rows, columns, place, title=log, xlabel=xlabel)
        axes.set_ylabel(ylabel if (place - 1) % columns == 0 else "")
        axes.spines[["top", "right"]].set_visible(False)
        pairs.append((axes, own))
    return figure, pairs


def bars(lines, key, xlabel, size, order=None):
    """A bar for each value of `key`, and a dot for each seed."""
    figure, pairs = panels(lines, xlabel, "Normalised score", size)
    for axes, own in pairs:
        groups = grouped(own, key)
        values = sorted(groups, key=order)
        for place, value in enumerate(values):
            scores = [line.score for line in groups[value]]
            mean = axes.bar(place, np.mean(scores), 0.7, color="lightsteelblue")
            (dots,) = axes.plot([place] * len(scores), scores, "k.")
        axes.set_xticks(range(len(values)), list(map(str, values)), fontsize="small")
    figure.legend([mean, dots], ["Mean", "One seed"], loc="outside upper right", ncols=2, frameon=False)
    return figure


def scores(lines):
    """On the logs that have the most of the methods."""
    logs = grouped([line for line in lines if line.row in METHODS], lambda line: line.log).values()
    counts = [len({line.row for line in own}) for own in logs]
    lines = [line for own, count in zip(logs, counts, strict=True) if count == max(counts) for line in own]
    return lines and bars(lines, lambda line: line.row, "", (3.4, 2.9), METHODS.index)


def ablation(setting, xlabel, lines):
    def given(line):
        return line.settings | line.acting

    lines = [line for line in lines if line.algo == "edt" and given(line).keys() - {"steps"} == {setting}]
    return lines and bars(lines, lambda line: given(line)[setting], xlabel, (4.5, 3.2))


def length_counts(run):
    """How often each length, from 1 to the context, is chosen."""
    policy = stitchrl.load_policy(run)
    lengths = np.concatenate([trace["length"] for trace in in_simulator(policy, None, EPISODES)])
    return np.bincount(lengths, minlength=policy.actor.config.context + 1)[1:]


def histories(lines):
    """A curve for each length of training, over all seeds."""
    lines = [
        line for line in lines if line.algo == "edt" and (line.settings | line.acting).keys() <= {"steps"}
    ]
    if not lines:
        return None
    figure, pairs = panels(lines, "History length", "Share of steps", (3.2, 2.4))
    for axes, own in pairs:
        for updates, seeds in grouped(own, lambda line: line.updates).items():
            counts = sum(length_counts(line.run) for line in seeds)
            axes.plot(range(1, len(counts) + 1), counts / counts.sum(), ".-", label=f"{updates:,} updates")
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(frameon=False)
    return figure


FIGURES = {
    "scores": scores,
    "expectile": partial(ablation, "expectile", "Expectile level α"),
    "search_step": partial(ablation, "search_step", "Search step δ"),
    "histories": histories,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", type=Path, nargs="+")
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=list(FIGURES), default=list(FIGURES))
    args = parser.parse_args()

    lines = [
        line.model_copy(update={"run": str(study / line.run)})
        for study in args.studies
        for line in read_results(study)
        if line.status == "done" and not line.task
    ]
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        if figure := FIGURES[name](lines):
            figure.savefig(path := args.out / f"{args.studies[0].resolve().name}-{name}.png", dpi=100)
        print(path if figure else f"{name}: the studies have no finished runs for this figure.")


if __name__ == "__main__":
    main()
