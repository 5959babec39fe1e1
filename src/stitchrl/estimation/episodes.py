"""Which log, and which of its episodes, runs are judged on."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter1d, minimum_filter1d

from stitchrl.data.dataset import Dataset
from stitchrl.data.load import load
from stitchrl.data.options import COLUMN_OPTIONS
from stitchrl.errors import StitchError, UnusedOption
from stitchrl.estimation.candidates import Candidate
from stitchrl.models.trips import FEWEST_TRIPS, Trips, is_record, runs_of, stretch_for
from stitchrl.policy.translation import Translation
from stitchrl.runs.holdout import hold_out
from stitchrl.runs.logs import LogRecord, LogSource
from stitchrl.runs.marks import SPACING, marked_steps, marks_of
from stitchrl.training.replay import Replay

BRIDGED = 2 * SPACING + 1  # steps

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
        except UnusedOption:  # a format without columns, to which the run's other options still apply
            kept = {key: value for key, value in source.options.items() if key not in COLUMN_OPTIONS}
            return LogSource(options=kept).load(data, **changes)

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


def seen_steps(run: Candidate, data: Dataset, translation: Translation) -> NDArray[np.bool_]:
    """The steps [N] that the policy was trained on, or all of them, if that cannot be told."""
    marks, record = run.policy.origin.episode_marks, run.log
    if marks is None and record:  # an earlier release's run knows only its whole log, and the share held out
        with suppress(StitchError):
            own = data if data.fingerprint == record.fingerprint else open_log({"": record})
            if own.task.observations == run.policy.task.observations:
                marks = marks_of(own, hold_out(own, record.holdout, by_time=False)[1])
    if marks is None:
        return np.ones(data.steps, bool)
    seen = marked_steps(marks, data, translation.observations(data.observations))
    if data.continuing or data.episodes < FEWEST_TRIPS:
        # A new cut spoils the marks that span it, so short runs between seen steps are seen too.
        return minimum_filter1d(maximum_filter1d(seen, BRIDGED, mode="constant"), BRIDGED) | seen
    return np.repeat(np.logical_or.reduceat(seen, data.offsets[:-1]), data.lengths)


def choose_trips(
    data: Dataset, replay: Replay, seen: Iterable[NDArray[np.bool_]], members: int, stretch: int | None
) -> tuple[Trips, int | None]:
    """Those that no policy has seen, leaving aside any policy that would leave too few. -> them, and the stretch."""

    def trips_in(steps: NDArray[np.bool_]) -> tuple[Trips, int | None]:
        usable = torch.from_numpy(np.insert(steps, data.offsets[1:], False))
        lengths = runs_of(usable)[1].numpy()
        length = stretch
        if not stretch and len(lengths) and is_record(data.terminated, data.continuing, data.episodes):
            length = stretch_for(lengths)
        count = len(Trips.of(replay, members, usable, length).first)
        return Trips.of(replay, max(1, min(members, count)), usable, length), length

    unseen = np.ones(data.steps, bool)
    for own in sorted(seen, key=np.sum):
        with torch.random.fork_rng(devices=[]):  # so that the folds do not depend on the number of policies
            if len(trips_in(unseen & ~own)[0].first) >= FEWEST_TRIPS:
                unseen &= ~own
    return trips_in(unseen)
