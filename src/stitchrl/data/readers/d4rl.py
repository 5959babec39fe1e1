"""D4RL's locomotion logs by name, downloaded once."""

import os
import re
from pathlib import Path

import h5py
import pooch

from stitchrl.console import stderr
from stitchrl.data.storage import cache
from stitchrl.envs import catalog
from stitchrl.errors import StitchError, choices
from stitchrl.files import atomic, write_errors
from stitchrl.spaces import Environment

URL = "https://rail.eecs.berkeley.edu/datasets/offline_rl/gym_mujoco_v2"
CHECKSUMS = Path(__file__).with_suffix(".sha256")
ROBOTS = {"hopper": "Hopper-v4", "walker2d": "Walker2d-v4", "halfcheetah": "HalfCheetah-v4", "ant": "Ant-v4"}
QUALITIES = ("random", "medium", "expert", "medium-replay", "full-replay", "medium-expert")
NAMES = [f"{robot}-{quality}-v2" for robot in ROBOTS for quality in QUALITIES]


def fetch(name: str) -> tuple[Path, Environment]:
    """The cached file of a name such as "hopper-medium-v2", and the closest Gymnasium environment."""
    if name not in NAMES:
        raise StitchError(f"D4RL has no locomotion log {name!r}. {choices(name, NAMES)}")
    file, theirs = f"{re.sub('-(?!v2)', '_', name)}.hdf5", Path.home() / ".d4rl" / "datasets"
    usual = theirs if (theirs / file).exists() else cache.folder("d4rl", earlier=theirs)
    path = Path(os.environ.get("D4RL_DATASET_DIR") or usual).expanduser() / file
    if not path.exists():  # one that is there may be an earlier edition, which is not ours to replace
        _download(f"{os.environ.get('STITCHRL_D4RL_URL', URL).rstrip('/')}/{file}", path)
    return path, catalog.describe(ROBOTS[name.partition("-")[0]])


def _download(url: str, path: Path) -> None:
    (published := pooch.create(path.parent, "")).load_registry(CHECKSUMS)
    checksum = published.registry.get(path.name)
    stderr.print(f"Downloading {url} to {path}, once.{'' if checksum else ' No checksum is known for it.'}")
    download = pooch.HTTPDownloader(progressbar=stderr.is_terminal, timeout=60, chunk_size=1 << 20)
    with atomic(path) as partial:
        try:
            with write_errors(path):
                pooch.retrieve(url, checksum, partial.name, partial.parent, downloader=download)
            h5py.File(partial).close()  # even without a checksum, no cut file or error page enters the cache
        except StitchError:
            raise
        except (OSError, ValueError) as error:
            raise StitchError(
                f"Could not download {url}: {str(error).rstrip('.')}. Try again, point STITCHRL_D4RL_URL at "
                f"another mirror, or put the file at {path}."
            ) from error
