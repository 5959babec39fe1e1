"""The default `train`: of several candidates, publish the best that held-out episodes support, or else the clone."""

import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from stitchrl.console import stderr
from stitchrl.errors import StitchError, check_at_least
from stitchrl.estimation.candidates import Candidate
from stitchrl.estimation.estimate import Hearing
from stitchrl.estimation.results import Estimate
from stitchrl.estimation.settings import EstimateSettings
from stitchrl.outputs import Output, marked
from stitchrl.policy.policy import POLICY_FILE, Policy
from stitchrl.runs.folder import CANDIDATES, CHOICE, CHOICE_FILE, claim_folder, write_run
from stitchrl.runs.method import logs_identity
from stitchrl.runs.request import Request
from stitchrl.runs.tasks import TaskLog
from stitchrl.runs.writer import RECORDED_PACKAGES, finished_policy
from stitchrl.selection.candidates import CLONE, CRITIC, planned, trainers
from stitchrl.storage import POLICY
from stitchrl.training.distributed import process_group
from stitchrl.workers import WorkerDied

_RECORD = Output("a record of a choice", marked(b'{\n  "candidate":'))


def chooses(log: TaskLog, request: Request, earlier: Mapping[str, Any] | None) -> bool:
    """A method, a preset or a setting asks for one method. So do the logs that `estimate` cannot judge."""
    if (
        request.algo
        or request.preset
        or request.settings
        or log.whole.task.has_images
        or not log.whole.sequential
    ):
        return False
    return not earlier or earlier["identity"].get("algo") == CHOICE


def choose_policy(
    log: TaskLog,
    request: Request,
    out: Path | None,
    earlier: Mapping[str, Any] | None,
    device: torch.device,
    tensorboard: bool,
    quiet: bool,
) -> Policy:
    check_at_least(0, seed=request.seed)
    group = process_group()
    folder, quiet = (out, quiet) if group.leads else (None, True)
    steps = earlier["settings"]["steps"] if earlier and request.steps is None else request.steps
    plan = planned(log, request.seed, steps)
    steps = plan.get(CRITIC, plan[CLONE]).steps or 0
    with ExitStack() as stack:
        with group.sharing_errors():
            finished = folder and _open_run(stack, folder, log, request, steps)
        if finished := group.from_leader(lambda: finished):
            policy, summary = finished
        else:
            calls = stack.enter_context(
                trainers(log, plan, folder and folder / CANDIDATES, device, tensorboard, quiet)
            )
            policy, record = _judged(log, calls, request, steps, quiet)
            summary = record["summary"]
            if folder:  # the record last, since it marks the run as finished
                policy.save(folder)
                _RECORD.write(
                    folder / CHOICE_FILE, json.dumps(record | {"steps": steps}, indent=2).encode() + b"\n"
                )
    if not quiet:
        stderr.print(summary)
    return policy


def _open_run(
    stack: ExitStack, folder: Path, log: TaskLog, request: Request, steps: int
) -> tuple[Policy, str] | None:
    """Claim the folder. -> its policy and summary, if it has finished already."""
    identity = {"algo": CHOICE, "seed": int(request.seed), **logs_identity({None: log})}
    run = stack.enter_context(claim_folder(folder, identity, {"steps": steps}))
    POLICY.check(folder / POLICY_FILE)
    if _RECORD.is_ours(path := _RECORD.check(folder / CHOICE_FILE)) and isinstance(
        policy := finished_policy(folder), Policy
    ):
        record = json.loads(path.read_bytes())
        if record["steps"] == steps:
            return policy, record["summary"]
    versions = {name: version(name) for name in RECORDED_PACKAGES}
    write_run(folder, identity, {"steps": steps}, id=run, request=request.as_recorded(), versions=versions)
    log.record.save(folder, None)
    return None


def _judged(
    log: TaskLog, calls: Mapping[str, Callable[[], Policy]], request: Request, steps: int, quiet: bool
) -> tuple[Policy, dict[str, Any]]:
    """Each is judged as soon as it is trained. One that fails to train is left out, but for the clone."""
    policies, failures, hearing = {CLONE: calls[CLONE]()}, {}, None
    if len(calls) > 1:
        usual = Request().resolve([log.training])[1].steps
        settings = EstimateSettings(
            steps=max(10, round(EstimateSettings().steps * min(1, 10 * steps / usual)))
        )
        try:
            hearing = Hearing(
                {CLONE: Candidate(policies[CLONE], None)}, log.whole, settings, request.seed, quiet
            )
        except StitchError as error:
            failures["estimate"] = str(error)
    for name in [name for name in calls if name != CLONE] if hearing else ():
        try:
            policies[name] = calls[name]()
        except WorkerDied:  # no fault of the method's, so the same command should try it again
            raise
        except StitchError as error:
            failures[name] = str(error)

    runs = {name: Candidate(policy, None) for name, policy in policies.items()}
    found = hearing.estimate(runs) if hearing else None
    best = found.policies[0].run if found and found.policies[0].verdict == "better" else CLONE
    origin = policies[best].origin.model_copy(update={"chosen_among": len(policies)})
    record = {
        "candidate": best,
        "algo": origin.algo,
        "summary": _summary(best, found, failures),
        "failures": failures,
        "estimate": found and found.as_dict(),
    }
    return replace(policies[best], origin=origin), record


def _summary(best: str, found: Estimate | None, failures: Mapping[str, str]) -> str:
    lines = [f"The {name} failed: {error}" for name, error in failures.items()]
    if not found:
        return "\n".join(
            [
                *lines,
                "Chose the clone, a copy of the logger. Too few episodes were held out to judge any policy, so it is "
                "not known whether it matches the logger. A verdict takes 30 episodes, or 3,000 steps of one record.",
            ]
        )
    lines += [f"  {own.run} ({own.algo}): {own.verdict}, {own.gain_in_words}" for own in found.policies]
    [chosen] = [own for own in found.policies if own.run == best]
    choice = (
        f"Chose {best} ({chosen.algo}), which is better than the logger"
        if chosen.verdict == "better"
        else f"No candidate is shown to beat the logger. Chose the clone, whose verdict is {chosen.verdict}"
    )
    return "\n".join(
        [
            f"Gains in {found.unit}, on {found.episodes:,} held-out episodes:",
            *lines,
            f"{choice}: a gain of {chosen.gain:+.4g} on the logger's {found.logged_value:.5g}. {chosen.reason}",
        ]
    )
