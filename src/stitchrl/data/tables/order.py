"""Putting a table's rows into episodes, in the order of time."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stitchrl.data.origin import Finding, Places, count
from stitchrl.errors import StitchError

Flags = NDArray[np.bool_]


@dataclass
class Keys:
    """What tells where each of N rows belongs."""

    places: Places
    files: NDArray[Any]  # [N]
    episodes: pl.Series | None  # [N], categorical
    times: NDArray[Any] | None  # [N]
    flagged: Flags  # [N]
    has_next: bool  # the next observations will show whether an episode runs on in another file
    findings: list[Finding] = field(default_factory=list)


def arrange(keys: Keys) -> tuple[Any, Flags | None]:
    """An index that orders the rows, and then whether each ends an episode. None leaves that to the flags."""
    return _by_position(keys) if keys.episodes is None else _by_episode(keys, keys.episodes)


def _by_episode(keys: Keys, episodes: pl.Series) -> tuple[Any, Flags]:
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
        if _changes(episodes.to_physical().to_numpy()).sum() > other_episode.sum():  # they were interleaved
            keys.findings.append(Finding("reordered", message, "note"))
        elif keys.times is not None:
            keys.findings.append(
                Finding("reordered", f"{message} If their own order is right, pass --time ''.")
            )
    return order, np.append(other_episode, True)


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
    order: Any = slice(None)
    ends = _changes(keys.files)
    if keys.times is not None:
        back = (keys.times[1:] < keys.times[:-1]) & ~ends
        if back.sum() > 0.75 * (~ends).sum() and not keys.has_next:
            keys.findings.append(
                Finding("reordered", "The newest rows came first, so they were reversed.", "note")
            )
            order = np.lexsort((-np.arange(len(keys.files)), keys.files))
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


def _changes(values: NDArray[Any]) -> Flags:
    return values[1:] != values[:-1]
