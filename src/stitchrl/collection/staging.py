"""The folder beside a log that holds its online learner until the log is whole."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stitchrl.data.load import load
from stitchrl.errors import StitchError
from stitchrl.files import is_scratch, remove_leftovers, write_errors
from stitchrl.outputs import Output
from stitchrl.runs.folder import RUN_FILE, open_run, read_run
from stitchrl.training.checkpoint import checkpoints

HISTORY = "history"  # what the learner saw, where that is not the log itself

# A run that `train` made has a record of the same name, and can have the folder's name too.
_RECORD = Output(
    "the record of an unfinished log",
    lambda path: "first_episode_seed" in json.loads(path.read_bytes())["identity"],
)


def earlier_recipe(path: Path) -> dict[str, Any]:
    """Of the log that was begun at `path`, if any."""
    begun = read_run(_beside(path))
    return begun["identity"] if begun else _saved_recipe(path)


@contextmanager
def staging_folder(path: Path | None, recipe: dict[str, Any], repeatable: bool) -> Iterator[Path | None]:
    """Check that `path` is free or holds this very log, and yield a folder that lasts until the log is whole."""
    if path is None:
        yield None
        return
    if path.is_file() or not all(map(is_scratch, path.glob("*"))):
        earlier = _saved_recipe(path)
        if changed := [key for key in recipe if earlier.get(key) != recipe[key]]:
            what = f"a log with another {changed[0]}" if earlier else "something that `collect` did not make"
            raise StitchError(f"{path} holds {what}. Choose another --out.")
        if not repeatable:
            raise StitchError(f"{path} holds a log that a Python function shaped, so it cannot be resumed.")
    if read_run(work := _beside(path)) and not repeatable:
        raise StitchError(f"{work} holds a learner that a Python function shaped, so it cannot be resumed.")
    for folder in (path.parent, path, path / "data"):
        remove_leftovers(folder)
    begun = whole = False
    try:
        with write_errors(work), open_run(work, recipe, {"steps": recipe["steps"]}, notes={}):
            begun = True
            yield work
        whole = True
    finally:
        if whole or (begun and not checkpoints(work)):
            _clear(work)


def _beside(path: Path) -> Path:
    work = path.with_name(f"{path.name}.unfinished")
    if (work / RUN_FILE).exists() and not _RECORD.is_ours(work / RUN_FILE):
        raise StitchError(
            f"{work} holds something that `collect` did not make, and it needs that name until the log is "
            "whole. Choose another --out."
        )
    return work


def _saved_recipe(path: Path) -> dict[str, Any]:
    return load(path).recipe if (path / "data").is_dir() else {}


def _clear(work: Path) -> None:
    """Whatever else was put there stays."""
    for file in (*checkpoints(work), work / RUN_FILE, work / ".lock"):
        file.unlink(missing_ok=True)
    for folder in (
        *filter(is_scratch, [*work.glob("*"), *work.glob(f"{HISTORY}/*")]),
        work / HISTORY / "data",
    ):
        shutil.rmtree(folder, ignore_errors=True)
    for folder in (work / HISTORY, work):
        with suppress(OSError):
            folder.rmdir()
