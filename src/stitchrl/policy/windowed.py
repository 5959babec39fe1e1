"""The Decision Transformer's actor: a fixed window, conditioned on a return that counts down."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from stitchrl.nets.transformer import Transformer, TransformerConfig, causal_mask
from stitchrl.policy.actor import Actor, HeadConfig, Memory, Sizes, Step
from stitchrl.policy.returns import ReturnRange


class WindowedConfig(TransformerConfig, HeadConfig):
    # In the log's units; the best logged return by default. The bound keeps float32 from overflowing.
    target_return: Annotated[float, Field(ge=-1e15, le=1e15)] | None = None


class WindowedActor(Actor, kind="windowed"):
    Config = WindowedConfig
    adjustable = ("target_return", "top_actions")
    needs_rewards = True
    replayable = True
    config: WindowedConfig
    best_return: Tensor

    def __init__(self, sizes: Sizes, config: WindowedConfig) -> None:
        super().__init__(sizes, config)
        self.transformer = Transformer(config, sizes.observations, self.head, sizes.horizon)
        self.action_head = nn.Linear(config.width, self.head.outputs)
        self.head.initialise(self.action_head)
        self.returns = ReturnRange()
        self.register_buffer("best_return", torch.zeros(()))

    @property
    def noise_size(self) -> int:  # type: ignore[override]
        return int(bool(self.config.top_actions))

    def forward(
        self,
        to_go: Tensor,
        observations: Tensor,
        actions: Tensor,
        timesteps: Tensor,
        at: Tensor | None = None,
    ) -> Tensor:
        """Windows [B, T, ...] in the order return, observation, action -> action outputs [B, T, A].

        Padding goes at the end, where the causal mask hides it from every real step. With `at` [B], only that
        step of each window is worked out, [B, 1, A].
        """
        net, length = self.transformer, timesteps.shape[1]
        tokens = [
            net.embed(net.action, actions[:, :-1], timesteps[:, :-1]),
            net.embed(net.to_go, self.returns.scale(to_go)[..., None], timesteps),
            net.embed(net.observation, observations, timesteps),
        ]
        visible = causal_mask(length, timesteps.device)
        outputs = length if at is None else 2 * length - 1 + at
        return self.action_head(net(torch.cat(tokens, 1), visible, outputs))

    def initial_memory(self, batch: int) -> Memory:
        length = self.transformer.context
        return {  # rings, indexed by the timestep modulo their length
            "to_go": torch.zeros(batch, length),
            "observations": torch.zeros(batch, length, self.sizes.observations),
            "actions": self.head.blank(batch, length),
        }

    def act(self, step: Step, memory: Memory) -> tuple[Tensor, Memory]:
        length, time = self.transformer.context, step.time
        episodes = torch.arange(time.shape[0], device=time.device)
        now, before = (episodes, time % length), (episodes, (time - 1) % length)
        target = self.best_return if self.config.target_return is None else self.config.target_return
        memory["to_go"][now] = torch.where(time > 0, memory["to_go"][before] - step.last_rewards, target)
        memory["observations"][now] = step.observations
        memory["actions"][before] = step.last_actions

        first = (time + 1 - length).clamp(min=0)
        timesteps = first[:, None] + torch.arange(length, device=time.device)
        window = {name: ring[episodes[:, None], timesteps % length] for name, ring in memory.items()}
        outputs = self(**window, timesteps=timesteps, at=time - first)
        return self.choose(outputs[:, 0], step), memory
