"""Where episodes end, and why."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.origin import Finding, count
from stitchrl.data.readers.rows import Rows

type Flags = NDArray[np.bool_]


@dataclass
class Boundaries:
    last: Flags  # [N]: the row ends an episode
    terminal: Flags  # [N]: and the task too
    sequential: bool = True


def flags_of(rows: Rows) -> list[Flags]:
    """The terminals, time-outs and dones."""
    never = np.zeros(len(rows.rewards), dtype=bool)
    return [never if flags is None else flags for flags in (rows.terminals, rows.timeouts, rows.dones)]


def recording_ends(rows: Rows) -> Flags:
    """Where an episode ends, whatever its flags say."""
    ends = np.zeros(len(rows.rewards), dtype=bool) if rows.last is None else rows.last.copy()
    if rows.starts is not None:
        ends[:-1] |= rows.starts[1:]
    ends[-1] = True
    return ends


def read_limit_as_timeout(rows: Rows) -> None:
    """SCOPE-RL, which is known by its `pscore`, flags every ending as `done` and the time limit as `terminal`."""
    if rows.names.get("action_probs") != "pscore" or rows.timeouts is not None or rows.dones is None:
        return
    limit = flags_of(rows)[0]
    if (
        limit.any()
        and not np.ptp(lengths_of(limit))
        and rows.dones[limit].all()
        and not _has_outcome(rows, limit, limit)
    ):
        rows.terminals, rows.timeouts = None, limit
        message = "'terminal' is read as a time limit, as in SCOPE-RL. --terminal overrules that."
        rows.findings.append(Finding("time_limits", message, "note"))


def find(rows: Rows, time_limit: int | None) -> Boundaries:
    """An episode ends where the log says so, and where the next observation is not the next row's."""
    terminal, timeout, done = flags_of(rows)
    flagged = terminal | timeout | done
    last = flagged | recording_ends(rows)
    if rows.terminals is None:
        terminal = done & ~timeout

    if rows.next_observations is not None:
        these, those = rows.next_observations[:-1], rows.observations[1:]
        breaks = _differ(these, those, 0) & ~last[:-1]
        if breaks.any() and these.ndim == 2:
            breaks &= _differ(these, those, np.maximum(_rounding(these), _rounding(those)))
        if breaks.sum() > (~last).sum() / 2:
            message = "The rows are not in the order of time, so each is read as one transition on its own."
            if rows.terminals is None and rows.timeouts is None and done.any():
                message += (
                    " Time limits cannot be told from terminals then, so every done flag is a terminal."
                )
            rows.findings.append(Finding("shuffled", message, "note"))
            return Boundaries(np.ones_like(last), terminal, sequential=False)
        if breaks.any():
            message = (
                "Where the next observation is not the next row's, an episode ends without a flag: "
                f"{count(breaks.sum(), 'time')}."
            )
            rows.findings.append(Finding("unflagged_ends", message, "note"))
        last[:-1] |= breaks
    elif time_limit and all(marks is None for marks in (rows.last, rows.starts, rows.timeouts, rows.dones)):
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


def _differ(these: NDArray[Any], those: NDArray[Any], rounding: Any) -> Flags:
    """[N, ...], [N, ...] -> [N]: by more than float32's precision, and than each column's `rounding`."""
    differ, width = np.zeros(len(these), dtype=bool), max(these[:1].size, 1)
    rows, rounding = (
        1 + (1 << 18) // width,
        np.broadcast_to(rounding, width),
    )  # at a time, to stay in the cache
    for start in range(0, len(these), rows):
        this, that = these[start : start + rows].ravel(), those[start : start + rows].ravel()
        unequal = np.flatnonzero(this != that)
        close = np.isclose(this[unequal], that[unequal], atol=rounding[unequal % width])
        differ[start + unequal[~close] // width] = True
    return differ


def _rounding(values: NDArray[Any]) -> NDArray[Any]:
    """[N, D] -> [D]: how far each column may be off, if it was cut to some decimals or digits, or to float16."""
    sample = np.nan_to_num(values[:: 1 + len(values) // 1000].astype(np.float64), posinf=0, neginf=0)
    size, spread, error = np.abs(sample), np.ptp(sample, axis=0), np.zeros(values.shape[1])
    decades = 10 ** np.floor(np.log10(size, out=np.zeros_like(size), where=size > 0))
    units = [np.full_like(size, 10.0**-places) for places in range(6)] + [
        decades / 10**digits for digits in (2, 3, 4)
    ]
    for unit in (*units, np.spacing(size.clip(max=6e4).astype(np.float16)).astype(np.float64)):
        fits = (np.abs(sample - np.round(sample / unit) * unit) <= 1e-7 * size).all(axis=0)
        # One side may have been cut off, not rounded. But among few values, a whole unit is a real step.
        largest = unit.max(axis=0)
        error = np.maximum(
            error, fits * largest * np.where((spread > 100 * largest) & (largest < 1), 1.01, 0.51)
        )
    return error


def _has_outcome(rows: Rows, last: Flags, ends: Any) -> bool:
    """Whether the reward leaps at these `ends`, as where the last row says how the episode turned out."""
    with np.errstate(invalid="ignore"):
        leaps = np.nan_to_num(np.abs(np.diff(rows.rewards.astype(np.float64), prepend=np.nan)), posinf=0)
    inner = ~last & ~np.roll(last, 1)
    return bool(inner.any() and leaps[ends].mean() > 4 * leaps[inner].mean())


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
    if at_longest.any() and _has_outcome(rows, last, ends[at_longest]):  # a time limit would lose it
        at_longest[:] = False
    # Endings pile up at a limit, whereas natural ones thin out towards the longest.
    common = longest > 1 and at_longest.sum() > max(1, 2 * int((lengths == longest - 1).sum()))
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
            f"--time-limit {longest}."
        )
        rows.findings.append(Finding("possible_time_limits", message))
    timed_out = np.zeros_like(last)
    timed_out[ends[limited]] = True
    return timed_out
