"""From runs to one page that can be sent to someone."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from stitchrl.errors import check_at_least
from stitchrl.estimation.candidates import Runs
from stitchrl.estimation.episodes import open_log
from stitchrl.estimation.settings import check_settings
from stitchrl.outputs import Output, marked
from stitchrl.reporting.measure import Comparison, ReportOptions
from stitchrl.reporting.notes import Notes
from stitchrl.reporting.page import render
from stitchrl.reporting.runs import ReportedRun, find_runs
from stitchrl.studies.table import StudyTable

REPORT = Output("a report", marked(b"<footer>Written by stitchrl "), (".html", ".htm"))


def report(
    runs: Runs,
    out: str | os.PathLike[str],
    *,
    data: Any = None,
    env: str | None = None,
    episodes: int = 100,
    estimate: bool = True,
    clip: bool | None = None,
    task: str | None = None,
    seed: int = 0,
    quiet: bool = False,
    **settings: Any,
) -> Path:
    """Write one self-contained HTML page, with the verdict first.

    Args:
        runs: Runs' folders, folders of runs, studies' files or folders, or policies: one, a list, or a dict by name.
        out: The file to write. It replaces an earlier report, and no other file.
        data: The log to judge every run on. By default, each run's own.
        env: A Gymnasium id. By default the one that a run remembers, if it is installed.
        episodes: How many each run plays in the simulator. 0 plays none.
        estimate: Whether to estimate from the log.
        clip: Whether to film the best run. By default, in a driving simulator.
        task: The one task of multi-task runs to cover.
        seed: Seeds the estimate and the episodes.
        quiet: Show no progress.
        settings: The estimator's settings, such as `discount`.
    """
    check_at_least(0, episodes=episodes, seed=seed)
    check_settings(settings)
    path, notes, tables = REPORT.check(out), Notes(), dict[str, StudyTable]()
    found = find_runs(runs, task, notes, tables)
    log = None if data is None else open_log({run.name: run.log for run in found}, data)
    by_log: dict[str | None, list[ReportedRun]] = defaultdict(list)
    for run in found:
        by_log[None if log else run.fingerprint or run.name].append(run)

    options = ReportOptions(log, env, episodes, estimate, clip, seed, quiet, settings)
    page = render([Comparison(group, options) for group in by_log.values()], notes, tables)
    REPORT.write(path, page.encode(errors="replace"))
    return path
