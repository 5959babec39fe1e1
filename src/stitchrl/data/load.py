"""Opening a log, whatever its format."""

from pathlib import Path
from typing import Any

import h5py

from stitchrl.data.build import build
from stitchrl.data.dataset import Dataset
from stitchrl.data.options import Options
from stitchrl.data.readers import arrays


def load(source: Any, **choices: Any) -> Dataset:
    if isinstance(source, Dataset):
        return source
    options, path = Options(**choices), Path(source)
    if not h5py.is_hdf5(path):
        return build(arrays.read_npz(path, options), options)
    with h5py.File(path) as file:
        rows = arrays.read_named(
            list(file), lambda n: file[n][()], lambda n: file[n].nbytes, str(path), "HDF5", options
        )
    return build(rows, options)
