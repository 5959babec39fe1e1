"""Where episodes end, and why."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.origin import Finding, count
from stitchrl.data.rows import Rows

Flags = NDArray[np.bool_]


@dataclass
class Boundaries:
    last: Flags  # [N]: the row ends an episode
    terminal: Flags  # [N]: and the task too
    sequential: bool = True


def find(rows: Rows, time_limit: int | None) -> Boundaries:
    """Episodes end where the log names a new one, at every flag, and where the next observation is not the next row's."""
    never = np.zeros(len(rows.rewards), dtype=bool)
    terminal, timeout, done = (never if f is None else f for f in (rows.terminals, rows.timeouts, rows.dones))
    flagged = terminal | timeout | done
    last = flagged.copy() if rows.last is None else flagged | rows.last
    last[-1] = True
    if rows.last is not None:
        _note_early_flags(rows, flagged & ~rows.last)
    if rows.terminals is None:
        terminal = done & ~timeout

    if rows.next_observations is not None:
        breaks = _differ(rows.next_observations[:-1], rows.observations[1:]) & ~last[:-1]
        if breaks.sum() > (~last).sum() / 2:
            message = "The rows are not in the order of time, so each is read as one transition on its own."
            rows.findings.append(Finding("shuffled", message, "note"))
            return Boundaries(~never, terminal, sequential=False)
        if breaks.any():
            message = f"{count(breaks.sum(), 'episode')} end without a flag, where the next observation is not the next row's."
            rows.findings.append(Finding("unflagged_ends", message, "note"))
        last[:-1] |= breaks
    elif time_limit and rows.last is None and rows.timeouts is None and rows.dones is None:
        _cut_at_limit(rows, last, time_limit)

    if not flagged.any():
        message = "No row is flagged as an ending, so all episodes are taken as truncated."
        rows.findings.append(Finding("no_flags", message, "note"))
    elif rows.timeouts is None and (rows.terminals is None or rows.dones is None):
        terminal = terminal & ~_time_limits(rows, last, terminal, time_limit)
    return Boundaries(last, terminal)


def step_sizes(observations: NDArray[Any], rows: NDArray[Any]) -> NDArray[np.float64]:
    """How far each of `rows` is from the row after it, where an ordinary step is about 1."""

    def changes(at: NDArray[Any]) -> NDArray[np.float64]:
        flat = observations.reshape(len(observations), -1)
        flat = flat[:, :: 1 + flat.shape[1] // 512]  # some of an image's pixels are enough
        return np.nan_to_num(np.abs(flat[at + 1].astype(np.float64) - flat[at]), posinf=0)

    sample = changes(np.random.default_rng(0).integers(len(observations) - 1, size=4096))
    # The upper quartile ignores resets. The mean serves columns that seldom change.
    scale = np.maximum(np.quantile(sample, 0.75, axis=0), sample.mean(axis=0) / 4)
    scale[scale == 0] = np.inf
    ordinary = np.quantile((sample / scale).mean(axis=1), 0.75)
    return (changes(rows) / scale).mean(axis=1) / (ordinary or np.inf)


def has_final_rows(observations: NDArray[Any], last: Flags) -> bool:
    """Whether the row after each flag continues the finished episode, and the reset comes one row later."""
    flags = np.flatnonzero(last[:-2] & ~last[1:-1])[:2000]
    if len(flags) < 3:
        return False
    at_flag, after = step_sizes(observations, np.concatenate([flags, flags + 1])).reshape(2, -1)
    return bool(np.median(at_flag) < 2 and np.median(after) > 3 and np.mean(after > 2 * at_flag) > 0.8)


def lengths_of(last: Flags) -> NDArray[np.int64]:
    return np.diff(np.flatnonzero(last), prepend=-1)


def _differ(these: NDArray[Any], those: NDArray[Any]) -> Flags:
    differ = np.zeros(len(these), dtype=bool)
    differ[np.flatnonzero(these != those) // max(these[:1].size, 1)] = True
    return differ


def _note_early_flags(rows: Rows, early: Flags) -> None:
    if early.any():
        places = "; ".join(rows.places(row) for row in np.flatnonzero(early)[:3])
        message = (
            f"A terminal or time-out flag is set before the end of its episode in {count(early.sum(), 'row')} "
            f"({places}), so the flags disagree with the episode column. Mend the flags, or choose which "
            "to follow: --terminal '' or --timeout '' ignores a flag, and --episode '' the episode column."
        )
        rows.findings.append(Finding("flag_mid_episode", message, "error"))


def _cut_at_limit(rows: Rows, last: Flags, limit: int) -> None:
    lengths = lengths_of(last)
    ages = np.arange(1, len(last) + 1) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    if (cuts := (ages % limit == 0) & ~last).any():
        message = (
            f"The log marks no time limits, so {count(cuts.sum(), 'episode')} were cut at {limit} steps."
        )
        rows.findings.append(Finding("time_limits", message, "note"))
        last |= cuts


def _time_limits(rows: Rows, last: Flags, flag: Flags, limit: int | None) -> Flags:
    """The rows at which a log's only flag stands for a time limit."""
    ends, lengths = np.flatnonzero(last), lengths_of(last)
    longest = lengths.max()
    at_longest = (lengths == longest) & flag[ends]
    # Endings pile up at a limit, whereas natural ones thin out towards the longest.
    common = longest > 1 and at_longest.sum() > max(1, 2 * (lengths == longest - 1).sum())
    limited = (lengths == limit) & flag[ends]
    if common and not limited.any():
        if rows.terminals is None:
            limited = at_longest
        elif not at_longest.all():
            message = (
                f"{at_longest.sum():,} episodes are terminal at exactly {longest} steps, the longest length. "
                f"If that is a time limit, pass --time-limit {longest}."
            )
            rows.findings.append(Finding("possible_time_limits", message))
    if limited.any():
        message = f"{count(limited.sum(), 'flag')} at exactly {lengths[limited][0]} steps are read as time limits, not terminals."
        if rows.terminals is None and "dones" in rows.names:
            message += f" If the task truly ends there, pass --terminal {rows.names['dones']}."
        rows.findings.append(Finding("time_limits", message, "note"))
    timed_out = np.zeros_like(last)
    timed_out[ends[limited]] = True
    return timed_out
