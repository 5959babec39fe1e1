"""Opening a log, whatever its format."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from stitchrl.data.dataset import Dataset
from stitchrl.data.options import BadRows, Names, Options
from stitchrl.data.readers.formats import read_log
from stitchrl.spaces import Environment


def load(
    source: Any,
    *,
    env: str | Environment | None = None,
    episode: Names | None = None,
    time: Names | None = None,
    observations: Names | None = None,
    next_observations: Names | None = None,
    actions: Names | None = None,
    reward: str | Callable[[Any], Any] | None = None,
    terminal: str | None = None,
    timeout: str | None = None,
    done: str | None = None,
    action_masks: str | None = None,
    categorical: Names | None = None,
    discrete: bool | None = None,
    rescale_actions: bool = False,
    time_limit: int | None = None,
    final_rows: bool | None = None,
    bad_rows: BadRows = "refuse",
    allow: Names = (),
    decimal: str | None = None,
    time_format: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    pivot: Names | None = None,
    resample: str | None = None,
    cut: str | None = None,
    one_step: bool | None = None,
) -> Dataset:
    """Read a log. Columns with the usual names need no option, and "" says that there is no such column.

    Args:
        source: A file, folder or glob; a Minari id; a name such as "d4rl:hopper-medium-v2"; a pandas or
            Polars frame; a dict of arrays; a list of such dicts, one for each episode; or a list of logs.
        env: The Gymnasium environment that the log came from.
        episode: The column, or columns, that tell episodes apart.
        time: The column that orders an episode's rows: numbers or timestamps. Or a date and a time of day.
        observations: The columns that the policy sees. By default, all that have no other role.
        next_observations: Their values after the action, in the same order.
        actions: The columns that the policy chooses.
        reward: A column, a SQL expression such as "-abs(gap - 30)", or a function of the whole table.
        terminal: The flag for the task's own endings.
        timeout: The flag for episodes that were only cut off.
        done: One flag for both.
        action_masks: The column, or Minari info, that says which actions were allowed.
        categorical: Observations that are codes rather than amounts.
        discrete: Whether the actions are choices or amounts, in place of the guess.
        rescale_actions: Map actions that were logged from -1 to 1 onto the range of `env`.
        time_limit: The length at which a lone flag means a time limit.
        final_rows: Whether the row after each flag is the finished episode's final observation.
        bad_rows: What an empty, NaN or absurd value does: "refuse" the log, "drop" or "split" its episode.
        allow: Kinds of finding that shall not stop training, such as "extreme_value".
        decimal: The decimal mark, "." or ",". The other one may then group thousands.
        time_format: The format of timestamps, such as "%d/%m/%Y %H:%M".
        encoding: The encoding of text files that are not UTF-8, UTF-16 or cp1252.
        sheet: The sheet of a workbook.
        pivot: The columns of the tags and of the values, in a table with a row for each sample.
        resample: Put the samples on a grid, such as "5m", each column with its last value up to then.
        cut: Cut a record at its outages and into days or shifts: "outages", "1d" or "8h@06:00".
        one_step: Whether each row is a decision of its own, with nothing after it.
    """
    given = locals()
    return read_log(source, Options(**{option.name: given[option.name] for option in fields(Options)}))
