"""TFRecord files of `tf.Example`s, read without TensorFlow or protobuf."""

import gzip
import struct
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.readers.memory import Budget

Example = dict[str, list[bytes] | NDArray[Any]]

BYTES_LIST, FLOAT_LIST = 1, 2  # a Feature's fields. The third is a list of integers


def recognises(path: Path) -> bool:
    """A record opens with its length, and a checksum of that."""
    try:
        with _open(path) as file:
            head = file.read(12)
    except gzip.BadGzipFile, EOFError, zlib.error:
        return False
    return head[8:] == _checksum(head[:8])


def examples(path: Path) -> Iterator[Example]:
    with _open(path) as file:
        while head := file.read(12):
            if head[8:] != _checksum(head[:8]):
                raise ValueError("a record's length fails its checksum")
            Budget(path).take(size := int.from_bytes(head[:8], "little"))
            record, checksum = file.read(size), file.read(4)
            if len(checksum) < 4:
                raise ValueError("it ends inside a record")
            # Gzip has a checksum of its own, which takes a hundredth of the time.
            if not isinstance(file, gzip.GzipFile) and checksum != _checksum(record):
                raise ValueError("a record fails its checksum")
            yield _example(memoryview(record))


def _open(path: Path) -> Any:
    with path.open("rb") as file:
        is_gzipped = file.read(3) == b"\x1f\x8b\x08"
    return gzip.open(path) if is_gzipped else path.open("rb")


def _example(record: memoryview) -> Example:
    example: Example = {}
    for _, features in _fields(record):
        for _, entry in _fields(features):
            pair = dict(_fields(entry))
            for kind, values in _fields(pair.get(2, b"")):
                example[bytes(pair[1]).decode()] = _values(kind, [value for _, value in _fields(values)])
    return example


def _values(kind: int, items: list[Any]) -> list[bytes] | NDArray[Any]:
    """Numbers come one to a field, or packed together. End to end, both read the same."""
    if kind == BYTES_LIST:
        return list(map(bytes, items))
    data = memoryview(b"".join(items))
    if kind == FLOAT_LIST:
        return np.frombuffer(data, "<f4")
    numbers, place = [], 0
    while place < len(data):
        number, place = _varint(data, place)
        numbers.append(number)
    return np.array(numbers, dtype=np.uint64).view(np.int64)


def _fields(message: Any) -> Iterator[tuple[int, memoryview]]:
    """The number and the bytes of each field of a protocol buffer."""
    place = 0
    while place < len(message):
        tag, start = _varint(message, place)
        match tag & 7:
            case 0:
                place = _varint(message, start)[1]
            case 2:
                size, start = _varint(message, start)
                place = start + size
            case 5:
                place = start + 4
            case _:
                raise ValueError("a record is not a tf.Example")
        if place > len(message):
            raise ValueError("a field runs past the end of its record")
        yield tag >> 3, message[start:place]


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """-> the number, and the place after it."""
    number = 0
    for index, byte in enumerate(data[start : start + 10]):
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, start + index + 1
    raise ValueError("a record is not a tf.Example")


def _checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and offset as TFRecord stores it."""
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in data:
        crc = table[(crc ^ byte) & 255] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@cache
def _crc_table() -> list[int]:
    table = np.arange(256)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * 0x82F63B78
    return table.tolist()
