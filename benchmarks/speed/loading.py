"""How fast logs load, and in how much memory. Prints Markdown tables.

    python benchmarks/speed/loading.py [--peer PYTHON]

PYTHON is an interpreter that has d3rlpy and Minari. Each run is timed in a new process, after its imports.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import polars as pl

import stitchrl

ROWS, LENGTH = 1_000_000, 1000

MEASURE = """
import json, re, sys, time
path = sys.argv[1]
{setup}
wall, cpu = time.perf_counter(), time.process_time()
{work}
wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
peak = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(json.dumps([wall, cpu, peak]))
"""
OURS = "from stitchrl import inspect, load; import stitchrl.data.tables.reader"
PEER = "import d3rlpy, h5py, minari, numpy as np"

# What d3rlpy.datasets.get_d4rl and get_minari do, less making the environment. D4RL's own loader reads
# every array in the file; this reads only the five that d3rlpy keeps.
PEER_D4RL = """
with h5py.File(path) as file:
    names = ("observations", "actions", "rewards", "terminals", "timeouts")
    d3rlpy.dataset.MDPDataset(**{name: file[name][:] for name in names})
"""
PEER_MINARI = """
episodes = list(minari.MinariDataset(path + "/data"))
names = ("observations", "actions", "rewards", "terminations", "truncations")
d3rlpy.dataset.MDPDataset(*(np.concatenate([getattr(e, name) for e in episodes]) for name in names))
"""


def measure(python: str, setup: str, work: str, path: Path, repeats: int = 3) -> list[float]:
    """Seconds, CPU seconds and peak bytes of the fastest run."""
    command = [python, "-c", MEASURE.format(setup=setup, work=work), str(path)]
    runs = [subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(repeats)]
    return min(json.loads(run.stdout.splitlines()[-1]) for run in runs)


def walks(rng: np.random.Generator, width: int, rows: int) -> np.ndarray:
    """[E, LENGTH + 1, width]: a random walk for each episode."""
    return rng.standard_normal((rows // LENGTH, LENGTH + 1, width), dtype=np.float32).cumsum(axis=1)


def write_csv(path: Path, pieces: int, rows: int = ROWS) -> None:
    """`pieces` × `rows` rows of 25 columns: episode, time, 18 observations, 3 actions, reward and terminal."""
    rng, step = np.random.default_rng(0), np.arange(rows)
    with path.open("wb") as file:
        for piece in range(pieces):
            observations = walks(rng, 18, rows)[:, :-1].reshape(rows, -1)
            columns = {"episode": (piece * rows + step) // LENGTH, "time": step % LENGTH}
            columns |= {f"sensor_{index}": column for index, column in enumerate(observations.T)}
            columns |= {f"action_{index}": rng.uniform(-1, 1, rows) for index in range(3)}
            columns |= {"reward": rng.normal(size=rows), "terminal": 1 * (step % (2 * LENGTH) == LENGTH - 1)}
            pl.DataFrame(columns).write_csv(file, include_header=piece == 0, float_precision=5)


def write_d4rl(path: Path, rows: int = ROWS) -> None:
    """The layout, compression and default size of halfcheetah-medium-v2."""
    rng = np.random.default_rng(0)
    states = walks(rng, 17, rows)
    arrays = {
        "observations": states[:, :-1].reshape(rows, -1),
        "next_observations": states[:, 1:].reshape(rows, -1),
        "actions": rng.uniform(-1, 1, (rows, 6)).astype(np.float32),
        "rewards": rng.standard_normal(rows, dtype=np.float32),
        "terminals": np.zeros(rows, dtype=bool),
        "timeouts": np.arange(rows) % LENGTH == LENGTH - 1,
    }
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression="gzip")


def write_minari(path: Path, d4rl: Path) -> None:
    """The same steps as Minari's collector stores them: in chunks, with float64 observations."""
    stitchrl.load(d4rl).save(path)
    main = path / "data" / "main_data.hdf5"
    with h5py.File(main.rename(path / "ours.hdf5")) as ours, h5py.File(main, "w") as file:
        for episode, group in ours.items():
            for name in ("observations", "actions", "rewards", "terminations", "truncations"):
                array = group[name][()]
                wide = array.astype(np.float64) if name in ("observations", "rewards") else array
                file.create_dataset(f"{episode}/{name}", data=wide, maxshape=(None, *array.shape[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer", metavar="PYTHON")
    peer = parser.parse_args().peer
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(
            "| CSV of 25 columns, loaded and audited | Seconds | CPU seconds | Peak MB | Peak / float32 "
            "data |"
        )
        print("|---|---|---|---|---|")
        for millions in (1, 10):
            write_csv(folder / "log.csv", millions)
            wall, cpu, peak = measure(sys.executable, OURS, "inspect(path)", folder / "log.csv", 2)
            ratio = peak / (millions * ROWS * 25 * 4)
            print(f"| {millions * ROWS:,} rows | {wall:.2f} | {cpu:.2f} | {peak / 1e6:,.0f} | {ratio:.1f} |")

        write_d4rl(folder / "d4rl.hdf5")
        write_minari(folder / "minari", folder / "d4rl.hdf5")
        print("\n| A million steps, loaded | stitchrl, seconds (CPU) | d3rlpy, seconds (CPU) | Speed-up |")
        print("|---|---|---|---|")
        for label, path, work in [("D4RL HDF5", "d4rl.hdf5", PEER_D4RL), ("Minari", "minari", PEER_MINARI)]:
            wall, cpu, _ = measure(sys.executable, OURS, "load(path)", folder / path)
            theirs = "not run | "
            if peer:
                peer_wall, peer_cpu, _ = measure(peer, PEER, work, folder / path, 2)
                theirs = f"{peer_wall:.2f} ({peer_cpu:.2f}) | {peer_wall / wall:.1f}x"
            print(f"| {label} | {wall:.2f} ({cpu:.2f}) | {theirs} |")


if __name__ == "__main__":
    main()
