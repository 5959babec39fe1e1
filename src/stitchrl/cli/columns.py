"""The options that say how a log is read."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated

from cyclopts import Group, Parameter

from stitchrl.data.options import BadRows

if TYPE_CHECKING:
    from stitchrl.data.dataset import Dataset


@Parameter(name="*", group=Group("Reading the log"))
@dataclass(frozen=True, kw_only=True)
class Columns:
    episode: str | None = None
    """The column, or columns, that tell episodes apart. Usual names need no option; '' means none."""
    time: str | None = None
    """The column that orders an episode's rows: numbers or timestamps. Or two, as in Date,Time."""
    observations: str | None = None
    """The columns that the policy sees, as in gap,speed or 'lidar_*'. By default, all with no other role."""
    next_observations: str | None = None
    """Their values after the action, in the same order."""
    actions: str | None = None
    """The columns that the policy chooses."""
    reward: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    """A column, or a SQL expression such as '-abs(gap - 30)'."""
    terminal: str | None = None
    """The flag for the task's own endings."""
    timeout: str | None = None
    """The flag for episodes that were only cut off."""
    done: str | None = None
    """One flag for both."""
    action_masks: str | None = None
    """The column, or Minari info, that says which actions were allowed."""
    categorical: str | None = None
    """Observations that are codes rather than amounts."""
    discrete: Annotated[bool | None, Parameter(negative="--continuous")] = None
    """Whether the actions are choices or amounts, in place of the guess."""
    rescale_actions: Annotated[bool, Parameter(negative="")] = False
    """Map actions that were logged from -1 to 1 onto the range of --env."""
    time_limit: int | None = None
    """The length at which a lone flag means a time limit."""
    final_rows: bool | None = None
    """Whether the row after each flag is the finished episode's final observation."""
    bad_rows: BadRows = "refuse"
    """What an empty, NaN or absurd value does: refuse the log, drop its episode, or split it."""
    allow: Annotated[tuple[str, ...], Parameter(negative="", show_default=False)] = ()
    """A kind of finding that shall not stop training, such as extreme_value."""
    decimal: str | None = None
    """The decimal mark, '.' or ','. The other one may then group thousands."""
    time_format: str | None = None
    """The format of timestamps, such as '%d/%m/%Y %H:%M'."""
    encoding: str | None = None
    """The encoding of text files that are not UTF-8, UTF-16 or cp1252."""
    sheet: str | None = None
    """The sheet of a workbook."""
    pivot: str | None = None
    """The columns of the tags and of the values, in a table with a row for each sample."""
    resample: str | None = None
    """Put the samples on a grid, such as 5m, each column with its last value up to then."""
    cut: str | None = None
    """Cut a record at its outages and into days or shifts: outages, 1d or 8h@06:00."""
    one_step: bool | None = None
    """Whether each row is a decision of its own, with nothing after it."""

    def load(self, logs: Sequence[str], env: str | None) -> Dataset:
        from stitchrl.data.load import load

        return load(list(logs), env=env, **asdict(self))
