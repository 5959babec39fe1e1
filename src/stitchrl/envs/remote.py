"""Environments in worker processes."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from stitchrl.envs.batch import EnvBatch, EnvInfo, LocalEnvs
from stitchrl.envs.simulators import Env
from stitchrl.workers import Worker, result

CLOSING_TIME = 5  # seconds

# A worker's own.
_opened = ExitStack()
_envs: LocalEnvs


class RemoteEnvs(EnvBatch):
    """Row i lives in worker i modulo their number."""

    def __init__(self, factory: Callable[[], Env], count: int, workers: list[Worker]) -> None:
        self._workers = workers
        opening = [
            worker.submit(_open, factory, len(range(index, count, len(workers))))
            for index, worker in enumerate(workers)
        ]
        self.count, self.about = count, list(map(result, opening)).pop()

    def call(self, method: str, calls: Mapping[int, Mapping[str, Any]]) -> list[Any]:
        shares: dict[int, dict[int, Any]] = {}
        for row, given in calls.items():
            place, index = divmod(row, len(self._workers))
            shares.setdefault(index, {})[place] = given
        asked = {index: self._workers[index].submit(_call, method, share) for index, share in shares.items()}
        answers = {index: iter(result(future)) for index, future in asked.items()}
        return [next(answers[row % len(self._workers)]) for row in calls]


@contextmanager
def open_remote(factory: Callable[[], Env], count: int, processes: int) -> Iterator[RemoteEnvs]:
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker())) for _ in range(min(processes, count))]
        stack.callback(lambda: wait([worker.submit(_close) for worker in workers], CLOSING_TIME))
        yield RemoteEnvs(factory, count, workers)


def _open(factory: Callable[[], Env], count: int) -> EnvInfo:
    global _envs
    _envs = LocalEnvs([_opened.enter_context(factory()) for _ in range(count)])
    return _envs.about


def _call(method: str, calls: Mapping[int, Mapping[str, Any]]) -> list[Any]:
    return _envs.call(method, calls)


def _close() -> None:
    _opened.close()
