from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from stitchrl.cli.columns import Columns
from stitchrl.cli.options import Assignments, Flag, JsonFlag, keywords, print_json
from stitchrl.console import show

RunList = Annotated[list[str], Parameter(name="RUN", negative=())]
LogList = Annotated[list[str] | None, Parameter(negative=(), consume_multiple=False)]


def estimate(
    runs: RunList,
    /,
    *,
    data: LogList = None,
    discount: float | None = None,
    checkpoints: Flag = False,
    task: str | None = None,
    env: str | None = None,
    seed: int = 0,
    settings: Assignments = (),
    json: JsonFlag = False,
    columns: Columns | None = None,
) -> None:
    """Say from a log alone whether policies beat the one that wrote it, and rank them.

    Args:
        runs: Runs' folders, or policy files.
        data: The log to judge on, read as the first run's was. May be repeated. By default, the runs' own.
        discount: What a reward loses for each step that it lies ahead. By default, nothing.
        checkpoints: Also rank the earlier policies that each run kept.
        task: The task to judge, of a multi-task run.
        env: The Gymnasium id that the log came from, where reading it needs that.
        seed: Equal seeds give equal estimates.
        settings: A setting of the estimator as KEY=VALUE, such as members=10. May be repeated.
        json: Print one JSON object.
    """
    from stitchrl.estimation.episodes import open_log
    from stitchrl.estimation.estimate import estimate
    from stitchrl.runs.logs import LogRecord

    chosen = keywords(settings, estimate)
    if discount is not None:
        chosen["discount"] = discount
    log = None
    if columns or env:
        logs = {run: LogRecord.beside(run, task) for run in runs}
        log = open_log(logs, data, env=env, **asdict(columns or Columns()))
    result = estimate(runs, log or data, checkpoints=checkpoints, task=task, seed=seed, **chosen)
    if json:
        print_json(result.as_dict())
    else:
        show(result)
