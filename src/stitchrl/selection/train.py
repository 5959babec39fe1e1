"""From a log to a policy."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from stitchrl.data.dataset import Dataset
from stitchrl.errors import StitchError, require
from stitchrl.policy.multitask import MultiTaskPolicy
from stitchrl.policy.policy import Policy
from stitchrl.runs.folder import read_run
from stitchrl.runs.logs import LogSource
from stitchrl.runs.method import train_method
from stitchrl.runs.request import Request
from stitchrl.runs.tasks import read_logs
from stitchrl.selection.choice import choose_policy, chooses
from stitchrl.training.distributed import joined_group, process_group

Log = Dataset | str | os.PathLike[str]


@overload
def train(data: Log, algo: str | None = None, **options: Any) -> Policy: ...
@overload
def train(
    data: Sequence[Log] | Mapping[Any, Log], algo: str | None = None, **options: Any
) -> Policy | MultiTaskPolicy: ...
def train(
    data: Log | Sequence[Log] | Mapping[Any, Log],
    algo: str | None = None,
    *,
    steps: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    env: str | Sequence[str] | None = None,
    env_settings: Mapping[str, Any] | None = None,
    preset: str | None = None,
    device: str = "auto",
    tensorboard: bool = False,
    holdout: float | None = None,
    source: LogSource | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Policy | MultiTaskPolicy:
    """Learn a policy from a log.

    Args:
        data: A dataset, or anything that `load` opens. A list of different tasks' logs, or a dict of logs by
            their tasks' names, gives a `MultiTaskPolicy`.
        algo: The method's name. Without one, or a preset or a setting, several are trained and judged, and the
            best that is shown to beat the logger is returned. If none is, a clone of the logger is.
        steps: The number of updates. By default the method's, or that of the run in `out`.
        seed: Equal seeds give equal policies.
        out: A folder for the policy, checkpoints and metrics. The same call again resumes there.
        env: The Gymnasium id that the log came from, or one for each log. The policy remembers it.
        env_settings: The simulator's settings, over those that the log recorded. It remembers them too.
        preset: "paper" starts from the method's published settings, and "driving" or "steering" from ours for
            driving logs.
        device: "auto", "cpu" or a CUDA device. The returned policy acts on the CPU.
        tensorboard: Also write the metrics for TensorBoard, under `out`.
        holdout: The share of the episodes to keep out of training, to judge the run on. By default a fifth,
            where the log is large enough for a verdict.
        source: How `data` was read, for the run to remember. The command line gives it.
        quiet: Show no progress.
        settings: The method's settings, such as `batch_size` or `width`.
    """
    if tensorboard:
        require("tensorboard", "tensorboard")
        if out is None:
            raise StitchError("tensorboard=True needs a folder to write in. Give `out`.")
    request = Request(algo, preset, settings, steps, seed)
    folder = None if out is None else Path(out).expanduser()
    with joined_group(device) as target:
        earlier = process_group().from_leader(lambda: read_run(folder) if folder else None)
        logs = read_logs(
            data,
            env,
            env_settings,
            0.0 if holdout is None and preset == "paper" else holdout,
            source,
            earlier,
        )
        if None in logs and chooses(logs[None], request, earlier):
            return choose_policy(logs[None], request, folder, earlier, target, tensorboard, quiet)
        return train_method(logs, request, folder, target, tensorboard=tensorboard, quiet=quiet)
