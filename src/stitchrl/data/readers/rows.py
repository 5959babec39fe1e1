"""What a reader returns: a log's columns as stored, before they are checked and cut into episodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.options import Names
from stitchrl.data.origin import Finding, Places
from stitchrl.errors import StitchError
from stitchrl.spaces import Environment, Labels, Observations, named_parts

FIELDS = {"reward": "rewards", "terminal": "terminals", "timeout": "timeouts", "done": "dones"}  # by role


@dataclass(kw_only=True)
class Rows:
    """N rows in the order of time. A row's flags are about the state after its action."""

    places: Places
    format: str = "arrays"
    observations: Any  # an array or named arrays, of N rows or with one more in each episode
    next_observations: Any = None
    actions: Any  # an array or named arrays
    rewards: Any
    terminals: Any = None
    timeouts: Any = None
    dones: Any = None  # terminals and time limits in one column
    not_done: Any = None
    last: NDArray[np.bool_] | None = None  # [N]: the ends of the episodes, where the log names its episodes
    starts: Any = None  # flags on the first rows of episodes
    # [N]: the rows that are followed by a final observation. By default, all the ends or none
    has_final: NDArray[np.bool_] | None = None
    action_masks: Any = None
    action_probs: Any = None
    action_log_probs: Any = None

    space: Observations | None = None  # set if the reader has encoded the observations itself
    categories: dict[str, Labels] = field(default_factory=dict)  # of the observations that are declared so
    categorical: Names = ()  # those whose categories are the values that occur
    action_names: tuple[str, ...] = ()  # of the columns of one array of actions
    first_action: int = 0  # the action that the masks' first column stands for
    discrete: bool | Mapping[str, bool] | None = None  # as the log declares, for all actions or each by name
    environment: Environment | None = None
    continuing: bool = False
    reward_expression: str | None = None

    missing: dict[str, NDArray[np.bool_]] = field(default_factory=dict)  # empty cells that hold a filler
    names: dict[str, str] = field(default_factory=dict)  # the log's own names for the fields above
    columns: dict[str, str] = field(default_factory=dict)  # how each of its columns was read
    other_rows: dict[str, int] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


def last_rows(lengths: Any) -> NDArray[np.bool_]:
    """Episode lengths [E] -> [N], true at each episode's last row."""
    ends = np.cumsum(lengths, dtype=np.int64)
    last = np.zeros(ends[-1] if len(ends) else 0, dtype=bool)
    last[ends[ends > 0] - 1] = True
    return last


def final_rows(lengths: Any, observed: Any) -> NDArray[np.bool_]:
    """Each episode's steps and observations, [E] -> [N], true at the end of those with one more observation."""
    return last_rows(lengths) & np.repeat(np.greater(observed, lengths), lengths)


def concatenate(pieces: Sequence[Any], what: str) -> Any:
    """Join the episodes of a column, which may be a Dict or Tuple of arrays."""
    parts = [
        named_parts(piece, tuples=True) if isinstance(piece, Mapping | tuple) else None for piece in pieces
    ]
    if parts and parts[0]:
        return {name: concatenate([(part or {}).get(name) for part in parts], what) for name in parts[0]}
    try:
        return np.concatenate(pieces)
    except ValueError as error:
        raise StitchError(f"The {what} differ in shape from one episode to another: {error}") from error
