"""Opening .npz, .npy and pickle files, whose objects are read without running code."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from stitchrl.data.readers import pickles
from stitchrl.data.readers.memory import Budget
from stitchrl.data.readers.stored import Arrays, StoredArray
from stitchrl.errors import StitchError

NPY = b"\x93NUMPY"
COMPRESSED: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh9": bz2.open, b"\xfd7zXZ": lzma.open}


def npz_members(archive: zipfile.ZipFile, source: str) -> Arrays:
    """Empty for any other zip archive."""
    members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
    return {
        member.filename.removesuffix(".npy"): _npy(partial(archive.open, member), member.file_size, source)
        for member in members
        if not member.filename.startswith("__MACOSX/")
    }


def npy(path: Path) -> StoredArray:
    return _npy(lambda: path.open("rb"), path.stat().st_size, str(path))


def npy_header(file: IO[bytes] | gzip.GzipFile) -> tuple[Any, ...]:
    """-> the shape, whether it is stored by column, and the type."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def open_npy(path: Path) -> Any:
    array = npy(path)
    if not (array.dtype.hasobject or array.dtype.names):
        raise StitchError(
            f"{path} holds one array, of shape {array.shape}, which is not a whole log. Give the folder that has "
            "observations.npy, actions.npy and rewards.npy, or save them together with numpy.savez."
        )
    Budget(path).take(array.nbytes)
    return array.read()


def is_pickle(path: Path) -> bool:
    with _opener(path)(path, "rb") as file:
        start = file.read(1)
    is_named_so = bool({".pkl", ".pickle"} & set(path.suffixes))  # protocols 0 and 1 have no mark
    return start == b"\x80" or (is_named_so and start in (b"(", b"}", b"]", b"c"))


def open_pickle(path: Path) -> Any:
    """Pickles that were appended to one file are a list."""
    budget, opener, found = Budget(path), _opener(path), []
    with opener(path, "rb") as file:
        if opener is not open:
            packed, file = file, io.BytesIO()
            while block := packed.read(1 << 24):
                budget.take(file.write(block))
        budget.take(size := file.seek(0, io.SEEK_END))
        file.seek(0)
        while file.tell() < size:
            found.append(pickles.load(file, size, str(path), budget))
    if len(found) == 1:
        return found[0]
    return [item for content in found for item in (content if isinstance(content, list) else [content])]


def _opener(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(5)
    return next((opener for mark, opener in COMPRESSED.items() if start.startswith(mark)), open)


def _npy(open_file: Callable[[], IO[bytes]], size: int, source: str) -> StoredArray:
    with open_file() as file:
        shape, _, dtype = npy_header(file)

    def read() -> Any:
        with open_file() as file:
            if dtype.hasobject:
                npy_header(file)
                (budget := Budget(source)).take(size)
                return pickles.load(io.BytesIO(file.read()), size, source, budget)
            array = np.lib.format.read_array(file, allow_pickle=False)
        return {name: array[name] for name in dtype.names} if dtype.names else array

    return StoredArray(shape, dtype, read)
