"""The Elastic Decision Transformer's actor, with the streaming search over history lengths.

Timesteps are absolute, so the keys and values of a window that starts at a given step never change as it
grows. Each live start has a cache in a ring of slots, and a step adds two tokens to each: the last action and
the new observation. Hidden return tokens need no entry. A slot's cache is laid out as

    position   0     1     2     3     4     5    ...
    token      R_0   o_0   a_0   o_1   a_1   o_2  ...
"""

from typing import Annotated, Literal, NamedTuple, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn

from stitchrl.nets.transformer import Block, Transformer, TransformerConfig, causal_mask
from stitchrl.policy.actor import Actor, HeadConfig, Memory, Sizes, Step
from stitchrl.policy.returns import ReturnRange, from_bins, sample_expert_bins, to_bins
from stitchrl.settings import Fraction


class ElasticConfig(TransformerConfig, HeadConfig):
    bins: Annotated[int, Field(ge=2)] = 60
    binned_input: bool = False  # returns go in as their bin, not their exact value
    history: Literal["elastic", "local"] | PositiveInt = "elastic"
    search_step: PositiveInt = 2  # δ
    search_radius: PositiveInt = 2  # Δ of the local search
    margin: NonNegativeFloat = 0.0  # share of the returns' range by which a shorter history must win
    condition: Literal["expectile", "sample"] = "expectile"  # on R̃ itself, or on Equation 4's draw
    kappa: NonNegativeFloat = 10.0
    top_bins: Fraction = 0.15

    @model_validator(mode="after")
    def _history_fits_context(self) -> Self:
        if isinstance(self.history, int) and self.history > self.context:
            raise ValueError(f"history={self.history} must not exceed context={self.context}")
        return self


class Slots(NamedTuple):
    """The ring at one step, for B episodes and S slots."""

    lengths: Tensor  # [B, S]: each window's length, counting the present step
    live: Tensor  # [B, S]: false where no window has started yet, or it has outgrown the context
    newborn: Tensor  # [B]: the slot whose window starts now


