"""Rows that are no steps: a buffer's unwritten end, padding, and what was recorded after a task had ended."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.episodes import jumps
from stitchrl.data.episodes.boundaries import Flags, flags_of, recording_ends
from stitchrl.data.origin import Finding, count
from stitchrl.data.readers.rows import Rows
from stitchrl.spaces import Observations


def unfilled(rows: Rows, space: Observations) -> Flags:
    """Blank rows at the end of the log, or between an episode's flag and the end of its recording."""
    ends, blank = recording_ends(rows), (rows.rewards == 0) | np.isnan(rows.rewards)
    if "time" in rows.names or not blank[ends].any():
        return np.zeros_like(ends)
    for part in rows.actions.values():
        blank &= part.dtype.kind != "U" and ~np.nan_to_num(part.reshape(len(part), -1)).any(axis=1)
    seen = rows.observations.reshape(len(blank), -1)
    if any(column.categories for column in space.columns):
        seen = seen != [name.endswith("=0") for name in space.names]
    blank &= ~seen.any(axis=1) | (np.isnan(seen[:, 0]) & np.isnan(rows.rewards))

    first, last = _runs(blank, ends)
    flagged, lengths = np.any(flags_of(rows), axis=0), last - first + 1
    is_padding = ends[last] & (first > 0) & flagged[first - 1] & ~ends[first - 1]
    is_tail = (last == len(blank) - 1) & (first > 0) & (rows.last is None)
    # In a grid, a state, an action and a reward may all be 0 for a few steps.
    natural = lengths[~(is_padding | is_tail)].max(initial=0)
    chosen = (is_padding | is_tail) & (lengths > (2 * natural + 1 if natural else is_tail & ~is_padding))
    spare = np.zeros_like(blank)
    spare[blank] = np.repeat(chosen, lengths)
    if spare.any():
        message = f"Rows that hold only zeros or NaN are taken as unfilled, and left out: {count(spare.sum(), 'row')}."
        rows.findings.append(Finding("unfilled_rows", message, "note"))
    return spare


def after_the_end(rows: Rows) -> Flags:
    """Some logs flag every step at which the goal is held, and run on. The task ended at the first of them."""
    terminal, timeout, done = flags_of(rows)
    timeout = timeout if rows.terminals is None else timeout | (done & ~terminal)
    terminal = done & ~timeout if rows.terminals is None else terminal
    ends, nothing = recording_ends(rows) | timeout, np.zeros_like(terminal)
    inner = np.flatnonzero(terminal & ~ends)
    held = (terminal | done)[inner + 1]
    if not len(inner) or held.mean() <= 0.5:
        return nothing
    first, last = _runs(terminal, ends)
    entries = first[(first > 0) & ~ends[first - 1] & ~ends[first]]  # of runs that follow an ordinary step
    if 2 * len(entries) <= (~ends[first]).sum():
        return nothing
    if rows.last is None:  # then they may as well be episodes of one step
        rate = terminal[1:][~terminal[:-1]].mean()
        if held.sum() < 8 or held.mean() < 3 * rate or not jumps.runs_on(rows.observations, entries):
            return nothing
        last = last[~ends[last]]
        ends[last[jumps.step_sizes(rows.observations)[last] > 4] if ends[:-1].any() else last] = True
    before = np.cumsum(terminal) - terminal  # how many flags lie before each row
    spare: Flags = before > np.maximum.accumulate(before * np.roll(ends, 1))
    message = (
        "The terminal flag stays set while the recording runs on, so each episode ends at its first flag. "
        f"What follows is left out: {count(spare.sum(), 'row')}."
    )
    rows.findings.append(Finding("terminal_runs", message, "note"))
    return spare


def _runs(flags: Flags, ends: Flags) -> tuple[NDArray[Any], NDArray[Any]]:
    """The first and the last row of each run of flags within a recording."""
    runs_on = flags & np.roll(flags, -1) & ~ends
    return np.flatnonzero(flags & ~np.roll(runs_on, 1)), np.flatnonzero(flags & ~runs_on)
