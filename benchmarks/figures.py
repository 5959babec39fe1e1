"""Draw the EDT paper's figures from a study's output folder.

    python benchmarks/figures.py STUDY_FOLDER OUT [--only expectile search_step histories]

The two ablations (Figures 6 and 8) need only results.jsonl. The history lengths (Figures 7, 9 and 10) come from
new episodes of the study's EDT runs.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import stitchrl
from stitchrl.envs.make import open_envs, step_limit
from stitchrl.envs.play import play
from stitchrl.studies.results import read_results

ABLATIONS = {"expectile": "Expectile level α", "search_step": "Search step δ"}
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
        axes = figure.add_subplot(rows, columns, place, title=log, xlabel=xlabel, ylabel=ylabel)
        axes.spines[["top", "right"]].set_visible(False)
        pairs.append((axes, own))
    return figure, pairs


def ablation(lines, setting):
    if not (lines := [line for line in lines if (line.settings | line.acting).keys() == {setting}]):
        return None
    figure, pairs = panels(lines, ABLATIONS[setting], "Normalised score", (4.5, 3.2))
    for axes, own in pairs:
        values = dict(sorted(grouped(own, lambda line: (line.settings | line.acting)[setting]).items()))
        for place, seeds in enumerate(values.values()):
            scores = [line.score for line in seeds]
            mean = axes.bar(place, np.mean(scores), 0.6, color="lightsteelblue")
            (dots,) = axes.plot([place] * len(scores), scores, "k.")
        axes.set_xticks(range(len(values)), list(map(str, values)))
    figure.legend([mean, dots], ["Mean", "One seed"], loc="outside upper right", ncols=2, frameon=False)
    return figure


class Watcher:
    """Stands in for an agent, and keeps the history lengths that it chooses."""

    def __init__(self, agent):
        self.agent, self.keep, self.lengths = agent, agent.keep, []

    def act(self, *inputs, **named):
        actions = self.agent.act(*inputs, **named)
        self.lengths += self.agent.memory["length"].tolist()
        return actions


def length_counts(run, episodes, seed):
    """How often each length, from 1 to the context, is chosen."""
    policy = stitchrl.load_policy(run)
    watcher = Watcher(policy.start(episodes, seed))
    with open_envs(None, episodes, policy.task) as (_, envs):
        play(envs, watcher, range(seed * episodes, (seed + 1) * episodes), step_limit(envs))
    return np.bincount(watcher.lengths, minlength=policy.actor.config.context + 1)[1:]


def histories(lines, folder, episodes):
    """A curve for each length of training, over all seeds."""
    if not (lines := [line for line in lines if not line.acting and line.settings.keys() <= {"steps"}]):
        return None
    figure, pairs = panels(lines, "History length", "Share of steps", (3.2, 2.6))
    for axes, own in pairs:
        for updates, seeds in grouped(own, lambda line: line.updates).items():
            counts = sum(length_counts(folder / line.run, episodes, line.seed) for line in seeds)
            axes.plot(range(1, len(counts) + 1), counts / counts.sum(), ".-", label=f"{updates:,} updates")
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.axes[0].legend(frameon=False)
    return figure


def main():
    names = [*ABLATIONS, "histories"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--episodes", type=int, default=10, help="of each run, for the history lengths")
    args = parser.parse_args()

    lines = [line for line in read_results(args.study) if line.algo == "edt" and line.status == "done"]
    lines = [line for line in lines if not line.task]
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        figure = ablation(lines, name) if name in ABLATIONS else histories(lines, args.study, args.episodes)
        if figure:
            figure.savefig(path := args.out / f"{args.study.resolve().name}-{name}.png", dpi=130)
        print(path if figure else f"{name}: the study has no finished runs for this figure.")


if __name__ == "__main__":
    main()
