"""Writing files and folders so that a kill or a full disk never leaves half of one."""

import errno
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex

from filelock import FileLock

from stitchrl.console import stderr
from stitchrl.errors import FileInUse, StitchError

_SCRATCH = re.compile(r"\.stitchrl-[0-9a-f]{16}\.partial")
_LOCK = ".stitchrl-lock"
_MOMENT = 60.0  # seconds: far longer than a writer takes from making its scratch folder to locking it
_PAUSES = (0.01, 0.1, 0.4, 1.5)  # seconds between tries to replace a file that is open
_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_FORBIDDEN = {errno.EACCES, errno.EPERM, errno.EROFS}


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path. The file or folder made there takes the place of `path` once it is whole.

    It replaces any file, so a path that a user can name goes through `Output.writing` instead.
    """
    with write_errors(path):
        path = path.resolve()  # a link stays a link
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_leftovers(path.parent)
        (scratch := path.with_name(f".stitchrl-{token_hex(8)}.partial")).mkdir()
        try:
            with FileLock(scratch / _LOCK):  # the system frees it when a process is killed
                yield (partial := scratch / path.name)
                _flush(partial)
                if path.exists():
                    shutil.copymode(path, partial)
                _replace(partial, path)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    """Name `path` and the mend where the disk is full or closed to us."""
    try:
        yield
    except OSError as error:
        if error.errno not in _FULL | _FORBIDDEN:
            raise
        mend = "Free some space and repeat the command" if error.errno in _FULL else "Choose another place"
        raise StitchError(f"{path} cannot be written: {os.strerror(error.errno)}. {mend}.") from error


@contextmanager
def unless_in_use() -> Iterator[None]:
    """For a save that a later one makes up for."""
    try:
        yield
    except FileInUse:
        stderr.print("Note: A save was skipped, because another program has the file open.")


def is_scratch(path: Path) -> bool:
    """Whether `atomic` made this folder. Those who list a folder pass over it."""
    return bool(_SCRATCH.fullmatch(path.name))


def remove_leftovers(folder: Path) -> None:
    """Remove the scratch folders of writers that were killed."""
    for scratch in filter(is_scratch, folder.glob(".stitchrl-*")):
        with suppress(OSError):  # its writer holds the lock, or has just finished
            if len(list(scratch.iterdir())) > 1 or time.time() - scratch.stat().st_mtime > _MOMENT:
                FileLock(scratch / _LOCK).acquire(timeout=0).lock.release()
                shutil.rmtree(scratch)


def _flush(partial: Path) -> None:
    for path in filter(Path.is_file, [partial, *partial.rglob("*")]):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _replace(partial: Path, path: Path) -> None:
    """Windows cannot rename over an empty folder, nor over a file while anyone has it open."""
    if partial.is_dir() and path.is_dir():
        path.rmdir()
    for pause in _PAUSES:
        with suppress(PermissionError):
            partial.replace(path)
            return
        time.sleep(pause)
    raise FileInUse(f"{path} cannot be replaced. Close the program that has it open, and repeat the command.")
