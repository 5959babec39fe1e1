"""The policies that a user names, by folder, file or object."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from stitchrl.errors import StitchError
from stitchrl.policy.policy import Policy, load_policy
from stitchrl.runs.folder import snapshots, trained_in
from stitchrl.runs.logs import LogRecord

Run = Policy | str | os.PathLike[str]
Runs = Run | Sequence[Run] | Mapping[str, Run]


class Candidate(NamedTuple):
    policy: Policy
    log: LogRecord | None


def by_name(runs: Runs) -> dict[str, Run]:
    named: dict[str, Run] = {}
    if isinstance(runs, Mapping):
        named |= {str(name): run for name, run in runs.items()}
    else:
        for place, run in enumerate(
            [runs] if isinstance(runs, str) or not isinstance(runs, Sequence) else runs
        ):
            named[f"policy {place} ({run.origin.algo})" if isinstance(run, Policy) else str(run)] = run
    if not named:
        raise StitchError("No run was given.")
    return named


def candidates(runs: Runs, task: str | None = None, checkpoints: bool = False) -> dict[str, Candidate]:
    """By name. `checkpoints` adds the earlier policies that each run's folder kept."""
    named = by_name(runs)
    for name, run in list(named.items()) if checkpoints else ():
        if isinstance(run, Policy) or not (kept := snapshots(trained_in(Path(run).expanduser()))):
            raise StitchError(
                f"{name} has no earlier policies. A run's folder keeps them, from 200 updates up."
            )
        named |= {str(path): path for path in kept}
    return {
        name: Candidate(run.to("cpu"), None)
        if isinstance(run, Policy)
        else Candidate(load_policy(run, task), LogRecord.beside(run, task))
        for name, run in named.items()
    }
