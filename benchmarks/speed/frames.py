"""Train on a frame store that is ten times larger than the memory allowed for it.

    python benchmarks/speed/frames.py FOLDER [--gigabytes 5] [--steps 500]

Writes a store of made-up frames in FOLDER, and trains default EDT on it. The allowance is a tenth of the store.
Half of it caps the growth of the process's own memory, from before the log is opened. The other half is for the
page cache: the store is dropped from it whenever that much has been read from the disk. It needs Linux.
"""

import argparse
import mmap
import os
import resource
import time
from pathlib import Path

import numpy as np
import psutil
import torch

import stitchrl
from stitchrl.catalogue import find
from stitchrl.data import atari, frame_store
from stitchrl.training.trainer import Trainer
from stitchrl.training.update import Update

GAME_STEPS = 2000


def write_store(path, size):
    random = np.random.default_rng(0)
    frames = random.integers(256, size=(GAME_STEPS, 84, 84), dtype=np.uint8)
    games = (
        atari.episode(
            "Pong", frames, random.integers(2, size=GAME_STEPS), random.normal(size=GAME_STEPS), True
        )
        for _ in range(int(size / frames.nbytes) + 1)
    )
    frame_store.write(path, games)


def forget(path, frames):
    """Out of the page cache, so that every frame comes from the disk again."""
    frames._mmap.madvise(mmap.MADV_DONTNEED)
    for file in path.iterdir():
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def updater(data):
    edt = find("edt", "discrete")
    return Update(Trainer(edt, edt.resolve(None, {}, [data]), {"": data}, torch.device("cpu")).learner)


def train(path, allowed, steps):
    warm = updater(stitchrl.collect("Atari/Pong-v0", quality="random", steps=200, quiet=True))
    for step in range(10):  # PyTorch's own memory is not the store's
        warm(step)
    del warm
    process = psutil.Process()
    limit = process.memory_info().data + allowed // 2
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))

    data = stitchrl.load(path)
    update, waits, times = updater(data), [], []
    fetch = update.learner.fetch

    def timed_fetch():
        began = time.perf_counter()
        fetched = fetch()
        waits.append(time.perf_counter() - began)
        return fetched

    update.learner.fetch = timed_fetch
    forget(path, data.observations)
    first = dropped_at = process.io_counters().read_bytes
    for step in range(steps):
        began = time.perf_counter()
        update(step)
        times.append(time.perf_counter() - began)
        if process.io_counters().read_bytes - dropped_at > allowed // 2:
            forget(path, data.observations)
            dropped_at = process.io_counters().read_bytes
    print(f"The store has {data.observations.nbytes / 1e9:.1f} GB, and {allowed / 1e9:.1f} GB were allowed")
    print(
        f"{(process.io_counters().read_bytes - first) / steps / 1e6:.1f} MB were read from the disk an update"
    )
    print(f"{np.mean(times) * 1000:.1f} ms an update, of which sampling takes {sum(waits) / sum(times):.1%}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gigabytes", type=float, default=5)
    parser.add_argument("--steps", type=int, default=500)
    given = parser.parse_args()
    store, size = given.folder / "store", given.gigabytes * 1e9
    if not store.exists():
        write_store(store, size)
        os.sync()
    train(store, int(size / 10), given.steps)


if __name__ == "__main__":
    main()
