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


def reserve(size: int, source: object) -> None:
    if size > (free := available()):
        raise StitchError(
            f"{source} declares {size / 1e9:,.1f} GB of arrays, but {free / 1e9:,.1f} GB of memory is free. "
            "If the file is not damaged, read a part of it or use a larger machine."
        )
