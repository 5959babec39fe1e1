"""D4RL's locomotion logs by name, downloaded once."""

import os
import re
import shutil
import urllib.request
from http.client import HTTPException
from pathlib import Path

import h5py
from rich.progress import wrap_file

from stitchrl.console import stderr
from stitchrl.envs import catalog
from stitchrl.errors import StitchError, choices
from stitchrl.files import atomic
from stitchrl.spaces import Environment

URL = "http://rail.eecs.berkeley.edu/datasets/offline_rl/gym_mujoco_v2"
ROBOTS = {"hopper": "Hopper-v4", "walker2d": "Walker2d-v4", "halfcheetah": "HalfCheetah-v4", "ant": "Ant-v4"}
QUALITIES = ("random", "medium", "expert", "medium-replay", "full-replay", "medium-expert")
NAMES = [f"{robot}-{quality}-v2" for robot in ROBOTS for quality in QUALITIES]


def fetch(name: str) -> tuple[Path, Environment]:
    """The cached file of a name such as "hopper-medium-v2", and the closest Gymnasium environment."""
    if name not in NAMES:
        raise StitchError(f"D4RL has no locomotion log {name!r}. {choices(name, NAMES)}")
    cache = Path(os.environ.get("D4RL_DATASET_DIR") or Path.home() / ".d4rl" / "datasets")
    path = cache / f"{re.sub('-(?!v2)', '_', name)}.hdf5"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        _download(f"{os.environ.get('STITCHRL_D4RL_URL', URL).rstrip('/')}/{path.name}", path)
    return path, catalog.describe(ROBOTS[name.partition("-")[0]])


def _download(url: str, path: Path) -> None:
    try:
        with atomic(path) as partial, urllib.request.urlopen(url, timeout=60) as response:
            size = int(response.headers.get("Content-Length", 0))
            progress = wrap_file(response, size, description=path.name, console=stderr)
            with progress as stream, partial.open("wb") as file:
                shutil.copyfileobj(stream, file, 1 << 20)
            h5py.File(partial).close()  # a cut download or an error page must not enter the cache
    except (OSError, HTTPException, ValueError) as error:
        raise StitchError(
            f"Could not download {url}: {error}. Try again, set STITCHRL_D4RL_URL to a mirror, "
            f"or put the file at {path}."
        ) from error
