"""Copies of one environment that are called together, in this process or in worker processes."""

import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped]
import gymnasium

from stitchrl.envs.simulators import Env
from stitchrl.errors import StitchError

MakeEnv = Callable[[], Env]
Calls = Mapping[int, Mapping[str, Any]]  # keyword arguments for each row that is called


class Description(NamedTuple):
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    time_limit: int | None
    frame_rate: float | None


class Fleet:
    """Environments in this process."""

    def __init__(self, envs: Sequence[Env]) -> None:
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise StitchError(
                "The function must make a new environment on each call: several are played at once."
            )
        self.envs, self.count = envs, len(envs)
        first = envs[0]
        limit = first.spec.max_episode_steps if first.spec else None
        self.about = Description(
            first.observation_space, first.action_space, limit, first.metadata.get("render_fps")
        )

    def call(self, method: str, calls: Calls) -> list[Any]:
        """`method`'s result for each of the rows, in their order."""
        if method == "step":  # by position, and without a search through the wrappers
            return [self.envs[row].step(given["action"]) for row, given in calls.items()]
        return [self.envs[row].get_wrapper_attr(method)(**given) for row, given in calls.items()]

    def close(self) -> None:
        for env in self.envs:
            env.close()


class Workers(Fleet):
    """Row i lives in process i modulo their number.

    They are plain subprocesses, so a caller's script needs no `__main__` guard.
    """

    def __init__(self, factory: MakeEnv, count: int, processes: int) -> None:
        self.count, self.workers = count, [_Worker() for _ in range(min(processes, count))]
        with ExitStack() as stack:
            stack.callback(self.close)
            for index, worker in enumerate(self.workers):
                worker.send(sys.path)
                worker.send((factory, len(range(index, count, len(self.workers)))))
            self.about = [worker.receive() for worker in self.workers][0]  # noqa: RUF015  (each must answer)
            stack.pop_all()

    def call(self, method: str, calls: Calls) -> list[Any]:
        shares: dict[int, dict[int, Any]] = {}
        for row, given in calls.items():
            place, index = divmod(row, len(self.workers))
            shares.setdefault(index, {})[place] = given
        for index, share in shares.items():
            self.workers[index].send((method, share))
        answers = {index: iter(self.workers[index].receive()) for index in shares}
        return [next(answers[row % len(self.workers)]) for row in calls]

    def close(self) -> None:
        for worker in self.workers:
            worker.close()


class _Worker:
    def __init__(self) -> None:
        start = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as f; f.serve()"
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", start],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the parent, which may want the episode finished
        )
        assert self.process.stdin and self.process.stdout
        self.requests, self.answers = self.process.stdin, self.process.stdout

    def send(self, request: Any) -> None:
        try:
            message = cloudpickle.dumps(request)
        except (pickle.PicklingError, TypeError) as error:
            raise StitchError(
                f"The environment cannot be sent to a worker: {error}. Use workers=0."
            ) from error
        with suppress(BrokenPipeError):  # `receive` reports it
            self.requests.write(message)
            self.requests.flush()

    def receive(self) -> Any:
        try:
            answer = pickle.load(self.answers)
        except EOFError, pickle.UnpicklingError:
            self.close()
            raise StitchError(
                f"A simulator's worker process died, with exit code {self.process.returncode}. If memory ran out, "
                "use fewer --workers."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self.requests.close()
        self.answers.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout=5)
        self.process.kill()
        self.process.wait()


def serve() -> None:
    """A worker's life: answer requests until the parent closes the pipe."""
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # what a simulator prints must not reach the pipe

    def answer(value: Any) -> None:
        message = memoryview(cloudpickle.dumps(value))
        while message:
            message = message[answers.write(message) :]

    with suppress(BrokenPipeError):
        try:
            factory, count = pickle.load(requests)
            with closing(Fleet([factory() for _ in range(count)])) as fleet:
                answer(fleet.about)
                while requests.peek(1):  # type: ignore[union-attr]
                    answer(fleet.call(*pickle.load(requests)))
        except StitchError as error:
            answer(error)
        except Exception:
            answer(RuntimeError(f"The simulator failed in its worker:\n{traceback.format_exc()}"))
