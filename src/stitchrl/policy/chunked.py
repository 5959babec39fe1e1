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
    Config = ChunkedConfig

    def __init__(self, sizes: Sizes, config: ChunkedConfig) -> None:
        super().__init__(sizes, config)
        if sizes.discrete:
            raise StitchError("chunk is for continuous and mixed actions, and this log's are one label.")
        self.chunk_head = make_head(
            (sizes.label_counts or (0,) * sizes.actions) * config.chunk, config.modes, config.guarded
        )
        self.net = mlp(sizes.observations, config.hidden, self.chunk_head.outputs)
        self.chunk_head.initialise(self.net[-1])

    def forward(self, observations: Tensor) -> Tensor:
        """[B, D] -> the outputs for `chunk_head`, whose actions are the steps' end to end."""
        return self.net(observations)

    def initial_memory(self, batch: int) -> Memory:
        return {"plan": self.head.blank(batch, self.config.chunk)}

    def act(self, step: Step, memory: Memory) -> tuple[Tensor, Memory]:
        place = step.time % self.config.chunk
        fresh = self.chunk_head.choose(self(step.observations)).view_as(memory["plan"])
        plan = torch.where(place[:, None, None] == 0, fresh, memory["plan"])
        return plan[torch.arange(place.shape[0], device=place.device), place], {"plan": plan}
