"""An actor is the network side of a policy: a function of one step's inputs and its own memory."""

from typing import Any, ClassVar, NamedTuple

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from stitchrl.errors import StitchError
from stitchrl.nets.heads import Categorical, Head, forbid
from stitchrl.nets.modes import make_head
from stitchrl.settings import Config, Fraction


class Sizes(Config):
    """What the log decides about a network's shape."""

    observations: PositiveInt
    actions: PositiveInt  # columns, or labels
    discrete: bool
    horizon: PositiveInt  # the longest episode
    label_counts: tuple[NonNegativeInt, ...] = ()  # of mixed actions' columns

    def head(self, modes: int = 1, guarded: bool = False) -> Head:
        if self.discrete:
            return Categorical(self.actions)
        return make_head(self.label_counts or [0] * self.actions, modes, guarded)


class HeadConfig(Config):
    modes: PositiveInt = 1  # of numbers and mixed actions. At 1, the policy learns their average
    guarded: bool = False  # learn one action, and take a mode only where that falls between them
    # Draw a discrete action from this share of the likeliest. At 0, take the best.
    top_actions: Fraction = 0.0


class Step(NamedTuple):
    """One decision's inputs for B episodes, scaled. Where `time` is 0 there is no last action or reward."""

    observations: Tensor  # [B, D]
    last_actions: Tensor  # [B, A] in [-1, 1], or indices [B]
    last_rewards: Tensor  # [B]
    time: Tensor  # [B]: steps taken in this episode
    allowed: Tensor | None  # [B, A]
    noise: Tensor  # [B, noise_size], uniform in [0, 1)


Memory = dict[str, Tensor]  # batch first

ACTORS: dict[str, type[Actor]] = {}


class Actor(nn.Module):
    """Subclass with `kind="name"`. Saved policies name their actor's kind, never a module."""

    kind: ClassVar[str]
    Config: ClassVar[type[Config]]
    adjustable: ClassVar[tuple[str, ...]] = ()  # settings that can change after training
    needs_rewards: ClassVar[bool] = False
    replayable: ClassVar[bool] = False  # `act` keeps the terms of `capture.Captured`
    noise_size = 0
    config: Any

    def __init_subclass__(cls, kind: str) -> None:
        cls.kind = kind
        ACTORS[kind] = cls

    def __init__(self, sizes: Sizes, config: Any) -> None:
        super().__init__()
        self.sizes = sizes
        # A method's settings extend its actor's. Only the actor's part is saved with the policy.
        self.config = self.Config(**{key: getattr(config, key) for key in self.Config.model_fields})
        self.head = sizes.head(getattr(self.config, "modes", 1), getattr(self.config, "guarded", False))

    def initial_memory(self, batch: int) -> Memory:
        return {}

    def act(self, step: Step, memory: Memory) -> tuple[Tensor, Memory]:
        """Scaled actions and the next memory, which may be the given one written in place."""
        raise NotImplementedError

    def choose(self, outputs: Tensor, step: Step) -> Tensor:
        """The head's choice, or under `top_actions` a draw, which takes the last column of the noise."""
        if not self.config.top_actions:
            return self.head.choose(outputs, step.allowed)
        if not self.sizes.discrete:
            raise StitchError("top_actions is for discrete actions, and this policy's are not one label.")
        return sample_top(forbid(outputs, step.allowed), step.noise[:, -1:], self.config.top_actions)


def sample_top(logits: Tensor, noise: Tensor, share: float) -> Tensor:
    """Draw from the softmax of the highest `share` of the logits [..., N], with uniform noise [..., 1] -> [...]."""
    kept, indices = logits.topk(max(1, round(share * logits.shape[-1])))
    below = kept.softmax(-1).cumsum(-1)
    # Scaled by the total, so that rounding cannot reach a logit that has no chance.
    drawn = (below[..., :-1] <= noise * below[..., -1:]).sum(-1, keepdim=True)
    return indices.gather(-1, drawn)[..., 0]
