"""From a log to a policy."""

import os
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from stitchrl.data.audit import check
from stitchrl.data.dataset import Dataset
from stitchrl.data.load import load
from stitchrl.device import choose_device, memory_errors, seeded
from stitchrl.errors import StitchError, require
from stitchrl.policy.policy import Origin, Policy
from stitchrl.policy.scaling import Scaling
from stitchrl.spaces import Task
from stitchrl.training.logs import LogRecord, LogSource, hold_out
from stitchrl.training.loop import MAIN_STAGE, Loop, milestones
from stitchrl.training.method import Method, Settings
from stitchrl.training.metrics import MetricsLog
from stitchrl.training.registry import Algorithm, find
from stitchrl.training.replay import Replay
from stitchrl.training.run import open_run, read_run, snapshot

RECORDED_PACKAGES = ("stitchrl", "torch", "numpy")


def train(
    data: Dataset | str | os.PathLike[str],
    algo: str | None = None,
    *,
    steps: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    env: str | None = None,
    preset: str | None = None,
    device: str = "auto",
    tensorboard: bool = False,
    holdout: float = 0.0,
    source: LogSource | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Policy:
    """Learn a policy from a log.

    Args:
        data: A dataset, or anything that `load` opens.
        algo: The method's name. By default, one that suits the log's kind of action.
        steps: The number of updates. By default the method's, or that of the run in `out`.
        seed: Equal seeds give equal policies.
        out: A folder for the policy, checkpoints and metrics. The same call again resumes there.
        env: The Gymnasium id that the log came from. The policy remembers it.
        preset: "paper" starts from the method's published settings.
        device: "auto", "cpu" or a CUDA device. The returned policy acts on the CPU.
        tensorboard: Also write the metrics for TensorBoard, under `out`.
        holdout: The share of the episodes to keep out of training, for `estimate` to judge the run on.
        source: How `data` was read, for the run to remember. The command line gives it.
        quiet: Show no progress.
        settings: The method's settings, such as `batch_size` or `width`.
    """
    whole, folder = load(data, env=env), None if out is None else Path(out).expanduser()
    source = source or LogSource.guess(data, whole, env)
    data, _ = hold_out(whole, holdout)
    request = {"algo": algo, "preset": preset, "settings": {key: str(settings[key]) for key in settings}}
    algorithm, resolved = _resolve(data, read_run(folder) if folder else None, request, settings, steps)
    if tensorboard:
        require("tensorboard", "tensorboard")
        if not folder:
            raise StitchError("tensorboard=True needs a folder to write in. Give `out`.")
    check(whole)

    target = choose_device(device)
    with seeded(seed, target), memory_errors(), ExitStack() as stack:
        method, loop = build(algorithm, resolved, data, target), Loop(folder, quiet=quiet)
        if folder:
            env_id = data.task.environment.id if data.task.environment else None
            identity = {"algo": algorithm.name, "seed": int(seed), "holdout": holdout}
            identity |= {"data": data.fingerprint, "env": env_id}
            notes = {"request": request, "versions": {name: version(name) for name in RECORDED_PACKAGES}}
            stack.enter_context(open_run(folder, identity, resolved.model_dump(mode="json"), notes))
            LogRecord.of(whole, source, holdout).save(folder)
            loop.metrics = stack.enter_context(closing(MetricsLog(folder, tensorboard)))

        def policy_at(step: int) -> Policy:
            logged = float(data.returns.mean())
            origin = Origin(
                algo=algorithm.name, steps=step, planned_steps=resolved.steps, logged_return=logged
            )
            return Policy(data.task, method.replay.scaling, method.actor, origin)

        def publish(step: int) -> None:
            if folder:
                policy_at(step).save(folder)
                if step in milestones(resolved.steps):
                    policy_at(step).save(snapshot(folder, step))

        method.prepare(loop.fit)
        loop.fit(MAIN_STAGE, method, publish)
    return policy_at(resolved.steps).to("cpu")


def _resolve(
    data: Dataset,
    earlier: dict[str, Any] | None,
    request: dict[str, Any],
    settings: dict[str, Any],
    steps: int | None,
) -> tuple[Algorithm, Settings]:
    """The method and all its settings. A repeated request gets its run's, though the defaults may have changed."""
    algo = request["algo"]
    if earlier and earlier.get("request") == request:
        algo, settings = earlier["identity"]["algo"], earlier["settings"]
    elif earlier:
        settings = settings | {"steps": earlier["settings"]["steps"]}
    algorithm = find(algo or default_algo(data), data.task.actions.kind)
    return algorithm, algorithm.resolve(
        request["preset"], settings | ({} if steps is None else {"steps": steps})
    )


def default_algo(data: Dataset) -> str:
    if data.task.actions.kind == "discrete":
        return "aem"
    return "edt" if data.sequential else "iql"


def build(algorithm: Algorithm, settings: Settings, data: Dataset, device: torch.device) -> Method:
    """An untrained method, with its scaling fitted to the log."""
    return algorithm.method(Replay(data, fit_scaling(data, settings, data.task), device), settings).to(device)


def fit_scaling(data: Dataset, settings: Settings, task: Task) -> Scaling:
    if data.observations.ndim != 2:
        raise StitchError("No method learns from images yet. Give each observation as a vector of features.")
    scaling = Scaling(task)
    scaling.fit(data.observations, settings.reward_size(data))
    return scaling
