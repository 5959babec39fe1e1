"""Pickles of arrays, opened without importing or running anything that they name."""

import io
import pickle
import pickletools
import re
from functools import lru_cache
from types import SimpleNamespace
from typing import IO, Any

import numpy as np

from stitchrl.data.readers.memory import Budget
from stitchrl.errors import StitchError

MOST_NESTED = 32
MOST_IN_KEY = 100  # values in a tuple that is a key
# Objects of these modules are read as dicts of their attributes.
RECORDS = re.compile(
    r"(stable_baselines3|imitation\.data|gym(nasium)?\.spaces|numpy\.random|datetime|pathlib)\..*|torch\.device"
)

# By length, the bytes around the payload of a pickle that passed. A log's packed cells differ in nothing else.
_checked: dict[int, tuple[bytes, bytes]] = {}


class Attributes(dict[Any, Any]):
    """What an object held."""

    class_name = ""


def load(file: IO[bytes], size: int, source: str, budget: Budget) -> Any:
    """The next pickle in a file of `size` bytes."""
    start = file.tell()
    _check(file, size, source)
    file.seek(start)
    return _Unpickler(file, size, source, budget).plain()


def loads(data: bytes, source: str) -> Any:
    around = _checked.get(len(data))
    if not (around and data.startswith(around[0]) and data.endswith(around[1])):
        start, end = _check(io.BytesIO(data), len(data), source)
        if len(data) - (end - start) < 1000 and len(_checked) < 1000:
            _checked[len(data)] = data[:start], data[end:]
    return _Unpickler(io.BytesIO(data), len(data), source).plain()


def _check(file: IO[bytes], size: int, source: str) -> tuple[int, int]:
    """Refuse what would crash or stall Python's unpickler. -> where the longest run of bytes lies."""
    stack, marks, memo, payload = list[int](), list[int](), dict[int, int](), (0, 0)
    stream: Any = SimpleNamespace(
        read=file.read, readline=file.readline
    )  # `tell` would be asked at each step
    # The stack holds how many values hashing each object would visit, or 0 for a class.
    for opcode, argument, _ in pickletools.genops(stream):
        name, before = opcode.name, opcode.stack_before
        if name == "MARK":
            marks.append(len(stack))
        elif name == "MEMOIZE" or name.endswith("PUT"):
            if (index := len(memo) if argument is None else argument) > size:
                raise ValueError("it refers to more objects than it can hold")
            memo[index] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument or 0])
        elif name.startswith(("POP", "DUP", "EXT")):
            raise _too_nested(source)
        elif not before:
            stack += [name != "GLOBAL"] * len(opcode.stack_after)
            if isinstance(argument, bytes | bytearray) and len(argument) > payload[1] - payload[0]:
                payload = file.tell() - len(argument), file.tell()
        else:
            marked = pickletools.markobject in before
            start = marks.pop() - before.index(pickletools.markobject) if marked else len(stack) - len(before)
            taken, stack[start:] = stack[start:], []
            if name in _KEYS and max(taken[_KEYS[name]], default=0) > MOST_IN_KEY:
                raise _too_nested(source)
            if name.startswith(("TUPLE", "FROZENSET")):
                stack.append(min(1 + len(taken) + sum(taken), MOST_IN_KEY + 1))
            elif name.startswith(("BUILD", "APPEND", "SETITEM", "ADDITEMS")):
                if not taken[0]:
                    raise ValueError("it would change a class")
                stack.append(taken[0])
            else:
                stack.append(name != "STACK_GLOBAL")
    return payload


_KEYS = {
    **dict.fromkeys(("SETITEM", "SETITEMS"), slice(1, None, 2)),
    "DICT": slice(0, None, 2),
    "ADDITEMS": slice(1, None),
    "FROZENSET": slice(None),
}


def _too_nested(source: str) -> StitchError:
    return StitchError(
        f"{source} holds lists or dicts that are nested over {MOST_NESTED} deep, that hold themselves, or that "
        "repeat one another millions of times. Save its arrays with numpy.savez."
    )


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], size: int, source: str, budget: Budget | None = None) -> None:
        super().__init__(file, encoding="latin1")  # as Python 2's arrays need
        self.source, self.budget, self.values_left = source, budget, 1_000_000 + 20 * size

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module.replace('._core', '.core').replace('__builtin__', 'builtins')}.{name}"
        if path not in STAND_INS and not RECORDS.fullmatch(path):
            raise StitchError(
                f"{self.source} asks for {path}, and opening that could run code. Save its arrays with "
                "numpy.savez, or a data frame as Parquet."
            )
        return STAND_INS.get(path) or _record_class(name)

    def plain(self) -> Any:
        return self._resolve(self.load(), 0)

    def _resolve(self, value: Any, depth: int) -> Any:
        """Without stand-ins. What is shared counts each time, as it will once it is made an array."""
        if isinstance(value, _Array):
            value = value.content
        if isinstance(value, np.ndarray) and self.budget:
            self.budget.take(value.nbytes)
        if not isinstance(value, _Record | dict | list | tuple):
            return value
        items = value.state if isinstance(value, _Record) else value
        self.values_left -= len(items)
        if depth > MOST_NESTED or self.values_left < 0:
            raise _too_nested(self.source)
        if not isinstance(items, dict):
            return type(items)([self._resolve(item, depth + 1) for item in items])
        plain = {key: self._resolve(item, depth + 1) for key, item in items.items()}
        if isinstance(value, _Record):
            (plain := Attributes(plain)).class_name = type(value).__name__
        return plain.get("_d", plain) if type(value).__name__ == "DictObs" else plain  # imitation's wrapper


class _Record:
    state: dict[Any, Any] = {}

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state if isinstance(state, dict) else {}


@lru_cache(256)
def _record_class(name: str) -> type:
    return type(name, (_Record,), {})


# NumPy's own constructors trust their input, so a pickle never reaches them. It fills these instead.
class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biufcmMOSUV]\d+", code):
            raise ValueError("an array has no known type")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: object) -> None:
        self.content: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        if not isinstance(data, list):
            self.content = _from_buffer(data, dtype, shape, "F" if fortran else "C").content
        else:  # of objects, which become nested lists
            self.content = np.fromiter(data, object, len(data)).reshape(shape).tolist()


def _from_buffer(data: Any, dtype: _Dtype, shape: tuple[int, ...], order: Any, axes: Any = None) -> _Array:
    """Protocol 5 keeps a transposed array as it lies in memory, with its `axes`."""
    flat = np.frombuffer(_as_bytes(data) if isinstance(data, str) else data, dtype.dtype)  # refuses objects
    array = _Array()
    array.content = flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)
    return array


def _as_bytes(text: str = "", *_: object) -> bytes:
    return text.encode("latin1")


STAND_INS = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: _from_buffer(data, dtype, (), "C").content[()],
    "numpy.core.numeric._frombuffer": _from_buffer,
    **dict.fromkeys(("_codecs.encode", "builtins.bytes"), _as_bytes),  # protocol 2 stores bytes so
    **dict.fromkeys(("collections.defaultdict", "builtins.dict"), lambda *_: {}),
    **dict.fromkeys(("collections.deque", "builtins.list"), lambda *_: []),
    "collections.OrderedDict": lambda pairs=(): {key: value for key, value in pairs if isinstance(key, str)},
}
