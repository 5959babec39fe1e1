"""Reading HDF5 quickly: small arrays without h5py's wrappers, and compressed ones on every core."""

import math
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from stitchrl.data.readers.memory import Budget
from stitchrl.data.readers.pickles import MOST_NESTED
from stitchrl.data.readers.stored import Arrays, StoredArray
from stitchrl.errors import StitchError

LARGE = 1 << 20  # bytes


class File(h5py.File):  # type: ignore[misc]
    def __init__(self, path: Path) -> None:
        try:
            super().__init__(path, "r")
        except BlockingIOError as error:
            raise StitchError(
                f"{path} is open for writing in another program. Close it there first."
            ) from error
        self.budget = Budget(path)

    def arrays(self) -> Arrays:
        """All datasets by their paths. Links to groups or to other files are single values."""
        found: Arrays = {}

        def visit(name: str, link: Any) -> bool | None:
            if name.count("/") > MOST_NESTED:
                return True  # which ends the walk
            item = None if isinstance(link, h5py.ExternalLink) else self.get(name)
            if isinstance(item, h5py.Dataset):
                found[name] = StoredArray(item.shape or (), item.dtype, partial(self.read, name))
            elif not isinstance(link, h5py.HardLink):
                found[name] = None
            return None

        if self.visititems_links(visit):
            raise StitchError(f"The groups of {self.filename} are nested over {MOST_NESTED} deep.")
        return found

    def read(self, name: str) -> Any:
        try:
            return self._read(name)
        except KeyError as error:
            raise StitchError(
                f"{self.filename} has no array {name!r}, or its entry is unreadable."
            ) from error
        except OSError as error:
            if absent := [code for code in _filters(self[name]) if not h5py.h5z.filter_avail(code)]:
                raise StitchError(
                    f"{self.filename}: {name!r} is compressed by HDF5's plug-in {absent[0]}. Save it with gzip, or "
                    "import hdf5plugin before loading it."
                ) from error
            raise

    def _read(self, name: str) -> Any:
        dataset = h5py.h5d.open(self.id, name.encode())
        shape, dtype = dataset.shape, dataset.dtype
        size = math.prod(shape) * dtype.itemsize
        self.budget.take(size)
        if dtype.hasobject:  # text or JPEG frames
            return self[name][()]
        if size > LARGE and not dataset.get_storage_size() and not self[name].is_virtual:
            raise StitchError(
                f"{self.filename} declares {name!r} with shape {shape}, but holds no data for it."
            )
        array = np.empty(shape, dtype)
        if size <= LARGE or not _inflate(self[name], array):
            dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
        return {field: array[field] for field in dtype.names} if dtype.names else array


def _filters(dataset: h5py.Dataset) -> list[int]:
    layout = dataset.id.get_create_plist()
    return [layout.get_filter(index)[0] for index in range(layout.get_nfilters())]


def _inflate(dataset: h5py.Dataset, array: NDArray[Any]) -> bool:
    """Fill `array` from a gzipped dataset, which HDF5 would do on one core. False for other layouts."""
    filters = _filters(dataset)
    shuffled = filters == [h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE]
    if not (shuffled or filters == [h5py.h5z.FILTER_DEFLATE]):
        return False
    stored: list[Any] = []
    dataset.id.chunk_iter(stored.append)
    shape, handle = dataset.chunks, dataset.id
    size = math.prod(shape) * array.itemsize
    expected = math.prod(math.ceil(whole / part) for whole, part in zip(array.shape, shape, strict=True))
    if len(stored) != expected or any(chunk.filter_mask for chunk in stored):
        return False

    def fill(corner: tuple[int, ...]) -> None:
        inflater = zlib.decompressobj()
        data = np.frombuffer(inflater.decompress(handle.read_direct_chunk(corner)[1], size + 1), np.uint8)
        if not inflater.eof:
            raise zlib.error("a chunk is cut short or too long")
        if shuffled:
            data = np.stack(list(data.reshape(array.itemsize, -1)), axis=1)
        target = array[
            tuple(slice(start, start + extent) for start, extent in zip(corner, shape, strict=True))
        ]
        target[...] = data.view(array.dtype).reshape(shape)[tuple(map(slice, target.shape))]

    # Each thread takes a run of rows, so that no two write to the same cache lines.
    corners, threads = sorted(chunk.chunk_offset for chunk in stored), min(8, os.cpu_count() or 1)
    share = math.ceil(len(corners) / threads)
    with ThreadPoolExecutor(threads) as pool:
        list(
            pool.map(
                lambda start: [*map(fill, corners[start : start + share])], range(0, len(corners), share)
            )
        )
    return True
