from typing import Annotated

from cyclopts import Parameter

from stitchrl.cli.columns import Columns
from stitchrl.cli.options import JsonFlag, print_json
from stitchrl.console import show


def inspect(
    log: str,
    /,
    *more_logs: Annotated[str, Parameter(show=False)],
    env: str | None = None,
    json: JsonFlag = False,
    columns: Columns = Columns(),  # noqa: B008 (it is frozen)
) -> None:
    """Show what a log holds, and what is wrong with it.

    Args:
        log: A file, folder or glob, a Minari id, or a name such as d4rl:hopper-medium-v2. Several are joined.
        env: The Gymnasium environment that the log came from.
        json: Print one JSON object.
    """
    from stitchrl.data.audit import audit, summary

    result = audit.inspect(columns.load([log, *more_logs], env))
    if json:
        print_json(result.as_dict())
    else:
        show(summary.render(result))
