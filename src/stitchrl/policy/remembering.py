"""An actor that remembers its last few observations and actions, and corrects a linear copy of the logger."""

import torch
from torch import Tensor

from stitchrl.nets.mlp import mlp
from stitchrl.policy.actor import Actor, Memory, Sizes, Step
from stitchrl.policy.feedforward import LayersConfig
from stitchrl.policy.history import History, Lags


class RememberingConfig(LayersConfig):
    lags: Lags = Lags()


class RememberingActor(Actor, kind="remembering"):
    """A valve that moves by a hundredth of its range is beyond a network's precision, but not a linear map's.

    So each number is the linear map's, plus the head's times `reach`. It moves by at most `pace` in a step.
    """

    Config = RememberingConfig
    config: RememberingConfig
    mean: Tensor  # [F]
    gain: Tensor  # [F]
    linear: Tensor  # [F + 1, numbers]
    reach: Tensor  # [numbers]
    pace: Tensor  # [numbers]

    def __init__(self, sizes: Sizes, config: RememberingConfig) -> None:
        super().__init__(sizes, config)
        width, numbers = config.lags.width(sizes.observations, self.head.features), self.head.numbers
        self.net = mlp(width, config.hidden, self.head.outputs)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("gain", torch.ones(width))
        self.register_buffer("linear", torch.zeros(width + 1, numbers))
        self.register_buffer("reach", torch.ones(numbers))
        self.register_buffer("pace", torch.full((numbers,), 2.0))

    def standardise(self, features: Tensor) -> Tensor:
        return (features - self.mean) * self.gain

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """A history's features [..., F] -> the head's outputs, and the linear map's numbers."""
        standard = self.standardise(features)
        return self.net(standard.clamp(-8, 8)), standard @ self.linear[:-1] + self.linear[-1]

    def place(self, chosen: Tensor, base: Tensor, last: Tensor, started: Tensor) -> Tensor:
        """The head's embedded choice [..., E] -> the action, embedded as the `last` one is."""
        count = self.head.numbers
        numbers, before = base + self.reach * chosen[..., :count], last[..., :count]
        paced = numbers.clamp(before - self.pace, before + self.pace).where(started[..., None], numbers)
        return torch.cat([paced.clamp(-1, 1), chosen[..., count:]], -1)

    def initial_memory(self, batch: int) -> Memory:
        lags = self.config.lags
        shapes = [
            (1 + lags.observations, self.sizes.observations),
            (lags.actions, self.head.features),
            (lags.longest,),
        ]
        return {
            name: torch.zeros(batch, *shape)
            for name, shape in zip(History._fields, shapes, strict=True)
            if lags.longest and all(shape)
        }

    def act(self, step: Step, memory: Memory) -> tuple[Tensor, Memory]:
        last, features = self.head.embed(step.last_actions), step.observations
        if memory:
            history = History(
                memory["observations"], memory.get("actions", last[:, None][:, :0]), memory["known"]
            )
            history = history.push(last, step.observations).forget(step.time == 0)
            features, memory = history.features(), {name: getattr(history, name) for name in memory}
        outputs, base = self(features)
        chosen = self.head.embed(self.head.choose(outputs, step.allowed))
        return self.head.decode(self.place(chosen, base, last, step.time > 0)), memory
