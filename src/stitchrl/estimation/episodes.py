"""Which log, and which of its episodes, runs are judged on."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stitchrl.data.dataset import Dataset
from stitchrl.data.load import load
from stitchrl.errors import StitchError, UnusedOption
from stitchrl.estimation.verdict import FEWEST_EPISODES
from stitchrl.runs.logs import LogRecord, LogSource, hold_out

HELD_OUT_EPISODES, HELD_OUT_STEPS = 30, 1000  # the fewest that are used alone
STRETCHES, SHORTEST_STRETCH, LONGEST_STRETCH = 30, 50, 1000

Logs = Mapping[str, LogRecord | None]  # what each run remembers


def open_log(logs: Logs, data: Any = None, **reading: Any) -> Dataset:
    """The runs' own log, or `data`. Files are read as the first run's were, but for the options in `reading`."""
    records = [record for record in logs.values() if record]
    source = records[0].source if records else LogSource()
    changes = LogSource.of([], reading).options
    if data is not None:
        names = data if isinstance(data, list) else [data]
        if not all(isinstance(name, str | os.PathLike) for name in names):
            return load(data, **reading)
        try:
            return source.load(data, **changes)
        except UnusedOption:  # a format that needs none of the run's options
            return load(data, **reading)

    for run, record in logs.items():
        if not (record and record.source.names):
            raise StitchError(f"{run} does not remember where its log is. Give the log with --data.")
    if len({record.fingerprint for record in records}) > 1:
        raise StitchError(
            "These runs were trained on different logs. Name one to compare them on, with --data."
        )
    try:
        found = source.load(**changes)
    except StitchError as error:
        raise StitchError(f"The run's log cannot be read again: {error} Give it with --data.") from error
    if found.fingerprint != records[0].fingerprint and not changes:
        raise StitchError(
            f"{source.names[0]} no longer gives the log that the run was trained on. To use it as it is now, "
            "give it with --data, and with any options that it needs."
        )
    return found


def unseen_part(data: Dataset, records: Sequence[LogRecord | None]) -> tuple[Dataset, list[str]]:
    """The episodes that every run held out, if they are enough, or else all. -> those, and what to tell the user."""
    shares = [record.holdout for record in records if record and record.fingerprint == data.fingerprint]
    if not shares:
        return data, []
    _, unseen = hold_out(data, min(shares) if all(records) else 0)  # one without a record may have seen any
    if unseen and unseen.episodes >= HELD_OUT_EPISODES and unseen.steps >= HELD_OUT_STEPS:
        return unseen, []
    mend = (
        f"The held-out ones are fewer than {HELD_OUT_EPISODES} episodes or {HELD_OUT_STEPS:,} steps."
        if unseen
        else "To avoid that, train every run with --holdout 0.2."
    )
    return data, [f"These episodes were also trained on, which can flatter a policy. {mend}"]


def in_stretches(data: Dataset) -> tuple[Dataset, list[str]]:
    """A few long recordings as many short ones, which can be resampled."""
    length = min(max(data.steps // STRETCHES, SHORTEST_STRETCH), LONGEST_STRETCH)
    if data.episodes >= FEWEST_EPISODES or data.lengths.max() < 4 * length:
        return data, []
    pieces = [
        np.arange(start, end, length) for start, end in zip(data.offsets, data.offsets[1:], strict=False)
    ]
    offsets = np.append(np.concatenate(pieces), data.steps)
    owners = np.repeat(np.arange(data.episodes), [len(piece) for piece in pieces])
    inner = offsets[1:] < data.offsets[owners + 1]
    following = data.observations[offsets[1:] % data.steps]
    cut = replace(
        data,
        offsets=offsets,
        terminated=data.terminated[owners] & ~inner,
        final_observations=np.where(inner[:, None], following, data.final_observations[owners]),
        has_final=data.has_final[owners] | inner,
        earlier_rewards=None,
    )
    return cut, [
        f"The log has few episodes, so each stretch of {length:,} steps counts as one, with its own start."
    ]
