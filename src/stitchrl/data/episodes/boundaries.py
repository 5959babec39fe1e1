"""Where episodes end, and why."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.origin import Finding, count
from stitchrl.data.readers.rows import Rows

Flags = NDArray[np.bool_]


@dataclass
class Boundaries:
    last: Flags  # [N]: the row ends an episode
    terminal: Flags  # [N]: and the task too
    sequential: bool = True


def find(rows: Rows, time_limit: int | None) -> Boundaries:
    """An episode ends where the log says so, and where the next observation is not the next row's."""
    never = np.zeros(len(rows.rewards), dtype=bool)
    terminal, timeout, done = (never if f is None else f for f in (rows.terminals, rows.timeouts, rows.dones))
    flagged = terminal | timeout | done
    last = flagged.copy() if rows.last is None else flagged | rows.last
    last[-1] = True
    if rows.terminals is None:
        terminal = done & ~timeout

    if rows.next_observations is not None:
        breaks = _differ(rows.next_observations[:-1], rows.observations[1:]) & ~last[:-1]
        if breaks.sum() > (~last).sum() / 2:
            message = "The rows are not in the order of time, so each is read as one transition on its own."
            if rows.terminals is None and rows.timeouts is None and done.any():
                message += (
                    " Time limits cannot be told from terminals then, so every done flag is a terminal."
                )
            rows.findings.append(Finding("shuffled", message, "note"))
            return Boundaries(~never, terminal, sequential=False)
        if breaks.any():
            message = (
                "Where the next observation is not the next row's, an episode ends without a flag: "
                f"{count(breaks.sum(), 'time')}."
            )
            rows.findings.append(Finding("unflagged_ends", message, "note"))
        last[:-1] |= breaks
    elif time_limit and rows.last is None and rows.timeouts is None and rows.dones is None:
        _cut_at_limit(rows, last, time_limit)

    if rows.last is not None:
        _note_early_flags(rows, flagged & ~rows.last)
    if not flagged.any():
        message = "No row is flagged as an ending, so all episodes are taken as truncated."
        rows.findings.append(Finding("no_flags", message, "note"))
    elif rows.timeouts is None and (rows.terminals is None or rows.dones is None):
        terminal = terminal & ~_time_limits(rows, last, terminal, time_limit)
    return Boundaries(last, terminal)


def lengths_of(last: Flags) -> NDArray[np.int64]:
    return np.diff(np.flatnonzero(last), prepend=-1)


def _differ(these: NDArray[Any], those: NDArray[Any]) -> Flags:
    """[N, ...], [N, ...] -> [N]: by more than rounding."""
    differ, width = np.zeros(len(these), dtype=bool), max(these[:1].size, 1)
    rows = 1 + (1 << 18) // width  # at a time, to stay in the cache
    for start in range(0, len(these), rows):
        this, that = these[start : start + rows].ravel(), those[start : start + rows].ravel()
        unequal = np.flatnonzero(this != that)
        differ[start + unequal[~np.isclose(this[unequal], that[unequal], atol=0)] // width] = True
    return differ


def _note_early_flags(rows: Rows, early: Flags) -> None:
    if early.any():
        places = rows.places(*np.flatnonzero(early)[:3])
        message = (
            f"{places}: a terminal or time-out flag is set before the end of its episode "
            f"({count(early.sum(), 'row')} in all), so the flags disagree with the episode column. Mend "
            "them, or choose which to follow: --terminal '' or --timeout '' ignores a flag, and --episode "
            "'' the episode column."
        )
        rows.findings.append(Finding("flag_mid_episode", message, "error"))


def _cut_at_limit(rows: Rows, last: Flags, limit: int) -> None:
    lengths = lengths_of(last)
    ages = np.arange(1, len(last) + 1) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    if (cuts := (ages % limit == 0) & ~last).any():
        message = (
            f"The log marks no time limits, so episodes are cut at {limit} steps: "
            f"{count(cuts.sum(), 'time')}."
        )
        rows.findings.append(Finding("time_limits", message, "note"))
        last |= cuts


def _time_limits(rows: Rows, last: Flags, flag: Flags, limit: int | None) -> Flags:
    """The rows at which a log's only flag stands for a time limit."""
    ends, lengths = np.flatnonzero(last), lengths_of(last)
    longest = lengths.max()
    at_longest, limited = (lengths == longest) & flag[ends], (lengths == limit) & flag[ends]
    # Endings pile up at a limit, whereas natural ones thin out towards the longest.
    common = longest > 1 and at_longest.sum() > max(1, 2 * (lengths == longest - 1).sum())
    if common and rows.terminals is None and not limited.any():
        limited = at_longest
    if limited.any():
        message = (
            f"A flag at exactly {lengths[limited][0]} steps is read as a time limit, not as a terminal: "
            f"{count(limited.sum(), 'episode')}."
        )
        if "dones" in rows.names and lengths[limited][0] != limit:
            message += f" If the task truly ends there, pass --terminal {rows.names['dones']}."
        rows.findings.append(Finding("time_limits", message, "note"))
    elif at_longest.any() and not limit and (longest % 100 == 0 or (common and not at_longest.all())):
        message = (
            f"The longest episodes are terminal at exactly {longest} steps. If that is a time limit, pass "
            f"--env or --time-limit {longest}."
        )
        rows.findings.append(Finding("possible_time_limits", message))
    timed_out = np.zeros_like(last)
    timed_out[ends[limited]] = True
    return timed_out
