"""Worker processes, for simulators and for studies. A caller's script needs no `__main__` guard."""

import os
import pickle
import re
import signal
import sys
import threading
from collections.abc import Callable, Collection
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any
from unittest.mock import patch

import cloudpickle  # type: ignore[import-untyped]
import loky
import psutil

from stitchrl.errors import StitchError

_ENVIRONMENT = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1") | {
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e30",  # or loky replaces a worker that grows, and its simulators are lost
}


class WorkerDied(StitchError):
    """A worker's process was killed, or crashed."""


class Worker:
    """One process with one thread, which keeps its state between calls. Its death harms no other worker."""

    def __init__(self) -> None:
        self._lifeline = Pipe(duplex=False)
        # Python would otherwise put the user's folder, with any random.py in it, before its own modules.
        with patch.dict(os.environ, PYTHONSAFEPATH="1"):
            self._executor = loky.ProcessPoolExecutor(
                1, initializer=_prepare, initargs=self._lifeline[:1], env=_ENVIRONMENT
            )
            self._executor.submit(int)  # which starts the process

    def submit[R](self, function: Callable[..., R], *arguments: Any) -> Future[R]:
        """Give the future to `result`."""
        try:
            # Unpickled inside the call, where a module that the worker lacks is an error and not a death.
            return self._executor.submit(_call, cloudpickle.dumps((function, arguments)))
        except (pickle.PicklingError, TypeError) as error:
            raise StitchError(f"This cannot be sent to a worker process: {error}.") from error
        except futures.BrokenExecutor as error:  # it died while it was idle
            (failed := Future[R]()).set_exception(error)
            return failed

    def close(self) -> None:
        """Stop at once, even in the middle of a call."""
        self._executor.shutdown(kill_workers=True)
        for end in self._lifeline:
            end.close()


def first_done[R](pending: Collection[Future[R]]) -> Future[R]:
    # On Windows, Ctrl-C cannot break a wait that has no limit.
    while not (done := futures.wait(pending, 0.5, futures.FIRST_COMPLETED).done):
        pass
    return done.pop()


def result[R](future: Future[R]) -> R:
    try:
        return first_done([future]).result()
    except loky.process_executor.TerminatedWorkerError as error:
        code = re.search(r"\((-?\d+)\)}", str(error))  # Windows gives none
        raise WorkerDied(
            f"A worker process died{f', with exit code {code[1]}' if code else ''}. If memory ran out, use "
            "fewer --workers."
        ) from None


def usable_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1


def _call(request: bytes) -> Any:
    function, arguments = pickle.loads(request)
    return function(*arguments)


def _prepare(lifeline: Any) -> None:
    signal.signal(
        signal.SIGINT, signal.SIG_IGN
    )  # Ctrl-C is for the parent, which may want an episode finished
    os.dup2(2, 1)  # what a simulator prints is no result
    sys.stdout = sys.stderr

    def end_with_the_parent() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv()
        os._exit(0)

    threading.Thread(target=end_with_the_parent, daemon=True).start()
