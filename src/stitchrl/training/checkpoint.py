"""All that resuming needs: weights, targets, optimisers, random state and the step."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict, cast

import torch
from torch import Tensor

from stitchrl.errors import StitchError
from stitchrl.storage import CHECKPOINT, read_header, read_tensors, write_tensors
from stitchrl.training.distributed import process_group
from stitchrl.training.update import Update

MAIN_STAGE = "train"


class Position(TypedDict):
    step: int
    metrics_size: int


def checkpoint_path(folder: Path, stage: str) -> Path:
    return folder / ("checkpoint.safetensors" if stage == MAIN_STAGE else f"checkpoint-{stage}.safetensors")


def checkpoints(folder: Path, logged_stages: Collection[str] | None = None) -> list[Path]:
    """Those that training wrote, and no user's copy under another name.

    Before format 3 a checkpoint did not name its stage, so only the run's `logged_stages` tell it from a copy.
    """

    def in_place(path: Path) -> bool:
        stage = _header(path).get("stage")
        if stage is None and logged_stages is None:
            return True
        stages = [stage] if stage else [MAIN_STAGE, *(logged_stages or ())]
        return any(path == checkpoint_path(folder, name) for name in stages)

    return [
        path for path in folder.glob("checkpoint*.safetensors") if CHECKPOINT.is_ours(path) and in_place(path)
    ]


def owner(path: Path) -> str | None:
    """The id of the run that wrote a checkpoint. Before format 3, none."""
    return _header(path).get("run")


def save_checkpoint(folder: Path, stage: str, run: str | None, update: Update, at: Position) -> None:
    header, tensors = {**at, "stage": stage, "run": run}, update.state_dict() | _random_states(update)
    write_tensors(checkpoint_path(folder, stage), "checkpoint", header, tensors)


def load_checkpoint(path: Path, update: Update) -> Position:
    position, tensors = read_tensors(path, "checkpoint")
    try:
        _take_random_states(update, tensors)
        update.load_state_dict(tensors)
    except (KeyError, RuntimeError) as error:
        raise StitchError(f"{path} does not belong to this run: {error}") from error
    return cast(Position, position)


def follow_leader(update: Update, step: int) -> int:
    """Give every process the state of the leader, which alone has the checkpoint -> the step."""
    states = _random_states(update)
    process_group().copy_leaders([*update.state_dict().values(), *states.values()])
    _take_random_states(update, states)
    return process_group().gather(step)[0]


def _header(path: Path) -> dict[str, Any]:
    with suppress(StitchError):  # damage is reported if the checkpoint comes to be loaded
        return read_header(path, "checkpoint")
    return {}


def _random_states(update: Update) -> dict[str, Tensor]:
    states, device = {"random.cpu": torch.get_rng_state()}, update.learner.replay.device
    return states | ({"random.cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def _take_random_states(update: Update, tensors: dict[str, Tensor]) -> None:
    device, cuda_state = update.learner.replay.device, tensors.pop("random.cuda", None)
    torch.set_rng_state(tensors.pop("random.cpu"))
    if device.type == "cuda" and cuda_state is not None:
        torch.cuda.set_rng_state(cuda_state, device)
