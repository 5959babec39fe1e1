"""The methods that the default `train` tries on a log, and training them side by side."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import cast

import torch

from stitchrl.console import stderr
from stitchrl.policy.policy import Policy
from stitchrl.runs.method import train_method
from stitchrl.runs.request import Request
from stitchrl.runs.tasks import TaskLog
from stitchrl.workers import Worker, result, usable_cores

CLONE, CRITIC = "clone", "critic"
BEST_PERCENT, FEWEST_BEST = 10, 20  # of the episodes, for a clone of the best, and the fewest that serve one
WORTH_A_PROCESS = 1000  # updates


def planned(log: TaskLog, seed: int, steps: int | None) -> dict[str, Request]:
    """By name. `steps` are the critic's. Where they are fewer than usual, the others shorten in proportion."""
    data = log.training

    def request(algo: str | None, steps: int | None = None, share: float = 1, **settings: object) -> Request:
        algorithm, resolved = Request(algo, settings=settings, steps=steps).resolve([data])
        return Request(algorithm.name, None, settings, max(1, round(share * resolved.steps)), seed)

    if not log.holdout:  # nothing could show that another policy is safe
        return {CLONE: request("bc", steps)}
    critic = request(None, steps)
    share = min(1, (critic.steps or 1) / (request(None).steps or 1))
    plan = {CLONE: request("bc", share=share), "model": request("svg", share=share)}
    if data.episodes * BEST_PERCENT >= 100 * FEWEST_BEST and not data.continuing:
        plan["best-episodes"] = request("bc", share=share / 2, top_percent=BEST_PERCENT)
    return plan | {CRITIC: critic}


@contextmanager
def trainers(
    log: TaskLog,
    plan: Mapping[str, Request],
    folder: Path | None,
    device: torch.device,
    tensorboard: bool,
    quiet: bool,
) -> Iterator[dict[str, Callable[[], Policy]]]:
    """A function for each candidate that gives its policy. The slowest starts at once, on a spare core."""

    def trainer(name: str, silent: bool) -> Callable[[], Policy]:
        out = folder and folder / name
        call = partial(
            train_method, {None: log}, plan[name], out, device, tensorboard=tensorboard, quiet=silent
        )
        return cast(Callable[[], Policy], call)

    calls, threads = {name: trainer(name, quiet) for name in plan}, torch.get_num_threads()
    spare = (
        device.type == "cpu" and min(threads, usable_cores()) > 1 and not torch.distributed.is_initialized()
    )
    if not (spare and CRITIC in plan and (plan[CRITIC].steps or 0) >= WORTH_A_PROCESS):
        yield calls
        return
    with closing(Worker()) as worker:
        pending = worker.submit(trainer(CRITIC, True))

        def wait() -> Policy:
            if not (quiet or pending.done()):
                stderr.print(f"Waiting for {plan[CRITIC].algo}, which has been training on another core.")
            return result(pending)

        torch.set_num_threads(threads - 1)
        try:
            yield calls | {CRITIC: wait}
        finally:
            torch.set_num_threads(threads)
