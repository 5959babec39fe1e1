"""Putting a table's rows into episodes, in the order of time."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stitchrl.data.origin import Finding, Places, count
from stitchrl.data.tables import clock
from stitchrl.data.tables.clock import Flags
from stitchrl.data.tables.timestamps import Times
from stitchrl.errors import StitchError


@dataclass
class Keys:
    """What tells where each of N rows belongs."""

    places: Places
    files: NDArray[Any]  # [N]
    episodes: pl.Series | None  # [N], categorical
    clock: Times | None  # [N], as written
    flagged: Flags  # [N]
    has_next: bool  # the next observations will show whether an episode runs on in another file
    findings: list[Finding] = field(default_factory=list)
    times: NDArray[Any] | None = None  # [N]: the clock's, rising where it was put back
    takes_turns: bool = False  # the episodes' ids recur in one record, as those of shifts do


def arrange(keys: Keys) -> tuple[Any, Flags | None]:
    """An index that orders the rows, and then whether each ends an episode. None leaves that to the flags."""
    return _by_position(keys) if keys.episodes is None else _by_episode(keys, keys.episodes)


def _by_episode(keys: Keys, episodes: pl.Series) -> tuple[Any, Flags]:
    codes = episodes.to_physical().to_numpy()
    if keys.clock is not None:
        each_anew = keys.clock.kind != "timestamps" and keys.files[-1]
        keys.times = clock.unwind(
            keys.clock, codes + (keys.files.astype(np.int64) << 32) if each_anew else codes
        )
        if not keys.flagged.any() and (turns := _turns(keys.clock, codes)) is not None:
            keys.times, keys.takes_turns = turns, True
            return slice(None), np.append(_changes(codes), True)
    by_file = keys.times is None and not keys.has_next
    order, other_episode = _sort(keys, episodes, by_file)
    other_file = _changes(keys.files[order])
    if other_file.any() and not by_file:
        parted = keys.flagged[order][:-1]
        if keys.times is not None:
            gaps = np.diff(keys.times[order])
            if by_file := bool((other_file & ~other_episode & (gaps == 0)).any()):  # each file counts anew
                order, other_episode = _sort(keys, episodes, by_file)
            elif (~other_episode).any():
                parted = parted | (gaps > 2 * np.median(gaps[~other_episode]))
        if not by_file:
            other_episode |= other_file & parted
    if not isinstance(order, slice):
        how = "episode" if keys.times is None else "episode and time"
        message = f"The rows were put in order of {how}."
        if _changes(codes).sum() > other_episode.sum():  # they were interleaved
            keys.findings.append(Finding("reordered", message, "note"))
        elif keys.times is not None:
            keys.findings.append(
                Finding("reordered", f"{message} If their own order is right, pass --time ''.")
            )
    return order, np.append(other_episode, True)


def _turns(times: Times, codes: NDArray[Any]) -> NDArray[Any] | None:
    """The times, if they run on evenly while the ids come round again."""
    runs = codes[np.append(_changes(codes), True)]
    if times.kind == "numbers" or 3 * len(runs) > len(codes) or len(np.unique(runs)) > len(runs) / 2:
        return None
    gaps = np.diff(unwound := clock.unwind(times, None))
    return unwound if (gaps > 0).all() and clock.regular_gap(gaps) else None


def _sort(keys: Keys, episodes: pl.Series, by_file: bool) -> tuple[Any, Flags]:
    """The order, and [N - 1] whether the next row then has another episode. Ordered rows are not copied."""
    codes = episodes.to_physical().to_numpy()
    if by_file and keys.files[-1]:
        codes = codes + (keys.files.astype(np.int64) << 32)
    changes = _changes(codes)
    runs = codes[np.append(changes, True)]
    grouped = len(np.unique(runs)) == len(runs)
    if grouped and (keys.times is None or ((keys.times[1:] >= keys.times[:-1]) | changes).all()):
        return slice(None), changes
    names = episodes.cast(pl.String)
    by: list[Any] = [names.cast(pl.Float64, strict=False), names]
    by = [keys.files] * by_file + by + [keys.times] * (keys.times is not None)
    frame = pl.DataFrame({str(index): column for index, column in enumerate(by)})
    order = frame.with_row_index().sort(frame.columns, maintain_order=True)["index"].to_numpy()
    return order, _changes(codes[order])


def _by_position(keys: Keys) -> tuple[Any, Flags | None]:
    """Without an episode column, an episode ends with its file, at a flag, and where time starts again."""
    order = _files_by_time(keys)
    ends = _changes(keys.files[order])
    if keys.clock is not None:
        keys.times = keys.clock.values.copy()
        keys.times[order] = times = clock.unwind(keys.clock._replace(values=keys.times[order]), None)
        back = (times[1:] < times[:-1]) & ~ends
        if back.sum() > 0.75 * (~ends).sum() and not keys.has_next:
            keys.findings.append(
                Finding("reordered", "The newest rows came first, so they were reversed.", "note")
            )
            rows = np.arange(len(times))
            order = rows[order][np.lexsort((-rows, np.append(0, np.cumsum(ends))))]
        elif back.any() and _is_one_record(keys, times):
            keys.findings.append(Finding("reordered", "The rows were put in order of time.", "note"))
            return np.argsort(keys.times, kind="stable"), None
        times = keys.times[order]
        back = (times[1:] < times[:-1]) & ~ends & ~keys.flagged[order][:-1]
        if back.any():
            place = keys.places[order](back.argmax() + 1)
            message = f"The time goes back without a flag in {count(back.sum(), 'row')}, first at {place}."
            if back.sum() > max(1, len(back) / 3) and not keys.has_next:
                raise StitchError(f"{message} Name the episodes' column with --episode, or sort the rows.")
            keys.findings.append(Finding("unflagged_ends", f"{message} A new episode starts there."))
        ends |= back
    return order, np.append(ends, True) | keys.flagged[order] if ends.any() else None


def _files_by_time(keys: Keys) -> Any:
    """Months and days are seldom named in their order."""
    if keys.clock is None or keys.clock.kind != "timestamps" or not keys.files[-1] or keys.flagged.any():
        return slice(None)
    starts = np.flatnonzero(np.append(True, _changes(keys.files)))
    first = np.minimum.reduceat(keys.clock.values, starts)
    if (np.diff(first) >= 0).all():
        return slice(None)
    return np.argsort(np.repeat(first, np.diff(starts, append=len(keys.files))), kind="stable")


def _is_one_record(keys: Keys, times: NDArray[Any]) -> bool:
    """Whether timestamps that are out of order fall on one even grid, as late rows do."""
    if keys.clock is None or keys.clock.kind != "timestamps" or keys.has_next or keys.flagged.any():
        return False
    gaps = np.diff(np.sort(times))
    usual, own = clock.regular_gap(gaps), clock.regular_gap(np.diff(times))
    return usual is not None and gaps.min() > usual / 2 and (own is None or own < 1.5 * usual)


def _changes(values: NDArray[Any]) -> Flags:
    return values[1:] != values[:-1]
