"""All that resuming needs: weights, targets, optimisers, random state and the step."""

from pathlib import Path
from typing import TypedDict, cast

import torch

from stitchrl.errors import StitchError
from stitchrl.storage import read_tensors, write_tensors
from stitchrl.training.update import Update


class Position(TypedDict):
    step: int
    metrics_size: int


def save_checkpoint(path: Path, update: Update, position: Position) -> None:
    tensors, device = (
        update.state_dict() | {"random.cpu": torch.get_rng_state()},
        update.learner.replay.device,
    )
    if device.type == "cuda":
        tensors["random.cuda"] = torch.cuda.get_rng_state(device)
    write_tensors(path, "checkpoint", position, tensors)


def load_checkpoint(path: Path, update: Update) -> Position:
    position, tensors = read_tensors(path, "checkpoint")
    device, cuda_state = update.learner.replay.device, tensors.pop("random.cuda", None)
    try:
        torch.set_rng_state(tensors.pop("random.cpu"))
        update.load_state_dict(tensors)
    except (KeyError, RuntimeError) as error:
        raise StitchError(f"{path} does not belong to this run: {error}") from error
    if device.type == "cuda" and cuda_state is not None:
        torch.cuda.set_rng_state(cuda_state, device)
    return cast(Position, position)
