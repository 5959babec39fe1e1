"""From a log to a policy."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, overload

from stitchrl.data.audit.audit import check
from stitchrl.data.dataset import Dataset
from stitchrl.data.load import load
from stitchrl.device import memory_errors, seeded
from stitchrl.envs.catalog import traits
from stitchrl.envs.simulators import configure
from stitchrl.errors import StitchError, require
from stitchrl.policy.multitask import MultiTaskPolicy
from stitchrl.policy.policy import Policy
from stitchrl.runs.folder import open_run, read_run, snapshot
from stitchrl.runs.logs import LogRecord, LogSource, hold_out
from stitchrl.runs.tasks import load_tasks
from stitchrl.training.distributed import joined_group, process_group
from stitchrl.training.loop import MAIN_STAGE, Loop, milestones
from stitchrl.training.method import Settings
from stitchrl.training.metrics import MetricsLog
from stitchrl.training.registry import Algorithm, choose
from stitchrl.training.trainer import Trainer

RECORDED_PACKAGES = ("stitchrl", "torch", "numpy")


Log = Dataset | str | os.PathLike[str]


@overload
def train(data: Log, algo: str | None = None, **options: Any) -> Policy: ...
@overload
def train(
    data: Sequence[Log] | Mapping[str, Log], algo: str | None = None, **options: Any
) -> Policy | MultiTaskPolicy: ...
def train(
    data: Log | Sequence[Log] | Mapping[str, Log],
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
    holdout: float = 0.0,
    source: LogSource | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Policy | MultiTaskPolicy:
    """Learn a policy from a log.

    Args:
        data: A dataset, or anything that `load` opens. A list of different tasks' logs, or a dict of logs by
            their tasks' names, gives a `MultiTaskPolicy`.
        algo: The method's name. By default, one that suits the log's kind of action.
        steps: The number of updates. By default the method's, or that of the run in `out`.
        seed: Equal seeds give equal policies.
        out: A folder for the policy, checkpoints and metrics. The same call again resumes there.
        env: The Gymnasium id that the log came from, or one for each log. The policy remembers it.
        env_settings: The simulator's settings, over those that the log recorded. It remembers them too.
        preset: "paper" starts from the method's published settings, and "driving" or "steering" from ours for
            driving logs.
        device: "auto", "cpu" or a CUDA device. The returned policy acts on the CPU.
        tensorboard: Also write the metrics for TensorBoard, under `out`.
        holdout: The share of the episodes to keep out of training, for `estimate` to judge the run on.
        source: How `data` was read, for the run to remember. The command line gives it.
        quiet: Show no progress.
        settings: The method's settings, such as `batch_size` or `width`.
    """
    wholes = load_tasks(data, env, lambda log, own: load(log, env=own))
    wholes = {name: _with_settings(whole, env_settings) for name, whole in wholes.items()}
    logs = {name: hold_out(whole, holdout)[0] for name, whole in wholes.items()}
    if tensorboard:
        require("tensorboard", "tensorboard")
        if out is None:
            raise StitchError("tensorboard=True needs a folder to write in. Give `out`.")

    with joined_group(device) as target, seeded(seed, target), memory_errors(), ExitStack() as stack:
        folder = Path(out).expanduser() if out is not None and process_group().leads else None
        with process_group().sharing_errors():
            earlier = read_run(folder) if folder else None
        earlier = process_group().gather(earlier)[0]
        request = {"algo": algo, "preset": preset, "settings": {key: str(settings[key]) for key in settings}}
        algorithm, resolved = _resolve(list(logs.values()), earlier, request, settings, steps)
        for whole in wholes.values():
            check(whole)
        if process_group().size > 1:
            process_group().check_same(
                logs=_identity(logs), method=algorithm.name, seed=seed, settings=resolved.model_dump()
            )

        trainer = Trainer(algorithm, resolved, logs, target)
        loop = Loop(folder, quiet=quiet or not process_group().leads)
        with process_group().sharing_errors():
            if not earlier:
                trainer.load_pretrained()
            if folder:
                identity = {"algo": algorithm.name, "seed": int(seed), "holdout": holdout, **_identity(logs)}
                notes = {"request": request, "versions": {name: version(name) for name in RECORDED_PACKAGES}}
                stack.enter_context(open_run(folder, identity, resolved.model_dump(mode="json"), notes))
                for name, whole in wholes.items():
                    LogRecord.of(whole, _source(name, whole, data, env, source), holdout).save(folder, name)
                loop.metrics = stack.enter_context(closing(MetricsLog(folder, tensorboard)))

        policy_at = lru_cache(maxsize=1)(trainer.policy)

        def publish(step: int) -> None:
            if folder:
                (policy := policy_at(step)).save(folder)
                if step in milestones(resolved.steps):
                    policy.save(snapshot(folder, step))

        for method in trainer.methods:
            method.prepare(loop.fit)
        with process_group().sharing_errors():
            if earlier and loop.starts_afresh(MAIN_STAGE):  # only the stages before it were resumed
                trainer.load_pretrained()
        loop.fit(MAIN_STAGE, trainer.learner, publish)
        return policy_at(resolved.steps).to("cpu")


def _with_settings(data: Dataset, settings: Mapping[str, Any] | None) -> Dataset:
    if not settings:
        return data
    if not data.task.environment:
        raise StitchError("Simulator settings need a simulator. Name it with --env.")
    traits(environment := configure(data.task.environment, settings))  # refuses a setting that it has not
    return replace(data, task=data.task.model_copy(update={"environment": environment}))


def _source(task: str, log: Dataset, given: Any, env: object, command: LogSource | None) -> LogSource:
    """How the log was read. One of several tasks has the command's options, but its own files and environment."""
    own = LogSource.guess(log if task else given, log, env if isinstance(env, str) else None)
    if command and task:
        return LogSource(names=own.names, options=command.options | {"env": own.options.get("env")})
    return command or own


def _identity(logs: Mapping[str, Dataset]) -> dict[str, Any]:
    environments = [data.task.environment for data in logs.values()]
    each: dict[str, list[Any]] = {
        "data": [data.fingerprint for data in logs.values()],
        "env": [env and env.id for env in environments],
        "env_settings": [env and env.kwargs for env in environments],
    }
    return {key: values[0] for key, values in each.items()} if "" in logs else {"tasks": list(logs), **each}


def _resolve(
    logs: Sequence[Dataset],
    earlier: dict[str, Any] | None,
    request: dict[str, Any],
    settings: dict[str, Any],
    steps: int | None,
) -> tuple[Algorithm, Settings]:
    """The method and all its settings. A repeated request gets its run's, though the defaults may have changed."""
    algo, processes = request["algo"], process_group().size
    if earlier and earlier.get("request") == request:
        algo, settings, processes = earlier["identity"]["algo"], earlier["settings"], 1
    elif earlier:
        settings = settings | {"steps": earlier["settings"]["steps"]}
    algorithm = choose(algo, logs, request["preset"])
    overrides = settings | ({} if steps is None else {"steps": steps})
    resolved = algorithm.resolve(request["preset"], overrides, [data.task for data in logs])
    # A run records its whole batch, so that any number of processes can resume it.
    return algorithm, resolved.model_copy(update={"batch_size": processes * resolved.batch_size})
