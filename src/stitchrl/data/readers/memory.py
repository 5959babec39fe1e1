"""Refusing, before anything is allocated, a file that declares more data than there is memory for."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil

from stitchrl.errors import StitchError


def available() -> int:
    """The bytes that this process can still take, within the limits of the machine and of its container."""
    limits = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        if (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            limits.append(address_space - process.memory_info().vms)
        with suppress(OSError, ValueError):  # no container, or "max"
            limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) - process.memory_info().rss)
    return min(limits)


class Budget:
    """Counts what is read from one source against the memory that was free at the start."""

    def __init__(self, source: object) -> None:
        self.source, self.free, self.taken = source, available(), 0

    def take(self, size: int) -> None:
        self.taken += size
        if self.taken > self.free:
            raise StitchError(
                f"{self.source} declares at least {self.taken / 1e9:,.1f} GB of arrays, but only "
                f"{self.free / 1e9:,.1f} GB of memory is free. If it is not damaged, use a part of it."
            )
