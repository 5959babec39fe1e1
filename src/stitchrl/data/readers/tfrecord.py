"""TFRecord files of `tf.Example`s, read without TensorFlow."""

import gzip
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.readers.memory import Budget
from stitchrl.errors import require

Example = dict[str, list[bytes] | NDArray[Any]]

# Each message's fields, which are numbered from 1. On the wire, a map is a list of entries.
SCHEMA = {
    "Example": {"features": "Features"},
    "Features": {"feature": "Entry*"},
    "Entry": {"key": "string", "value": "Feature"},
    "Feature": {"bytes": "BytesList", "float32": "FloatList", "int64": "Int64List"},
    "BytesList": {"value": "bytes*"},
    "FloatList": {"value": "float*"},
    "Int64List": {"value": "int64*"},
}


def recognises(path: Path) -> bool:
    """A record opens with a length of 8 bytes and a checksum of 4, and an example with its first field's tag."""
    try:
        with _open(path) as file:
            head = file.read(13)
    except gzip.BadGzipFile, EOFError, zlib.error:
        return False
    return head[4:8] == bytes(4) and head[12:] == b"\n"


def examples(path: Path) -> Iterator[Example]:
    with _open(path) as file:
        while head := file.read(12):
            if head[8:] != _checksum(head[:8]):
                raise ValueError("a record's length fails its checksum")
            Budget(path).take(size := int.from_bytes(head[:8], "little"))
            record = file.read(size)
            if file.read(4) != _checksum(record):
                raise ValueError("a record fails its checksum")
            yield {
                entry.key: list(values.value) if kind.name == "bytes" else np.array(values.value, kind.name)
                for entry in _example_class().FromString(record).features.feature
                for kind, values in entry.value.ListFields()
            }


def _open(path: Path) -> Any:
    with path.open("rb") as file:
        is_gzipped = file.read(3) == b"\x1f\x8b\x08"
    return gzip.open(path) if is_gzipped else path.open("rb")


@cache
def _example_class() -> Any:
    file = require("google.protobuf.descriptor_pb2", "atari").FileDescriptorProto(name="tf", syntax="proto3")
    for name, fields in SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, (field, kind) in enumerate(fields.items(), 1):
            label, kind = "LABEL_REPEATED" if kind.endswith("*") else "LABEL_OPTIONAL", kind.rstrip("*")
            typed = (
                {"type": "TYPE_MESSAGE", "type_name": kind}
                if kind in SCHEMA
                else {"type": f"TYPE_{kind.upper()}"}
            )
            message.field.add(name=field, number=number, label=label, **typed)
    return require("google.protobuf.message_factory", "atari").GetMessages([file])["Example"]


def _checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and offset as TFRecord stores it."""
    crc: int = require("google_crc32c", "atari").value(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")
