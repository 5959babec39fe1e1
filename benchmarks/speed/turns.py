"""Processes that take turns, so that a slow spell of the machine hits every side of a comparison.

`take_turns` runs in the driver. `serve` and `Clock` run in each process, under either library's interpreter.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

WARM_UP, TIMED = 2, 15  # blocks
BLOCKS = WARM_UP + TIMED
SETTLE = 0.02  # seconds between turns, in which the last process's threads stop spinning
_MARK = "@turn "  # d3rlpy logs to standard output too


def take_turns(jobs):
    """Run (interpreter, function in `speed_jobs`, its arguments) each -> their results, with their own seconds."""
    results, processes = [{"process_seconds": 0.0} for _ in jobs], {}
    with ExitStack() as stack:
        errors = stack.enter_context(tempfile.TemporaryFile("w+"))
        while waiting := [
            i for i in range(len(jobs)) if i not in processes or processes[i].returncode is None
        ]:
            for index in waiting:
                time.sleep(SETTLE)
                began = time.perf_counter()
                if index in processes:
                    print(file=processes[index].stdin, flush=True)
                else:
                    processes[index] = stack.enter_context(_start(*jobs[index], errors))
                process = processes[index]
                said = next((line for line in process.stdout if line.startswith(_MARK)), None)
                result = said and json.loads(said.removeprefix(_MARK))
                if result or not said:
                    process.communicate()
                    if process.returncode or not result:
                        errors.seek(0)
                        raise ChildProcessError(f"{jobs[index][1]} failed:\n{errors.read()[-3000:]}")
                    results[index] |= result
                results[index]["process_seconds"] += time.perf_counter() - began
    return results


def _start(python, function, arguments, errors):
    code = f"import speed_jobs, turns; turns.serve(speed_jobs.{function}, {arguments!r})"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
    return subprocess.Popen([python, "-c", code], cwd=Path(__file__).parent, text=True, **pipes)


def serve(function, arguments):
    with tempfile.TemporaryDirectory() as folder:
        sys.path[0] = str(Path.cwd())
        os.chdir(folder)  # runs and logs go here
        _say(function(**arguments) | {"peak_mb": megabytes("VmHWM")})


def _say(message):
    print(f"\n{_MARK}{json.dumps(message)}", flush=True)


def _hand_over():
    _say(None)
    if not sys.stdin.readline():
        sys.exit("The driver has gone.")


def megabytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e6


class Clock:
    """Times `count` steps in blocks, and hands the machine over after each block."""

    def __init__(self, count, device="cpu"):
        self.block, self.device = count // BLOCKS, device
        self.times, self.memory, self.began = [], [], None

    def tick(self, done):
        """Call after each step, with the number done so far. Where that starts again from 1, so does the clock."""
        if done == 1:
            self.times, self.memory, self.began = [], [], None
        if done % self.block:
            return
        if self.device == "cuda":
            import torch

            torch.cuda.synchronize()
        if done > WARM_UP * self.block:
            self.times.append(1000 * (time.perf_counter() - self.began) / self.block)
            self.memory.append(megabytes("VmRSS"))
        _hand_over()
        self.began = time.perf_counter()

    def result(self):
        """The median leaves out the few blocks that hold a checkpoint, which a long run would spread thin."""
        assert len(self.times) >= TIMED, "The clock missed some steps."
        return {"ms": median(self.times), "blocks_ms": self.times, "blocks_mb": self.memory}
