"""A run's folder: it belongs to one log, method, seed and set of settings."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from stitchrl.errors import StitchError, check_version
from stitchrl.files import is_scratch, write_errors
from stitchrl.outputs import RUN_FILE as RUN_FILE
from stitchrl.outputs import RUN_RECORD
from stitchrl.storage import CHECKPOINT, FORMAT_VERSION, POLICY
from stitchrl.training.checkpoint import checkpoints, owner

CHOICE, CANDIDATES = "auto", "candidates"  # the method of a run that chose among several, and their folder
CHOICE_FILE = "choice.json"
_LOCK_FILE = ".lock"
_SNAPSHOT = re.compile(r"policy-\d+\.safetensors")
# What the methods with all of some settings did, before it became a setting with another default.
_ONCE_FIXED: dict[tuple[str, ...], dict[str, Any]] = {
    ("target_period", "independent"): {"penalty": "huber", "alpha": 0, "sparsity": 0, "favour_best": False},
    ("kl_weight", "attention_hidden"): {"even_share": 0},
    **{(sign,): {"modes": 1} for sign in ("top_percent", "context")},
    **{(sign,): {"modes": 1, "caution": 0} for sign in ("max_weight", "target_noise", "focus")},
    **{(sign,): {"bounded": False} for sign in ("target_rate", "critic_hidden")},
}


def snapshot(folder: Path, step: int) -> Path:
    return folder / f"policy-{step}.safetensors"


def trained_in(folder: Path) -> Path:
    """The folder with the metrics and earlier policies of this one's policy: its own, or its chosen candidate's."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return folder / CANDIDATES / Path(json.loads((folder / CHOICE_FILE).read_bytes())["candidate"]).name
    return folder


def snapshots(folder: Path) -> list[Path]:
    """The policies that were kept on the way, the earliest first."""
    kept = (path for path in folder.glob("policy-*") if _SNAPSHOT.fullmatch(path.name))
    return sorted(filter(POLICY.is_ours, kept), key=lambda path: (len(path.name), path.name))


def read_run(folder: Path) -> dict[str, Any] | None:
    """The folder's record, or None if no policy or checkpoint has been saved under it."""
    path = folder / RUN_FILE
    if not path.is_file():
        return None
    if not RUN_RECORD.is_ours(path):
        raise StitchError(f"{path} is not a stitchrl run's record. Choose another --out.")
    record: dict[str, Any] = json.loads(path.read_bytes())
    check_version(path, record, FORMAT_VERSION)
    for signs, fixed in _ONCE_FIXED.items():
        if all(sign in record["settings"] for sign in signs):
            record["settings"] = fixed | record["settings"]
    whole = (file for file in folder.rglob("*.safetensors") if not is_scratch(file.parent))
    return record if any(POLICY.is_ours(file) or CHECKPOINT.is_ours(file) for file in whole) else None


@contextmanager
def claim_folder(folder: Path, identity: Mapping[str, Any], settings: Mapping[str, Any]) -> Iterator[str]:
    """Check that `folder` is free or holds this very run, and keep other processes out meanwhile. Yields its id.

    `identity` and `settings` must match an earlier start's, but for a larger `steps`.
    """
    if folder.exists() and not (folder / RUN_FILE).exists() and not _is_empty(folder):
        raise StitchError(f"{folder} exists and is not a run. Choose a new or empty folder for --out.")
    read_run(folder)  # someone else's run.json is refused before a lock is left beside it
    with write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(folder / _LOCK_FILE).acquire(timeout=0)
        except Timeout:
            raise StitchError(f"Another process is training in {folder}.") from None
    with held:
        if earlier := read_run(folder):
            _refuse_other_runs(folder, earlier, identity, settings)
        # The id is kept from the first start, since later releases add settings.
        run = (earlier or {}).get("id") or _new_id(identity, settings)
        for path in checkpoints(folder):
            if owner(path) not in (None, run):
                raise StitchError(
                    f"{path} belongs to a run with another log, method, seed or setting. Move it out of the folder."
                )
        yield run


def write_run(folder: Path, identity: Mapping[str, Any], settings: Mapping[str, Any], **notes: Any) -> None:
    record = {"format_version": FORMAT_VERSION, "identity": identity, "settings": settings, **notes}
    RUN_RECORD.write(folder / RUN_FILE, json.dumps(record, indent=2).encode() + b"\n")


@contextmanager
def open_run(
    folder: Path, identity: Mapping[str, Any], settings: Mapping[str, Any], notes: Mapping[str, Any]
) -> Iterator[None]:
    """Claim `folder` and write its record. `notes` are only stored."""
    with claim_folder(folder, identity, settings):
        write_run(folder, identity, settings, **notes)
        yield


def _new_id(identity: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    text = json.dumps([identity, {**settings, "steps": None}], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_empty(folder: Path) -> bool:
    """But for what a run leaves when it is killed before its record is written."""
    return folder.is_dir() and all(
        is_scratch(path) or (path.name == _LOCK_FILE and not path.stat().st_size) for path in folder.iterdir()
    )


def _refuse_other_runs(
    folder: Path, earlier: Mapping[str, Any], identity: Mapping[str, Any], settings: Mapping[str, Any]
) -> None:
    if ("algo" in identity) != ("algo" in earlier["identity"]):
        raise StitchError(f"{folder} holds the work of another command. Choose another --out.")
    if changes := _changes(earlier["identity"], identity) or _changes(earlier["settings"], settings):
        raise StitchError(
            f"{folder} holds another run: {changes}. "
            "Choose a new --out, or repeat the first command to resume. Only a larger --steps may differ."
        )


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """A key that only one side has came with another release."""
    return "; ".join(
        f"{key} was {before[key]!r} and is now {value!r}"
        for key, value in json.loads(json.dumps(now)).items()
        if key in before and before[key] != value and not (key == "steps" and value > before[key])
    )
