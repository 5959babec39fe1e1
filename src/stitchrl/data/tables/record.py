"""One unbroken record, as a plant writes it: cut at its outages, and on request into days or shifts."""

from typing import Any

import numpy as np

from stitchrl.data.options import Options
from stitchrl.data.origin import Finding, count
from stitchrl.data.tables import clock, timestamps
from stitchrl.data.tables.clock import Flags
from stitchrl.data.tables.order import Keys
from stitchrl.errors import StitchError


def cut(keys: Keys, order: Any, last: Flags | None, options: Options) -> tuple[Flags | None, bool]:
    """The rows that end an episode, and whether the episodes are pieces of one record."""
    is_record = (keys.episodes is None or keys.takes_turns) and not (keys.flagged.any() or keys.has_next)
    is_record &= not (options.env or options.time_limit)
    if keys.times is None or keys.clock is None:
        if options.cut:
            raise StitchError(f"--cut needs a time, and {keys.places.name} has none. Name it with --time.")
        return last, is_record and last is None
    gaps = np.diff(keys.times[order])
    is_record &= bool((gaps >= 0).all())
    if not (is_record or options.cut or options.resample):
        return last, False

    ends = (keys.flagged[order] if last is None else last)[:-1].copy()
    if options.resample:
        outages = gaps > 1.5 * keys.clock.interval(options.resample, "resample")
    else:
        outages = clock.outages(gaps, np.ones_like(ends) if is_record else ~ends)
    # Files that lie apart in time are trips of their own.
    is_record &= not ends.any() or outages[ends].mean() <= 0.5
    if (outages := outages & ~ends).any():
        message = (
            f"The time skips ahead at {count(outages.sum(), 'row')}, first at "
            f"{keys.places[order](outages.argmax() + 1)}. A new episode starts there."
        )
        keys.findings.append(Finding("outages", message, "note"))
    ends |= outages
    if options.cut and options.cut != "outages":
        ends |= np.diff(_periods(keys.clock, keys.times, options.cut)[order]) != 0
    return np.append(ends, True) if ends.any() or last is not None else None, bool(is_record)


def _periods(shown: timestamps.Times, unwound: Any, text: str) -> Any:
    """The day or shift of each row, for such as "1d" or "8h@06:00", by the clock on the wall."""
    length, _, start = text.partition("@")
    hours, _, minutes = (start or "0").partition(":")
    if not (hours.isdecimal() and (minutes or "0").isdecimal() and len(start) < 6):
        raise StitchError(f"--cut must be such as 1d, 8h@06:00 or outages, not {text!r}.")
    minute = shown.interval("1m", "cut") if start else 0
    values = shown.values if shown.kind == "timestamps" else unwound
    return (values - (60 * int(hours) + int(minutes or 0)) * minute) // shown.interval(length, "cut")
