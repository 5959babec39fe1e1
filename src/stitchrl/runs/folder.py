"""A run's folder: it belongs to one log, method, seed and set of settings."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from stitchrl.errors import StitchError, check_version
from stitchrl.files import atomic, remove_leftovers
from stitchrl.storage import FORMAT_VERSION
from stitchrl.training.checkpoint import checkpoints

RUN_FILE = "run.json"
_LOCK_FILE = ".lock"
_LEFTOVERS = ".*.partial"
# What the methods with all of some settings did, before it became a setting with another default.
_ONCE_FIXED: dict[tuple[str, ...], dict[str, Any]] = {
    ("target_period", "independent"): {"penalty": "huber", "alpha": 0, "sparsity": 0, "favour_best": False},
    ("kl_weight", "attention_hidden"): {"even_share": 0},
}


def snapshot(folder: Path, step: int) -> Path:
    return folder / f"policy-{step}.safetensors"


def snapshots(folder: Path) -> list[Path]:
    """The policies that were kept on the way, the earliest first."""
    return sorted(folder.glob("policy-[0-9]*.safetensors"), key=lambda path: (len(path.name), path.name))


def read_run(folder: Path) -> dict[str, Any] | None:
    """The folder's record, or None if no run has saved anything there."""
    path = folder / RUN_FILE
    if not path.is_file():
        return None
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        check_version(path, record, FORMAT_VERSION)
        record["settings"]["steps"], record["identity"].keys()
    except json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError:
        raise StitchError(f"{path} is not a stitchrl run's record. Choose another --out.") from None
    for signs, fixed in _ONCE_FIXED.items():
        if all(sign in record["settings"] for sign in signs):
            record["settings"] = fixed | record["settings"]
    return record if checkpoints(folder) else None


@contextmanager
def open_run(
    folder: Path, identity: dict[str, Any], settings: dict[str, Any], notes: dict[str, Any]
) -> Iterator[None]:
    """Start a run in `folder`, or check that this is the same one, and keep other processes out meanwhile.

    `identity` and `settings` must match an earlier start's, but for a larger `steps`. `notes` are only stored.
    """
    if folder.exists() and not (folder / RUN_FILE).exists():
        ours = {folder / _LOCK_FILE, *folder.glob(_LEFTOVERS)}
        if folder.is_file() or set(folder.iterdir()) - ours:
            raise StitchError(f"{folder} exists and is not a run. Choose a new or empty folder for --out.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / _LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise StitchError(f"Another process is training in {folder}.") from None
    with held:
        if earlier := read_run(folder):
            _refuse_changes(folder, earlier["identity"], identity)
            _refuse_changes(folder, earlier["settings"], settings)
        remove_leftovers(folder)
        for leftover in [*folder.glob(_LEFTOVERS), *([] if earlier else snapshots(folder))]:
            if leftover.is_file():
                leftover.unlink()
        record = {"format_version": FORMAT_VERSION, "identity": identity, "settings": settings, **notes}
        with atomic(folder / RUN_FILE) as partial:
            partial.write_text(json.dumps(record, indent=2) + "\n")
        yield


def _refuse_changes(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    changes = [
        f"{key} was {before[key]!r} and is now {value!r}"
        for key, value in now.items()
        if key in before and before[key] != value and not (key == "steps" and value > before[key])
    ]
    if changes:
        raise StitchError(
            f"{folder} holds another run: {'; '.join(changes)}. "
            "Choose a new --out, or repeat the first command to resume. Only a larger --steps may differ."
        )
