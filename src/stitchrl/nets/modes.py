"""Heads for logs that show several ways of acting, such as passing an obstacle on the left or on the right."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stitchrl.nets.heads import Bounded, Categorical, Head, Normal, Product, taken

CHOICE_WEIGHT = 0.1  # of the modes' weights' cross-entropy, beside a squared error
APART = 3.0  # deviations, from which a mode lies to one side of an action
FAINT = 0.03  # the weight of modes that are no side of a valley


class Wrapper(Head):
    """A head whose actions have the form of another's."""

    def __init__(self, inner: Head, outputs: int) -> None:
        self.inner, self.outputs, self.features, self.numbers = inner, outputs, inner.features, inner.numbers

    def blank(self, *shape: int) -> Tensor:
        return self.inner.blank(*shape)

    def embed(self, actions: Tensor) -> Tensor:
        return self.inner.embed(actions)

    def embedding(self, width: int) -> nn.Module:
        return self.inner.embedding(width)

    def decode(self, features: Tensor) -> Tensor:
        return self.inner.decode(features)


class Mixture(Wrapper):
    """Several modes, each a whole action, so that columns which go together stay together.

    The outputs are K blocks: a mode's own outputs, then the logit of its weight.
    """

    def __init__(self, mode: Head, modes: int) -> None:
        super().__init__(mode, modes * (mode.outputs + 1))
        self.modes = modes

    @torch.no_grad()
    def initialise(self, layer: nn.Module) -> None:
        """Modes that start in one place tend to stay there, at the average."""
        biases = layer.get_parameter("bias")[-self.outputs :].view(self.modes, -1)
        places = torch.linspace(-1, 1, self.modes)[torch.rand(self.modes, self.features).argsort(0)]
        biases[:, : self.numbers] += places[:, : self.numbers]
        biases[:, -1 - self.features + self.numbers : -1] += places[:, self.numbers :]

    def mean(self, outputs: Tensor, allowed: Tensor | None = None) -> Tensor:
        modes, logits = self._split(outputs)
        hills = self._hills(modes.detach(), logits.detach())
        weights = taken(hills.mT, hills.sum(-1).argmax(-1))
        return self._blend(weights / weights.sum(-1, keepdim=True), modes)

    def relax(self, outputs: Tensor, allowed: Tensor | None = None, near: Tensor | None = None) -> Tensor:
        modes, logits = self._split(outputs)
        if near is not None:
            return self._harden(self._blend(self._shares(modes, logits, near), modes))
        soft = self._blend(logits.softmax(-1), modes.detach())
        return self._harden(self.mean(outputs) + (soft - soft.detach()))

    def sample(self, outputs: Tensor, allowed: Tensor | None = None) -> Tensor:
        (modes, logits), choice = self._split(outputs), Categorical(self.modes)
        return self.inner.sample(taken(modes.mT, choice.sample(logits)))

    def log_likelihood(self, outputs: Tensor, actions: Tensor, allowed: Tensor | None = None) -> Tensor:
        modes, logits = self._split(outputs)
        return (logits.log_softmax(-1) + self.inner.log_likelihood(modes, actions[..., None, :])).logsumexp(
            -1
        )

    def imitate(self, outputs: Tensor, actions: Tensor, allowed: Tensor | None = None) -> Tensor:
        """Expectation-maximisation's bound. It keeps a squared error's size, and so its balance with a critic."""
        modes, logits = self._split(outputs)
        costs = self.inner.imitate(modes, actions[..., None, :]) - CHOICE_WEIGHT * logits.log_softmax(-1)
        return (self._shares(modes, logits, actions) * costs).sum(-1)

    def out_of_valleys(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """The actions, or where one lies between modes, a near and heavy one of those.

        A number lies between them if each side of it has half the weight that is at it. Labels do if they were
        logged far more seldom together than apart.
        """
        (modes, logits), count = self._split(outputs), self.numbers
        shares, means, given = logits.softmax(-1)[..., None], self.inner.mean(modes), self.embed(actions)
        offsets = means - given[..., None, :]  # [..., K, features]
        between = torch.zeros_like(logits[..., :1], dtype=torch.bool)
        kept, nearby = torch.zeros_like(means, dtype=torch.bool), torch.zeros_like(logits, dtype=torch.bool)
        if count:
            sides = offsets[..., :count] / Normal(count).log_std(modes[..., : 2 * count]).exp()
            below, above, here = (
                (shares * part).sum(-2)
                for part in (sides < -APART, sides > APART, (-sides.square() / 2).exp())
            )
            valleys = torch.minimum(below, above) > (here / 2).clamp(min=FAINT)  # [..., numbers]
            between = valleys.any(-1, keepdim=True)
            nearby = (valleys[..., None, :] & (sides.abs() <= APART)).any(-1)
            kept = torch.cat([sides.abs() < APART / 2, kept[..., count:]], -1)
        if count < self.features:
            chances, labels = means[..., count:].clamp(min=1e-12), given[..., count:]
            together = (shares * (labels[..., None, :] * chances.log()).sum(-1, keepdim=True).exp()).sum(-2)
            apart = (labels * (shares * chances).sum(-2).log()).sum(-1, keepdim=True).exp()
            between = between | (together < apart / 2)

        appeal = self._hills(modes, logits).sum(-1) / offsets.square().sum(-1).clamp(min=1e-6)
        moved = torch.where(kept, given[..., None, :], means)
        return torch.where(
            between, self.decode(taken(moved.mT, appeal.masked_fill(nearby, 0).argmax(-1))), actions
        )

    def _split(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        blocks = outputs.unflatten(-1, (self.modes, -1))
        return blocks[..., :-1], blocks[..., -1]

    @torch.no_grad()
    def _shares(self, modes: Tensor, logits: Tensor, actions: Tensor) -> Tensor:
        """How likely each mode is to have made the actions, [..., K]."""
        return (logits + self.inner.log_likelihood(modes, actions[..., None, :])).softmax(-1)

    def _hills(self, modes: Tensor, logits: Tensor) -> Tensor:
        """For each mode, the weights of those that overlap it, [..., K, K]. One hill is often fitted by several."""
        return logits.softmax(-1).clamp(min=1e-12)[..., None, :] * (-self.inner.distance(modes)).exp()

    def _blend(self, weights: Tensor, modes: Tensor) -> Tensor:
        return (weights[..., None] * self.inner.mean(modes)).sum(-2)


class Guarded(Wrapper):
    """One action, which rewards or a critic may pull anywhere, and a mixture that only copies the log.

    The action is taken unless it falls in a valley between the mixture's hills. So a log with one way of acting loses
    nothing, and no advantage can outweigh the few steps at which every logged trip turns aside.
    """

    def __init__(self, direct: Head, mixture: Mixture) -> None:
        super().__init__(direct, direct.outputs + mixture.outputs)
        self.mixture = mixture

    def initialise(self, layer: nn.Module) -> None:
        self.mixture.initialise(layer)

    def mean(self, outputs: Tensor, allowed: Tensor | None = None) -> Tensor:
        """Of the one action, before the guard."""
        return self.inner.mean(outputs[..., : self.inner.outputs])

    def choose(self, outputs: Tensor, allowed: Tensor | None = None) -> Tensor:
        return self.mixture.out_of_valleys(self._modes(outputs), super().choose(outputs))

    def sample(self, outputs: Tensor, allowed: Tensor | None = None) -> Tensor:
        return self.mixture.sample(self._modes(outputs))

    def log_likelihood(self, outputs: Tensor, actions: Tensor, allowed: Tensor | None = None) -> Tensor:
        return self.mixture.log_likelihood(self._modes(outputs), actions)

    def imitate(self, outputs: Tensor, actions: Tensor, allowed: Tensor | None = None) -> Tensor:
        return self.inner.imitate(outputs[..., : self.inner.outputs], actions)

    def guard_loss(
        self, outputs: Tensor, actions: Tensor, weights: Tensor | None = None
    ) -> dict[str, Tensor]:
        costs = self.mixture.imitate(self._modes(outputs), actions)
        return {"modes": costs.mean() if weights is None else (costs * weights).sum()}

    def _modes(self, outputs: Tensor) -> Tensor:
        return outputs[..., self.inner.outputs :]


def make_head(label_counts: Sequence[int], modes: int = 1, guarded: bool = False) -> Head:
    """The head for continuous or mixed actions, from their space's `label_counts`."""

    def of(numeric: type[Bounded]) -> Head:
        return Product(label_counts, numeric) if any(label_counts) else numeric(len(label_counts))

    if modes == 1:
        return of(Bounded)
    mixture = Mixture(of(Normal), modes)
    return Guarded(of(Bounded), mixture) if guarded else mixture
