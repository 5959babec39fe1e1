"""Training one method on some logs, into one folder."""

from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from stitchrl.device import memory_errors, seeded
from stitchrl.runs.folder import read_run
from stitchrl.runs.request import Request
from stitchrl.runs.tasks import TaskLogs
from stitchrl.runs.writer import AnyPolicy, RunWriter, writing_run
from stitchrl.training.checkpoint import MAIN_STAGE
from stitchrl.training.distributed import process_group
from stitchrl.training.trainer import Trainer


@memory_errors()
def train_method(
    logs: TaskLogs,
    request: Request,
    out: Path | None,
    device: torch.device,
    *,
    tensorboard: bool = False,
    quiet: bool = False,
) -> AnyPolicy:
    """Start, resume or extend the run in `out`. A finished run only gives its policy, which acts on the CPU."""
    group, training = process_group(), {name: log.training for name, log in logs.items()}
    folder, quiet = (out, quiet) if group.leads else (None, True)
    with seeded(request.seed, device), ExitStack() as stack:
        earlier = group.from_leader(lambda: read_run(folder) if folder else None)
        algorithm, settings = request.resolve(list(training.values()), earlier, group.size)
        identity = {"algo": algorithm.name, "seed": int(request.seed), **logs_identity(logs)}
        recorded = settings.model_dump(mode="json")
        group.check_same(
            logs=logs_identity(logs), method=algorithm.name, seed=request.seed, settings=recorded
        )

        trainer = Trainer(algorithm, settings, training, device)
        trainer.facts = {name: log.facts for name, log in logs.items()}
        with group.sharing_errors():
            if not earlier:  # a source of weights that does not open is named before anything is written
                trainer.load_pretrained()
            writer = stack.enter_context(
                writing_run(folder, identity, recorded, request, logs, tensorboard=tensorboard, quiet=quiet)
            )
        return group.from_leader(lambda: writer.result) or _fit(trainer, writer, resumed=bool(earlier))


def logs_identity(logs: TaskLogs) -> dict[str, Any]:
    """What a run's record holds of its logs, to know them again."""
    environments = [log.training.task.environment for log in logs.values()]
    each: dict[str, list[Any]] = {
        "data": [log.training.fingerprint for log in logs.values()],
        "env": [env and env.id for env in environments],
        "env_settings": [env and env.kwargs for env in environments],
    }
    tasks = (
        {key: values[0] for key, values in each.items()} if None in logs else {"tasks": list(logs), **each}
    )
    return {"holdout": next(iter(logs.values())).holdout, **tasks}


def _fit(trainer: Trainer, writer: RunWriter, resumed: bool) -> AnyPolicy:
    """The helper stages, then the main one."""
    loop, policy_at = writer.loop, lru_cache(maxsize=1)(trainer.policy)

    def publish(step: int) -> None:
        if loop.folder:
            writer.publish(policy_at(step))

    for method in trainer.methods:
        method.prepare(loop.fit)
    with process_group().sharing_errors():
        if resumed and loop.starts_afresh(MAIN_STAGE):
            trainer.load_pretrained()
    loop.fit(MAIN_STAGE, trainer.learner, publish)
    with process_group().sharing_errors():
        writer.finish(policy := policy_at(writer.steps))
    return policy.to("cpu")
