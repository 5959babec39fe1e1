"""The transformer that DT and EDT share."""

from typing import Annotated, Self

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from stitchrl.device import has_bfloat16
from stitchrl.nets.dropout import Dropout
from stitchrl.nets.heads import Head
from stitchrl.nets.kernels import Linear
from stitchrl.settings import Config, check_weights

MAX_TIMESTEPS = 4096  # later steps of an episode share the last embedding


class TransformerConfig(Config):
    layers: PositiveInt = 3
    width: PositiveInt = 64
    heads: PositiveInt = 2
    context: PositiveInt = 10
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    mixed_precision: bool = True  # train the blocks in bfloat16 where the device has it. Acting is float32
    pre_norm: bool = False  # GPT-2's blocks, with tanh GELU. `pretrained` implies it
    pretrained: Annotated[str, Field(min_length=1)] | None = None  # a GPT-2's hub name or folder

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width={self.width} must be a multiple of heads={self.heads}")
        return self


class Block(nn.Module):
    """A post-norm block, or GPT-2's. Keys and values are made apart, so that callers can trim or cache them."""

    def __init__(self, config: TransformerConfig, last: bool = True) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.pre_norm = config.pre_norm or config.pretrained is not None
        self.dropout = Dropout(config.dropout)
        self.query = Linear(width, width)
        self.keys_values: nn.Module = Linear(width, 2 * width)
        if self.pre_norm:  # callers pass plain tokens, so the first norm lives here
            self.keys_values = nn.Sequential(nn.LayerNorm(width), self.keys_values)
        self.project = Linear(width, width)
        self.attention_norm = nn.LayerNorm(width)
        self.expand = Linear(width, 4 * width)
        self.contract = Linear(4 * width, width)
        self.output_norm = nn.LayerNorm(width) if last or not self.pre_norm else nn.Identity()

    def forward(self, tokens: Tensor, keys_values: Tensor, visible: Tensor) -> Tensor:
        """[B, Q, W], [B, P, 2W] and a mask [Q, P] or [B, 1, Q, P] -> [B, Q, W]."""
        if isinstance(self.keys_values, nn.Sequential):
            attended = self._attend(self.query(self.keys_values[0](tokens)), keys_values, visible)
            tokens = tokens + self.dropout(self.project(attended))
            hidden = F.gelu(self.expand(self.attention_norm(tokens)), approximate="tanh")
            return self.output_norm(tokens + self.dropout(self.contract(hidden)))
        attended = self._attend(self.query(tokens), keys_values, visible)
        tokens = self.attention_norm(tokens + self.dropout(self.project(attended)))
        return self.output_norm(tokens + self.dropout(self.contract(F.gelu(self.expand(tokens)))))

    def _attend(self, queries: Tensor, keys_values: Tensor, visible: Tensor) -> Tensor:
        queries = queries.unflatten(-1, (self.heads, -1)).transpose(1, 2)
        keys, values = keys_values.unflatten(-1, (2 * self.heads, -1)).transpose(1, 2).chunk(2, dim=1)
        if queries.is_cpu and (self.training or queries.shape[-2] > 2):
            # On windows this short, the CPU's fused kernel pays only for the streaming search's few tokens.
            scores = (queries * queries.shape[-1] ** -0.5) @ keys.mT
            scores = scores + torch.where(visible, 0, -torch.inf).to(scores.dtype)
            attended = self.dropout(scores.softmax(-1)) @ values
        else:
            dropout = self.dropout.p if self.training else 0.0
            attended = F.scaled_dot_product_attention(queries, keys, values, visible, dropout)
        return attended.transpose(1, 2).flatten(2)


class Transformer(nn.Module):
    """Each step is three tokens: its observation, return and action, each plus the episode's timestep."""

    def __init__(self, config: TransformerConfig, observations: int, head: Head, horizon: int) -> None:
        super().__init__()
        width = config.width
        check_weights(12 * config.layers * width**2)
        self.context = min(config.context, horizon)  # longer windows were never trained
        self.mixed_precision = config.mixed_precision
        self.observation = nn.Linear(observations, width)
        self.to_go = nn.Linear(1, width)
        self.action = head.embedding(width)
        self.timestep = nn.Embedding(min(horizon, MAX_TIMESTEPS), width)
        nn.init.normal_(self.timestep.weight, std=0.02)  # late steps are rare, and stay near their start
        self.norm = nn.LayerNorm(width)
        self.blocks = nn.ModuleList(Block(config, i == config.layers - 1) for i in range(config.layers))

    def embed(self, kind: nn.Module, values: Tensor, timesteps: Tensor) -> Tensor:
        """Values [..., X] of one kind of token at timesteps [...] -> [..., W]."""
        return self.norm(kind(values) + self.timestep(timesteps.clamp(0, self.timestep.num_embeddings - 1)))

    def forward(self, tokens: Tensor, visible: Tensor, outputs: int | Tensor) -> Tensor:
        """[B, N, W] -> the last `outputs` tokens' results, [B, outputs, W]. Given places [B], those tokens', [B, 1, W].

        `visible` is [N, P] or [B, 1, N, P]: only the first P tokens can be attended to.
        """
        mixed = self.training and self.mixed_precision and has_bfloat16(tokens.device)
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=mixed):
            # Without norms on the way, GPT-2's sums reach thousands, and would lose their detail in bfloat16.
            tokens = tokens.bfloat16() if mixed and not self.blocks[0].pre_norm else tokens
            for block in self.blocks:
                assert isinstance(block, Block)
                keys_values = block.keys_values(tokens[:, : visible.shape[-1]].contiguous())
                if block is self.blocks[-1]:
                    tokens, visible = _trim(tokens, visible, outputs)
                tokens = block(tokens, keys_values, visible)
        return tokens.float()


def _trim(tokens: Tensor, visible: Tensor, outputs: int | Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(outputs, int):
        return tokens[:, -outputs:].contiguous(), visible[..., -outputs:, :]
    windows = torch.arange(tokens.shape[0], device=tokens.device)
    return tokens[windows, outputs][:, None], visible[outputs][:, None, None]


def causal_mask(length: int, device: torch.device) -> Tensor:
    """Who sees whom in a window of T steps, [3T - 1, 3T - 1].

    Tokens are laid out by kind, so that slices can trim them: T - 1 actions, each step's first token, then
    each step's second. The last action is left out, because nothing reads it.
    """
    steps = 3 * torch.arange(length, device=device)
    order = torch.cat([steps[:-1] + 2, steps, steps + 1])
    return order[:, None] >= order
