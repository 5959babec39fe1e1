"""An actor that decides several steps at once, and so keeps to one way of doing things for that long."""

import torch
from pydantic import PositiveInt
from torch import Tensor

from stitchrl.errors import StitchError
from stitchrl.nets.mlp import mlp
from stitchrl.nets.modes import make_head
from stitchrl.policy.actor import Actor, Memory, Sizes, Step
from stitchrl.policy.feedforward import DirectConfig


class ChunkedConfig(DirectConfig):
    chunk: PositiveInt = 1  # steps that are decided at once


class ChunkedActor(Actor, kind="chunked"):
    """The network gives what a linear fit leaves over. Where an action is a position, that is a small move."""

    Config = ChunkedConfig
    trend: Tensor
    reach: Tensor
    highest: Tensor

    def __init__(self, sizes: Sizes, config: ChunkedConfig) -> None:
        super().__init__(sizes, config)
        if sizes.discrete:
            raise StitchError("chunk is for continuous and mixed actions, and this log's are one label.")
        self.counts = (sizes.label_counts or (0,) * sizes.actions) * config.chunk
        self.chunk_head = make_head(self.counts, config.modes, config.guarded)
        self.net = mlp(sizes.observations, config.hidden, self.chunk_head.outputs)
        self.chunk_head.initialise(self.net[-1])
        self.register_buffer("trend", torch.zeros(1 + sizes.observations, len(self.counts)))
        self.register_buffer("reach", torch.ones(len(self.counts)))
        self.register_buffer("highest", torch.tensor(self.counts).clamp(min=1).float(), persistent=False)

    def fit_trend(self, observations: Tensor, chunks: Tensor) -> None:
        """From standardised observations [N, D] and the logged actions that followed, end to end."""
        numeric, seen = torch.tensor(self.counts) == 0, _with_ones(observations.cpu()).double()
        ridge = 1e-4 * len(seen) * torch.eye(seen.shape[1])
        self.trend.copy_(torch.linalg.solve(seen.T @ seen + ridge, seen.T @ chunks.cpu().double()) * numeric)
        self.reach.copy_(
            self.remainder(observations.cpu(), chunks.cpu()).abs().amax(0).clamp(min=1e-3).where(numeric, 1)
        )

    def remainder(self, observations: Tensor, chunks: Tensor) -> Tensor:
        """What `chunk_head` is to give."""
        return (chunks - _with_ones(observations) @ self.trend) / self.reach

    def forward(self, observations: Tensor) -> Tensor:
        """[B, D] -> the outputs for `chunk_head`, whose actions are the steps' end to end."""
        return self.net(observations)

    def initial_memory(self, batch: int) -> Memory:
        return {"plan": self.head.blank(batch, self.config.chunk)}

    def act(self, step: Step, memory: Memory) -> tuple[Tensor, Memory]:
        place = step.time % self.config.chunk
        fresh = _with_ones(step.observations) @ self.trend + self.reach * self.chunk_head.choose(
            self(step.observations)
        )
        fresh = torch.minimum(fresh.clamp(min=-1), self.highest).view_as(memory["plan"])
        plan = torch.where(place[:, None, None] == 0, fresh, memory["plan"])
        return plan[torch.arange(place.shape[0], device=place.device), place], {"plan": plan}


def _with_ones(observations: Tensor) -> Tensor:
    return torch.nn.functional.pad(observations, (0, 1), value=1.0)
