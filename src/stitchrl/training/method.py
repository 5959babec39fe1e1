"""What a method declares, so that the one loop can train it."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from stitchrl.data.dataset import Dataset
from stitchrl.errors import StitchError
from stitchrl.policy.actor import Actor
from stitchrl.settings import Config, Fraction, Widths
from stitchrl.training.replay import Replay

Schedule = Literal["cosine", "constant"]
MODES = 5  # the default of every method that imitates numbers. The papers have 1


class Settings(Config):
    """What every method has. Subclasses add fields and change defaults."""

    steps: PositiveInt = 30_000
    batch_size: PositiveInt = 256
    lr: PositiveFloat = 1e-3
    schedule: Schedule = "cosine"
    warmup: NonNegativeInt = 0
    weight_decay: NonNegativeFloat = 0.0
    clip: PositiveFloat | None = None  # the gradient's largest norm

    def reward_size(self, data: Dataset) -> float:
        """What rewards are divided by."""
        return 1.0


class ValueSettings(Settings):
    """For methods with Bellman backups."""

    discount: Fraction = 0.99
    reward_scaling: Literal["rms", "returns", "none"] = "rms"

    def reward_size(self, data: Dataset) -> float:
        if self.reward_scaling == "returns" and not data.sequential:
            raise StitchError("Shuffled transitions have no returns to scale by. Set reward_scaling=rms.")
        if self.reward_scaling == "rms":
            return float(np.sqrt(np.square(data.rewards, dtype=np.float64).mean()))
        return float(np.ptp(data.returns)) / 1000 if self.reward_scaling == "returns" else 1.0


class BoundedSettings(ValueSettings):
    bounded: bool = True  # clamp backups to the values that the log's rewards allow


class CriticSettings(BoundedSettings):
    """For actor-critic methods."""

    actor_lr: PositiveFloat | None = None  # by default, `lr`
    hidden: Widths = (128, 128)
    target_rate: Fraction = 0.02  # at the usual 0.005, a run of minutes covers too few backups


def stage_target_rate(steps: int) -> float:
    """For a helper stage: the usual Polyak rate, or a higher one where that would cover under 200 backups."""
    return min(1, max(0.005, 200 / steps))


Terms = dict[str, Tensor]


class Handover(NamedTuple):
    """What a loss returns when this update's later phases need its `results`, which follow their batch."""

    terms: Terms
    results: tuple[Any, ...] = ()

    @staticmethod
    def of(returned: Terms | Handover) -> Handover:
        return returned if isinstance(returned, Handover) else Handover(returned)


@dataclass(frozen=True)
class Phase:
    """One optimiser step. The loop logs every term of `loss`, and minimises the sum of those with a gradient."""

    loss: Callable[..., Terms | Handover]
    trains: list[nn.Module]
    lr: float | None = None  # by default, the settings'
    schedule: Schedule | None = None  # likewise
    period: int = 1  # runs once in this many updates
    betas: tuple[float, float] = (0.9, 0.999)
    after_step: Callable[[Tensor], None] | None = None  # is given that step's learning rate


@dataclass(frozen=True)
class Sync:
    """Once in `period` updates, `target` moves the share `rate` of the way to `online`."""

    online: nn.Module
    target: nn.Module
    rate: float = 1.0
    period: int = 1


class Learner(nn.Module):
    """Anything that the loop trains. All that changes in training must be in its parameters and buffers."""

    replayable = False  # its update may be recorded once and replayed, on the terms of `capture.Captured`

    def __init__(self, replay: Replay, settings: Settings) -> None:
        super().__init__()
        self.replay = replay
        self.settings = settings

    def sample(self) -> Any:
        """The batch that each phase of one update receives."""
        return self.replay.sample(self.settings.batch_size)

    def observe(self, rows: Tensor) -> Tensor:
        """What the actor would see at the replay's rows [N] -> [N, D]."""
        return self.replay.observations[rows]

    def phases(self) -> list[Phase]:
        raise NotImplementedError

    def syncs(self) -> list[Sync]:
        return []


Fit = Callable[[str, Learner], None]


class Method(Learner):
    """A learner whose `actor` becomes the policy."""

    paper: ClassVar[Mapping[str, Any]] = {}  # the published settings
    paper_pixels: ClassVar[Mapping[str, Any]] = {}  # changes to `paper` for images
    looks_ahead: ClassVar[bool] = True  # reads a transition's next observation
    actor: Actor

    def shared_modules(self) -> list[nn.Module]:
        """What several tasks share."""
        raise NotImplementedError

    def prepare(self, fit: Fit) -> None:
        """Work that precedes training. `fit(name, learner)` trains a helper model, with its own checkpoint."""

    def calibrate(self, observe: Callable[[Tensor], Tensor]) -> None:
        """Work that precedes each save of the policy. It must draw no random numbers."""


def frozen_copy[M: nn.Module](module: M) -> M:
    """A target network."""
    return copy.deepcopy(module).requires_grad_(False)
