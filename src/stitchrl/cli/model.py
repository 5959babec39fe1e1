from typing import Annotated

from cyclopts import Parameter

from stitchrl.cli.columns import Columns
from stitchrl.cli.options import Assignments, JsonFlag, keywords, print_json
from stitchrl.console import show, stderr


def model(
    logs: Annotated[list[str], Parameter(name="LOG", negative=())],
    /,
    *,
    out: str,
    env: str | None = None,
    seed: int = 0,
    settings: Assignments = (),
    json: JsonFlag = False,
    columns: Columns | None = None,
) -> None:
    """Learn a world model from logs, and show how far ahead it can be trusted.

    Args:
        logs: Files, folders or names, as for `inspect`.
        out: The folder for the model and its plot. `evaluate --env` takes it.
        env: The Gymnasium id that the log came from, where reading it needs that.
        seed: Equal seeds give equal models.
        settings: KEY=VALUE, such as members=8 or hidden=128,128. May be repeated.
        json: Print one JSON object.
    """
    data = (columns or Columns()).load(logs, env)
    from stitchrl.models.world import (  # after the log has opened: PyTorch is slow to load
        PLOT_FILE,
        fit_model,
    )

    card = fit_model(data, out=out, seed=seed, **keywords(settings, fit_model)).card
    if json:
        print_json(card.as_dict())
    else:
        show(str(card))
        stderr.print(f"The model is in {out}, where {PLOT_FILE} sets its predictions beside the log.")
