"""Keeping a run's folder up to date: its records, metrics and policies."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from stitchrl.errors import StitchError
from stitchrl.files import unless_in_use
from stitchrl.policy.multitask import MultiTaskPolicy
from stitchrl.policy.policy import POLICY_FILE, Policy, Provenance, load_policies
from stitchrl.runs.folder import claim_folder, snapshot, write_run
from stitchrl.runs.request import Request
from stitchrl.runs.tasks import TaskLogs
from stitchrl.storage import POLICY
from stitchrl.training.checkpoint import checkpoints
from stitchrl.training.loop import Loop, milestones
from stitchrl.training.metrics import MetricsLog

RECORDED_PACKAGES = ("stitchrl", "torch", "numpy")

type AnyPolicy = Policy | MultiTaskPolicy


def provenance(policy: AnyPolicy) -> Provenance:
    return (policy if isinstance(policy, Policy) else next(iter(policy.values()))).origin


def finished_policy(folder: Path) -> AnyPolicy | None:
    """The folder's policy, if it is sound and has made all the updates that were planned for it."""
    with suppress(StitchError):
        opened = load_policies(folder)
        policy = opened if isinstance(opened, Policy) else MultiTaskPolicy(opened)
        if (origin := provenance(policy)).steps >= origin.planned_steps:
            return policy
    return None


@dataclass
class RunWriter:
    """Without a folder it writes nothing."""

    loop: Loop
    steps: int
    finished: AnyPolicy | None = None  # the folder's last finished policy, which may have had fewer steps

    @property
    def result(self) -> AnyPolicy | None:
        """The policy that was asked for, once the folder has it."""
        return self.finished if self.finished and provenance(self.finished).steps == self.steps else None

    def publish(self, policy: AnyPolicy) -> None:
        """A finished policy stays in its place until another has finished, and as a snapshot after that."""
        if self.finished:
            self._keep(self.finished)
        if (step := provenance(policy).steps) in milestones(self.steps):
            self._keep(policy)
        with unless_in_use():
            if step == self.steps:
                self.finish(policy)
            elif self.loop.folder and not self.finished:
                policy.save(self.loop.folder)

    def finish(self, policy: AnyPolicy) -> None:
        if self.loop.folder and not self.result:
            policy.save(self.loop.folder)
            self.finished = policy

    def _keep(self, policy: AnyPolicy) -> None:
        if self.loop.folder and not (path := snapshot(self.loop.folder, provenance(policy).steps)).exists():
            policy.save(path)


@contextmanager
def writing_run(
    folder: Path | None,
    identity: Mapping[str, Any],
    settings: Mapping[str, Any],
    request: Request,
    logs: TaskLogs,
    *,
    tensorboard: bool = False,
    quiet: bool = False,
) -> Iterator[RunWriter]:
    """Claim the folder and write its records."""
    steps = settings["steps"]
    if folder is None:
        yield RunWriter(Loop(quiet=quiet), steps)
        return
    with claim_folder(folder, identity, settings) as run:
        POLICY.check(folder / POLICY_FILE)
        if finished := finished_policy(folder):
            _check_continuable(folder, provenance(finished), identity["algo"], steps)
        with closing(MetricsLog(folder, tensorboard)) as metrics:
            writer = RunWriter(Loop(folder, metrics, quiet, run), steps, finished)
            if not writer.result:  # a finished run's record goes on naming the versions that trained it
                versions = {name: version(name) for name in RECORDED_PACKAGES}
                write_run(
                    folder, identity, settings, id=run, request=request.as_recorded(), versions=versions
                )
            for name, log in logs.items():
                log.record.save(folder, name)
            yield writer


def _check_continuable(folder: Path, origin: Provenance, algo: str, steps: int) -> None:
    if origin.algo != algo or origin.steps > steps:
        raise StitchError(f"{folder / POLICY_FILE} belongs to another run. Move it out of the folder.")
    if origin.steps < steps and not checkpoints(folder):
        raise StitchError(
            f"The run in {folder} finished at {origin.steps:,} updates and its checkpoint is gone, so it cannot "
            "be extended. Choose a new --out."
        )
