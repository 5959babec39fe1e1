"""Workers on a Ray cluster. They share no disk with the driver: logs and runs' files travel through Ray."""

import logging
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from stitchrl.console import stderr
from stitchrl.errors import StitchError, require
from stitchrl.files import atomic
from stitchrl.runs.folder import RUN_FILE
from stitchrl.studies.job import NOTES, Job, JobOutcome, Run, noting, work
from stitchrl.studies.logs import StudyLog, Tasks

SEND_EVERY = 1.0  # seconds between looks for changed files

Files = dict[str, bytes]  # by their names within a run's folder


class RayScheduler:
    def __init__(self, address: str, gpu: bool) -> None:
        self._ray = ray = require("ray", "ray")
        self._ours = not ray.is_initialized()
        if self._ours:
            _connect(ray, address)
        # Ray's own retry would start from the files that it was first sent, not from the latest.
        self._task = ray.remote(num_cpus=1, num_gpus=int(gpu), max_retries=0)(_work_remotely)
        if not ray.cluster_resources().get(kind := "GPU" if gpu else "CPU"):
            stderr.print(f"The cluster has no {kind} yet. Waiting for a node with one.")
        self._logs: dict[StudyLog, Any] = {}
        self._running: dict[Any, Run] = {}
        self._refused: list[JobOutcome] = []

    def submit(self, run: Run) -> None:
        errors: list[str] = []
        with noting(errors):
            if run.log not in self._logs:
                self._logs[run.log] = self._ray.put(run.log.reopen())
            files = changed_files(run.folder, {})
            self._running[self._task.remote(run.job, self._logs[run.log], files)] = run
        if errors:
            self._refused.append(JobOutcome(run, errors))

    def wait(self) -> JobOutcome:
        while not self._refused:
            # All that are ready, so that no run's checkpoints wait behind another's.
            self._ray.wait(list(self._running))
            ready, _ = self._ray.wait(list(self._running), num_returns=len(self._running), timeout=0)
            for stream in ready:
                if outcome := self._receive(stream, self._running[stream]):
                    del self._running[stream]
                    return outcome
        return self._refused.pop()

    def _receive(self, stream: Any, run: Run) -> JobOutcome | None:
        try:
            files, errors = self._ray.get(next(stream))
        except self._ray.exceptions.RayTaskError as error:
            return JobOutcome(run, [str(error)])
        except (self._ray.exceptions.RayError, StopIteration) as error:
            return JobOutcome(run, [f"A worker process died ({type(error).__name__})."], died=True)
        write_files(run.folder, files)
        return None if errors is None else JobOutcome(run, errors)

    def close(self) -> None:
        for stream in self._running:
            self._ray.cancel(stream, force=True)
        if self._ours:
            self._ray.shutdown()


def _connect(ray: Any, address: str) -> None:
    """Join a cluster, and never start one: only a cluster's head has a dashboard or reports usage."""
    try:
        if address != "auto":
            if not ((head := urlsplit(f"//{address}")).hostname and head.port) or head.path:
                raise ValueError("give the head's HOST:PORT, or auto")
            # Ray itself would retry for minutes.
            socket.create_connection((head.hostname, head.port), timeout=10).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise StitchError(f"There is no Ray cluster to join at {address!r}: {error}") from None


def _work_remotely(job: Job, tasks: Tasks, files: Files) -> Iterator[tuple[Files, list[str] | None]]:
    """Yield the run's files as they change, and with the last of them, its errors."""
    with tempfile.TemporaryDirectory(prefix="stitchrl-") as scratch:
        write_files(folder := Path(scratch), files)
        sent, errors = {name: _stamp(folder / name) for name in files}, list[str]()
        (worker := threading.Thread(target=work, args=(job, tasks, folder, errors), daemon=True)).start()
        while worker.is_alive():
            if changes := changed_files(folder, sent):
                yield changes, None
            worker.join(SEND_EVERY)
        changes = changed_files(folder, sent)
    yield changes, errors


def changed_files(folder: Path, sent: dict[str, tuple[int, ...]]) -> Files:
    """Those that differ from `sent`, which is brought up to date."""
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    names = [name for name in names if "/." not in f"/{name}"]  # locks, and files that are half written
    files = {}
    for name in sorted(names, key=_rank, reverse=True):
        try:
            if (stamp := _stamp(folder / name)) != sent.get(name):
                files[name], sent[name] = (folder / name).read_bytes(), stamp
        except FileNotFoundError:  # training has just dropped it
            continue
    return files


def write_files(folder: Path, files: Files) -> None:
    for name in sorted(files, key=_rank):
        with atomic(folder / name) as partial:
            partial.write_bytes(files[name])


def _rank(name: str) -> tuple[bool, ...]:
    """A file vouches for those of lower rank, so it is read before them and written after them."""
    return name != RUN_FILE, name.startswith(NOTES), name.startswith("checkpoint")


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size
