"""Runs on this machine, in workers that write straight into the study's folder."""

from collections import deque
from concurrent.futures import Future

from stitchrl.console import stderr
from stitchrl.studies.job import JobOutcome, Run, noting, work
from stitchrl.studies.logs import Tasks
from stitchrl.workers import Worker, WorkerDied, first_done, result

_last_log: dict[str, Tasks] = {}  # a worker's own. Runs come log by log


class LocalScheduler:
    def __init__(self, count: int) -> None:
        self._count = count
        self._waiting = deque[Run]()
        self._workers: list[Worker] = []
        self._busy: dict[Future[list[str]], tuple[Run, Worker]] = {}

    def submit(self, run: Run) -> None:
        self._waiting.append(run)

    def wait(self) -> JobOutcome:
        while self._waiting and len(self._busy) < self._count:
            if len(self._workers) == len(self._busy):
                self._workers.append(Worker())
            [worker, *_] = set(self._workers) - {worker for _, worker in self._busy.values()}
            run = self._waiting.popleft()
            self._busy[worker.submit(_work, run)] = run, worker
        run, worker = self._busy.pop(future := first_done(self._busy))
        errors: list[str] = []
        with noting(errors):
            try:
                errors += result(future)
            except WorkerDied as error:
                self._workers.remove(worker)
                worker.close()
                return JobOutcome(run, [str(error)], died=True)
        return JobOutcome(run, errors)

    def close(self) -> None:
        """A run's files are whole at every moment, so there is nothing to wait for."""
        for worker in self._workers:
            worker.close()


def _work(run: Run) -> list[str]:
    stderr.quiet = True  # the driver has read the log too
    run.job.register_simulators()
    if run.log.identity not in _last_log:
        _last_log.clear()
        _last_log[run.log.identity] = run.log.reopen()
    work(run.job, _last_log[run.log.identity], run.folder, errors := list[str]())
    return errors