class ElasticActor(Actor, kind="elastic"):
    Config = ElasticConfig
    adjustable = (
        "history",
        "search_step",
        "search_radius",
        "margin",
        "condition",
        "kappa",
        "top_bins",
        "top_actions",
    )
    replayable = True
    config: ElasticConfig

    def __init__(self, sizes: Sizes, config: ElasticConfig) -> None:
        super().__init__(sizes, config)
        self.transformer = Transformer(config, sizes.observations, self.head, sizes.horizon)
        self.return_head = nn.Linear(config.width, config.bins)
        self.expectile_head = nn.Linear(config.width, 1)
        self.action_head = nn.Linear(config.width, self.head.outputs)
        self.head.initialise(self.action_head)
        self.returns = ReturnRange()

    @property
    def noise_size(self) -> int:  # type: ignore[override]
        return 1 + bool(self.config.top_actions)

    def forward(
        self, observations: Tensor, to_go: Tensor, actions: Tensor, timesteps: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Whole windows [B, T, ...] -> the observation tokens' and the return tokens' outputs, [B, T, W] each."""
        net, length = self.transformer, timesteps.shape[1]
        tokens = [
            net.embed(net.action, actions[:, :-1], timesteps[:, :-1]),
            net.embed(net.observation, observations, timesteps),
            self._embed_returns(to_go, timesteps),
        ]
        # The return mask: the keys end with the first return token, so no other can be seen.
        visible = causal_mask(length, timesteps.device)[:, : 2 * length]
        outputs = net(torch.cat(tokens, 1), visible, outputs=2 * length)
        return outputs[:, :length], outputs[:, length:]

    def initial_memory(self, batch: int) -> Memory:
        longest, _, slots = self._ring()
        shape = (batch, slots, 2 * longest, 2 * self.config.width)
        caches = {f"cache{layer}": torch.zeros(shape) for layer in range(self.config.layers)}
        return {**caches, "length": torch.zeros(batch, dtype=torch.int64)}

    def act(self, step: Step, memory: Memory) -> tuple[Tensor, Memory]:
        caches = [memory[f"cache{layer}"] for layer in range(self.config.layers)]
        slots = self._slots(step.time)
        outputs = self._extend_windows(step, slots, caches)
        estimates = self.expectile_head(outputs)[..., 0]  # R̃, [B, S]
        winner = self._search(estimates, slots, memory["length"] * (step.time > 0))

        # The winner's return decides the action. The newborn's is its window's first, and is kept.
        episodes = torch.arange(winner.shape[0], device=winner.device)
        pair = (episodes[:, None], torch.stack([winner, slots.newborn], 1))
        to_go = self._expert_returns(outputs[pair], estimates[pair], step.noise[:, :1])
        logits = self.action_head(self._run_returns(to_go, step.time, pair, slots, caches))
        return self.choose(logits, step), memory | {
            "length": slots.lengths[episodes, winner],
            "return": estimates[episodes, winner] * self.returns.radius + self.returns.middle,
        }

    def _ring(self) -> tuple[int, int, int]:
        """The longest history, the steps between starts, and the number of slots."""
        history, longest, stride = self.config.history, self.transformer.context, self.config.search_step
        if isinstance(history, int):
            longest, stride = min(history, longest), 1
        return longest, stride, (longest - 2) // stride + 2

    def _slots(self, time: Tensor) -> Slots:
        """Start n opens at step n·δ. Until then its slot restarts at every step, so length 1 is always live."""
        longest, stride, count = self._ring()
        newest = (time[:, None] + stride - 1) // stride
        starts = newest - (newest - torch.arange(count, device=time.device)) % count
        lengths = (time[:, None] - starts * stride).clamp(min=0) + 1
        return Slots(lengths.clamp(max=longest), (starts >= 0) & (lengths <= longest), newest[:, 0] % count)

    def _extend_windows(self, step: Step, slots: Slots, caches: list[Tensor]) -> Tensor:
        """Add the last action and the new observation to every window -> the observation's outputs [B, S, W]."""
        net = self.transformer
        batch, count, positions, _ = caches[0].shape
        action = net.embed(net.action, step.last_actions, step.time - 1)
        observation = net.embed(net.observation, step.observations, step.time)
        tokens = torch.stack([action, observation], 1).repeat_interleave(count, 0)  # [B·S, 2, W]

        device, lengths = tokens.device, slots.lengths.flatten()[:, None]
        places = 2 * lengths + torch.arange(-2, 0, device=device)  # [B·S, 2]
        visible = torch.arange(positions, device=device) <= places[..., None]
        # A newborn has no last action. That token lands on R_0's place, unseen, and is overwritten later.
        visible[:, 1, 0] = lengths[:, 0] > 1
        rows = (places + positions * torch.arange(batch * count, device=device)[:, None]).flatten()

        for block, cache in zip(net.blocks, caches, strict=True):
            assert isinstance(block, Block)
            cache.flatten(0, 2).index_copy_(0, rows, block.keys_values(tokens).flatten(0, 1))
            if cache is caches[-1]:  # nothing reads the action's output
                tokens, visible = tokens[:, 1:].contiguous(), visible[:, 1:]
            tokens = block(tokens, cache.flatten(0, 1), visible[:, None])
        return tokens.view(batch, count, -1)

    def _search(self, estimates: Tensor, slots: Slots, last_length: Tensor) -> Tensor:
        """Algorithm 1: the slot [B] whose history promises the highest return."""
        candidates = slots.live
        if self.config.history == "local":  # Appendix B.2; the nearest lengths if none is within the radius
            distance = (slots.lengths - last_length[:, None]).abs().masked_fill(~candidates, 1 << 30)
            candidates = distance <= distance.amin(1, keepdim=True).clamp(min=self.config.search_radius)
        lengths = slots.lengths * candidates
        if isinstance(self.config.history, int):
            return lengths.argmax(1)
        longest = lengths == lengths.amax(1, keepdim=True)
        scores = estimates + 2 * self.config.margin * longest  # scaled returns span 2
        return scores.masked_fill(~candidates, -torch.inf).argmax(1)

    def _expert_returns(self, outputs: Tensor, estimates: Tensor, noise: Tensor) -> Tensor:
        """The scaled returns [B, 2] to condition on. One draw serves both, as the winner may be the newborn."""
        config = self.config
        if config.condition == "expectile":
            return estimates
        drawn = sample_expert_bins(self.return_head(outputs), noise[:, None], config.kappa, config.top_bins)
        return from_bins(drawn, config.bins)

    def _run_returns(
        self, to_go: Tensor, time: Tensor, pair: tuple[Tensor, Tensor], slots: Slots, caches: list[Tensor]
    ) -> Tensor:
        """Run the winner's and the newborn's return tokens, and cache the latter -> the winner's output [B, W]."""
        tokens = self._embed_returns(to_go, time[:, None]).flatten(0, 1)[:, None]  # [B·2, 1, W]
        _, count, positions, _ = caches[0].shape
        windows = (pair[0] * count + pair[1]).flatten()  # [B·2]
        visible = torch.arange(positions, device=time.device) < 2 * slots.lengths[pair].view(-1, 1, 1, 1)
        for block, cache in zip(self.transformer.blocks, caches, strict=True):
            assert isinstance(block, Block)
            cache.flatten(0, 2).index_copy_(0, windows[1::2] * positions, block.keys_values(tokens[1::2, 0]))
            tokens = block(tokens, cache.flatten(0, 1).index_select(0, windows), visible)
        return tokens[::2, 0]

    def _embed_returns(self, scaled: Tensor, timesteps: Tensor) -> Tensor:
        if self.config.binned_input:
            scaled = from_bins(to_bins(scaled, self.config.bins), self.config.bins)
        return self.transformer.embed(self.transformer.to_go, scaled[..., None], timesteps)
