"""Actors that take the best action of a mixture of Q heads."""

from typing import Annotated, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from stitchrl.nets.heads import forbid
from stitchrl.nets.mlp import mlp
from stitchrl.policy.actor import Actor, Memory, Sizes, Step
from stitchrl.policy.uncertainty import Disagreement
from stitchrl.settings import Config, Widths


class EnsembleConfig(Config):
    hidden: Widths = (256, 128, 64)
    members: PositiveInt = 32
    independent: bool = False  # separate networks, in place of heads on one trunk
    layer_norm: bool = False
    disagreement_limit: NonNegativeFloat | None = None  # by default, training takes it from the log


class QHeads(nn.Module):
    """Observations [B, D] -> K heads' values of every action, [B, K, A]."""

    def __init__(self, sizes: Sizes, config: EnsembleConfig) -> None:
        super().__init__()
        self.members, self.independent = config.members, config.independent
        self.net = mlp(
            sizes.observations,
            config.hidden,
            sizes.actions * (1 if self.independent else self.members),
            members=self.members if self.independent else None,
            layer_norm=config.layer_norm,
        )

    def forward(self, observations: Tensor) -> Tensor:
        return self._by_head(self.net(observations))

    def with_features(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """The values, and [B, F] features of the trunk, or of the first network.

        Those are the last hidden layer's, and the first layer's sums, which grow with any distance from the log.
        """
        first, *middle, last = self.net
        sums = first(observations)
        hidden = sums.clone()  # the activations work in place
        for layer in middle:
            hidden = layer(hidden)
        features = torch.cat([sums[0], hidden[0]] if self.independent else [sums, hidden], 1)
        return self._by_head(last(hidden)), features

    def _by_head(self, outputs: Tensor) -> Tensor:
        return outputs.transpose(0, 1) if self.independent else outputs.unflatten(1, (self.members, -1))

    @torch.no_grad()
    def shrink_inputs(self, amount: Tensor | float) -> None:
        """The group lasso's step: the root mean square of each input's weights falls by `amount`, to 0 at least."""
        weight = self.net.get_parameter("0.weight")  # [hidden, D], or [K, D, hidden]
        sizes = weight.square().mean(-1 if self.independent else 0, keepdim=True).sqrt()
        weight.mul_((1 - amount / sizes.clamp(min=1e-12)).clamp(min=0))


def mix(weights: Tensor, values: Tensor) -> Tensor:
    """Weights [B, K] or [1, K] and values [B, K, A] -> [B, A]."""
    return (weights[:, None] @ values)[:, 0]


class MeanActor(Actor, kind="mean-q"):
    Config: ClassVar[type[Config]] = EnsembleConfig
    adjustable = ("disagreement_limit",)

    def __init__(self, sizes: Sizes, config: EnsembleConfig) -> None:
        super().__init__(sizes, config)
        self.q = QHeads(sizes, config)
        self.disagreement = Disagreement(config.hidden[0] + config.hidden[-1]) if config.members > 1 else None

    def judge(self, observations: Tensor) -> tuple[Tensor, Memory]:
        """The heads' values [B, K, A], and what the agent may be asked of them."""
        if not (self.disagreement and self.disagreement.fitted):
            return self.q(observations), {}
        values, features = self.q.with_features(observations)
        return values, {"disagreement": self.disagreement(features)}

    def act(self, step: Step, memory: Memory) -> tuple[Tensor, Memory]:
        values, notes = self.judge(step.observations)
        return self.head.choose(values.mean(1), step.allowed), notes


class AttentionConfig(EnsembleConfig):
    attention_hidden: Widths = (64,)


class AttentionActor(MeanActor, kind="attention-q"):
    """AEM: the heads are weighted by the attention that the last transition gave them."""

    Config = AttentionConfig

    def __init__(self, sizes: Sizes, config: AttentionConfig) -> None:
        super().__init__(sizes, config)
        inputs = 2 * sizes.observations + sizes.actions + 2 * config.members
        self.attention = mlp(inputs, config.attention_hidden, config.members)

    def log_attention(
        self, observations: Tensor, actions: Tensor, next_observations: Tensor, next_values: Tensor
    ) -> Tensor:
        """A transition ([B, D], [B], [B, D]) and the heads' values after it [B, K, A] -> log α, [B, K]."""
        best_values, best_actions = next_values.max(-1)
        features = [
            observations,
            self.head.embed(actions),
            next_observations,
            best_actions / self.sizes.actions,
            best_values - best_values.mean(1, keepdim=True),  # only their differences tell heads apart
        ]
        return self.attention(torch.cat(features, 1)).log_softmax(1)

    def initial_memory(self, batch: int) -> Memory:
        return {"observations": torch.zeros(batch, self.sizes.observations)}

    def act(self, step: Step, memory: Memory) -> tuple[Tensor, Memory]:
        values, notes = self.judge(step.observations)
        legal = forbid(values, step.allowed)
        weights = self.log_attention(
            memory["observations"], step.last_actions, step.observations, legal
        ).exp()
        weights = torch.where(step.time[:, None] > 0, weights, 1 / self.config.members)
        actions = self.head.choose(mix(weights, values), step.allowed)
        return actions, {"observations": step.observations, "attention": weights, **notes}


class ConstrainedConfig(EnsembleConfig):
    threshold: Annotated[float, Field(ge=0, lt=1)] = 0.3


class ConstrainedActor(Actor, kind="constrained-q"):
    """BCQ: the best action among those that the logging policy was likely enough to take."""

    Config = ConstrainedConfig
    adjustable = ("threshold",)

    def __init__(self, sizes: Sizes, config: ConstrainedConfig) -> None:
        super().__init__(sizes, config)
        self.q = QHeads(sizes, config)
        self.imitation = mlp(sizes.observations, config.hidden, sizes.actions)

    def best(self, observations: Tensor, allowed: Tensor | None) -> Tensor:
        """[B, D] -> indices [B]."""
        logits = forbid(self.imitation(observations), allowed)
        likely = (logits - logits.amax(1, keepdim=True)).exp() > self.config.threshold
        return self.head.choose(self.q(observations).mean(1), likely)

    def act(self, step: Step, memory: Memory) -> tuple[Tensor, Memory]:
        return self.best(step.observations, step.allowed), memory
