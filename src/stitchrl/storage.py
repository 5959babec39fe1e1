"""Policies and checkpoints on disk: one safetensors file each, with a versioned JSON header and a checksum."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from stitchrl.errors import StitchError, check_version
from stitchrl.outputs import Output

FORMAT_VERSION = 3
_CHECKSUMS_SINCE = 3
_MALFORMED = (SafetensorError, KeyError, TypeError, AttributeError, RecursionError, json.JSONDecodeError)


def tensor_file(kind: str) -> Output:
    """Known by its first bytes, so that one whose end was lost can be written again."""
    start = f'{{"__metadata__":{{"stitchrl.{kind}":'.encode()

    def recognises(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(8 + len(start))[8:] == start

    return Output(f"a {kind}", recognises)


POLICY, CHECKPOINT = tensor_file("policy"), tensor_file("checkpoint")


def write_tensors(path: Path, kind: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    # A weight that several tasks share is stored under its first name. The header lists its others.
    first_names: dict[object, str] = {}
    aliases, stored = {}, {}
    for name, tensor in tensors.items():
        first = first_names.setdefault((tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()), name)
        if first == name:  # a copy, because safetensors refuses views of one array
            stored[name] = tensor.detach().to("cpu", copy=True).contiguous()
        else:
            aliases[name] = first
    fields = {"format_version": FORMAT_VERSION, "aliases": aliases, **header}
    metadata = {f"stitchrl.{kind}": json.dumps(fields | {"sha256": _checksum(fields, stored)})}
    tensor_file(kind).write(path, save(stored, metadata))


def read_header(path: Path, kind: str) -> dict[str, Any]:
    """Without the tensors, and so unchecked."""
    with _opened(path, kind) as (header, _):
        return header


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with _opened(path, kind) as (header, file):
        # Copies, so that nothing stays mapped to a file that training will replace.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        checksum = header.pop("sha256", None)
        checked = checksum or header["format_version"] >= _CHECKSUMS_SINCE
        if checked and checksum != _checksum(header, tensors):
            raise StitchError(f"{path} is damaged: it has changed since it was written. Copy it again.")
        tensors |= {name: tensors[first] for name, first in header.pop("aliases", {}).items()}
    del header["format_version"]
    return header, tensors


@contextmanager
def _opened(path: Path, kind: str) -> Iterator[tuple[dict[str, Any], Any]]:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[f"stitchrl.{kind}"])
            check_version(path, header, FORMAT_VERSION)
            yield header, file
    except _MALFORMED as error:
        raise StitchError(f"{path} is not a stitchrl {kind}, or it is damaged.") from error


def _checksum(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(header).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
    return digest.hexdigest()
