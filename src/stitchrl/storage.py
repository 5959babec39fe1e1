"""Policies and checkpoints on disk: one safetensors file each, with a versioned JSON header."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from stitchrl.errors import StitchError, check_version
from stitchrl.files import atomic

FORMAT_VERSION = 2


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
    metadata = {
        f"stitchrl.{kind}": json.dumps({"format_version": FORMAT_VERSION, "aliases": aliases, **header})
    }
    with atomic(path) as partial:
        partial.write_bytes(save(stored, metadata))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[f"stitchrl.{kind}"])
            check_version(path, header, FORMAT_VERSION)
            # Copies, so that nothing stays mapped to a file that training will replace.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            tensors |= {name: tensors[first] for name, first in header.pop("aliases", {}).items()}
    except (SafetensorError, KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise StitchError(f"{path} is not a stitchrl {kind}, or it is damaged.") from error
    del header["format_version"]
    return header, tensors
