"""All that resuming needs: weights, targets, optimisers, random state and the step."""

from pathlib import Path
from typing import TypedDict, cast

import torch
from torch import Tensor

from stitchrl.errors import StitchError
from stitchrl.storage import read_tensors, write_tensors
from stitchrl.training.distributed import process_group
from stitchrl.training.update import Update


class Position(TypedDict):
    step: int
    metrics_size: int


def checkpoints(folder: Path) -> list[Path]:
    return list(folder.glob("checkpoint*.safetensors"))


def save_checkpoint(path: Path, update: Update, position: Position) -> None:
    write_tensors(path, "checkpoint", position, update.state_dict() | _random_states(update))


def load_checkpoint(path: Path, update: Update) -> Position:
    position, tensors = read_tensors(path, "checkpoint")
    try:
        _take_random_states(update, tensors)
        update.load_state_dict(tensors)
    except (KeyError, RuntimeError) as error:
        raise StitchError(f"{path} does not belong to this run: {error}") from error
    return cast(Position, position)


def follow_leader(update: Update, step: int) -> int:
    """Give every process of a team the state of its leader, which alone has the checkpoint -> the step."""
    states = _random_states(update)
    process_group().copy_leaders([*update.state_dict().values(), *states.values()])
    _take_random_states(update, states)
    return process_group().gather(step)[0]


def _random_states(update: Update) -> dict[str, Tensor]:
    states, device = {"random.cpu": torch.get_rng_state()}, update.learner.replay.device
    return states | ({"random.cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def _take_random_states(update: Update, tensors: dict[str, Tensor]) -> None:
    device, cuda_state = update.learner.replay.device, tensors.pop("random.cuda", None)
    torch.set_rng_state(tensors.pop("random.cpu"))
    if device.type == "cuda" and cuda_state is not None:
        torch.cuda.set_rng_state(cuda_state, device)
