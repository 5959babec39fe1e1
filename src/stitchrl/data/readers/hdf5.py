"""Reading HDF5 quickly: small arrays without h5py's wrappers, and compressed ones on every core."""

import math
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from stitchrl.data.readers.memory import Budget
from stitchrl.errors import StitchError

LARGE = 1 << 20  # bytes


class File(h5py.File):  # type: ignore[misc]
    def __init__(self, path: Path) -> None:
        super().__init__(path, "r")
        self.budget = Budget(path)

    def arrays(self) -> list[str]:
        """The paths of all datasets that have rows."""
        names: list[str] = []
        self.visit(names.append)
        return [name for name in names if getattr(self[name], "shape", ())]

    def read(self, name: str) -> NDArray[Any]:
        dataset = h5py.h5d.open(self.id, name.encode())
        shape, dtype = dataset.shape, dataset.dtype
        size = math.prod(shape) * dtype.itemsize
        self.budget.take(size)
        if dtype.hasobject:  # text or JPEG frames
            return self[name][()]
        if size > LARGE and not dataset.get_storage_size():
            raise StitchError(
                f"{self.filename} declares {name!r} with shape {shape}, but holds no data for it."
            )
        array = np.empty(shape, dtype)
        if size <= LARGE or not _inflate(self[name], array):
            dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
        return array


def _inflate(dataset: h5py.Dataset, array: NDArray[Any]) -> bool:
    """Fill `array` from a gzipped dataset, which HDF5 would do on one core. False for other layouts."""
    layout = dataset.id.get_create_plist()
    filters = [layout.get_filter(index)[0] for index in range(layout.get_nfilters())]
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
