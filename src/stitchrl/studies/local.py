"""Workers on this machine: processes with one thread each, which write straight into the study's folder."""

import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from queue import SimpleQueue

import cloudpickle  # type: ignore[import-untyped]

from stitchrl.console import stderr
from stitchrl.studies.job import Outcome, Run, noting, work
from stitchrl.studies.logs import Tasks

ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")


class LocalScheduler:
    """Not multiprocessing's pools: they run the caller's script again, and break when one process dies."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._waiting = deque[Run]()
        self._idle: list[_Process] = []
        self._busy: dict[Run, _Process] = {}
        self._outcomes = SimpleQueue[Outcome]()

    def submit(self, run: Run) -> None:
        self._waiting.append(run)

    def wait(self) -> Outcome:
        while self._waiting and len(self._busy) < self._count:
            run = self._waiting.popleft()
            process = self._busy[run] = self._idle.pop() if self._idle else _Process()
            request = (cloudpickle.dumps(run), run, self._outcomes)
            threading.Thread(target=process.ask, args=request, daemon=True).start()
        outcome = self._outcomes.get()
        process = self._busy.pop(outcome.run)
        if outcome.died:
            process.close()
        else:
            self._idle.append(process)
        return outcome

    def close(self) -> None:
        for process in [*self._idle, *self._busy.values()]:
            process.close()


class _Process:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C is for the driver alone
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._answers = self._process.stdin, self._process.stdout

    def ask(self, request: bytes, run: Run, outcomes: SimpleQueue[Outcome]) -> None:
        try:
            pickle.dump(request, self._requests)
            self._requests.flush()
            outcomes.put(Outcome(run, pickle.load(self._answers)))
        except OSError, EOFError, ValueError, pickle.UnpicklingError:
            outcomes.put(
                Outcome(run, [f"Its worker died, with exit code {self._process.wait()}."], died=True)
            )

    def close(self) -> None:
        """A run's files are whole at every moment, so there is nothing to wait for."""
        self._process.kill()
        self._process.wait()
        self._answers.close()
        with suppress(OSError):
            self._requests.close()


def serve() -> None:
    """A worker's life. It ends with the driver's, even in the middle of a run."""
    answers, requests = os.fdopen(os.dup(1), "wb"), SimpleQueue[bytes]()
    os.dup2(2, 1)  # what a simulator prints must not reach the pipe

    def listen() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    stderr.quiet = True
    last: dict[str, Tasks] = {}  # runs come log by log
    while True:
        request, errors = requests.get(), list[str]()
        with noting(errors):
            run: Run = pickle.loads(request)
            run.job.register_simulators()
            if run.log.identity not in last:
                last.clear()
                last[run.log.identity] = run.log.reopen()
            work(run.job, last[run.log.identity], run.folder, errors)
        pickle.dump(errors, answers)
        answers.flush()
