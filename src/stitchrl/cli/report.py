from dataclasses import asdict

from stitchrl.cli.columns import Columns
from stitchrl.cli.estimate import LogList, RunList
from stitchrl.cli.options import Assignments, keywords
from stitchrl.console import stderr


def report(
    runs: RunList,
    /,
    *,
    out: str,
    data: LogList = None,
    env: str | None = None,
    episodes: int = 100,
    estimate: bool = True,
    discount: float | None = None,
    clip: bool | None = None,
    task: str | None = None,
    seed: int = 0,
    settings: Assignments = (),
    columns: Columns | None = None,
) -> None:
    """Write one self-contained HTML page about runs, with the verdict first.

    Args:
        runs: Runs' folders, policy files, folders of runs, or studies' files or folders.
        out: The file to write.
        data: The log to judge every run on. May be repeated. By default, each run's own.
        env: A Gymnasium id. By default the one that a run remembers, if it is installed.
        episodes: How many each run plays in the simulator. 0 plays none.
        estimate: Whether to estimate from the log.
        discount: The estimate's. By default, 0.99.
        clip: Whether to film the best run. By default, in a driving simulator.
        task: The one task of multi-task runs to cover.
        seed: Seeds the estimate and the episodes.
        settings: A setting of the estimator as KEY=VALUE, such as members=10. May be repeated.
    """
    from stitchrl.estimation.episodes import open_log
    from stitchrl.reporting.report import report
    from stitchrl.runs.logs import LogRecord

    chosen = keywords(settings, report)
    if discount is not None:
        chosen["discount"] = discount
    log = (
        open_log({run: LogRecord.beside(run, task) for run in runs}, data, **asdict(columns))
        if columns
        else data
    )
    path = report(
        runs,
        out,
        data=log,
        env=env,
        episodes=episodes,
        estimate=estimate,
        clip=clip,
        task=task,
        seed=seed,
        **chosen,
    )
    stderr.print(f"The report is in {path}")
