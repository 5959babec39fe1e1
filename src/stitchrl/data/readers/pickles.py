"""Pickles of arrays, such as the Decision Transformer's, opened without running anything that they name."""

import io
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.options import Options
from stitchrl.data.readers import arrays, memory
from stitchrl.data.readers.rows import Rows
from stitchrl.errors import StitchError


def read(path: Path, options: Options) -> Rows:
    memory.Budget(path).take(2 * path.stat().st_size)
    with path.open("rb") as file:
        content = _load(file, str(path))
    if isinstance(content, dict):
        rows = arrays.read_mapping(content, str(path), options)
    elif isinstance(content, list) and content and all(isinstance(episode, dict) for episode in content):
        rows = arrays.read_episodes(content, str(path), options)
    else:
        raise StitchError(
            f"{path} holds neither a dict of arrays nor a list of such dicts, one for each episode."
        )
    rows.format = f"pickled {rows.format}"
    return rows


def loads(data: bytes, source: str) -> Any:
    return _load(io.BytesIO(data), source)


def _load(file: IO[bytes], source: str) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (stand_in := STAND_INS.get(f"{module.replace('._core', '.core')}.{name}")) is None:
                raise StitchError(
                    f"{source} asks for {module}.{name}. A pickle may hold only lists, dicts and NumPy "
                    "arrays of numbers, because anything else could run code."
                )
            return stand_in

    return _resolve(Unpickler(file).load())


# NumPy's own constructors trust their input, so a pickle never reaches them. It fills these instead.
class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: object) -> None:
        self.value: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        is_objects = isinstance(data, list)
        self.value = data if is_objects else _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> NDArray[Any]:
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order)  # refuses a dtype of objects


def _resolve(value: Any) -> Any:
    if isinstance(value, _Array):
        return _resolve(value.value)
    if isinstance(value, dict):
        return {key: _resolve(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_resolve, value))
    return value


STAND_INS = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: _from_buffer(data, dtype, (), "C")[()],
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # protocol 2 stores bytes so
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda *_: {},
    "builtins.list": list,
}
