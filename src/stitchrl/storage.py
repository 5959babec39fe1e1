"""Policies and checkpoints on disk: one safetensors file each, with a versioned JSON header."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from stitchrl.errors import StitchError
from stitchrl.files import atomic

FORMAT_VERSION = 1


def check_version(path: Path, header: Mapping[str, Any]) -> None:
    if header["format_version"] > FORMAT_VERSION:
        raise StitchError(f"{path} was written by a newer stitchrl. Upgrade to open it.")


def write_tensors(path: Path, kind: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    # Copies, because safetensors refuses tensors that share memory.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    metadata = {f"stitchrl.{kind}": json.dumps({"format_version": FORMAT_VERSION, **header})}
    with atomic(path) as partial:
        partial.write_bytes(save(copies, metadata))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[f"stitchrl.{kind}"])
            check_version(path, header)
            # Copies, so that nothing stays mapped to a file that training will replace.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise StitchError(f"{path} is not a stitchrl {kind}, or it is damaged.") from error
    del header["format_version"]
    return header, tensors
