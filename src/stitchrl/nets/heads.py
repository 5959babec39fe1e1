"""Action heads: how a network's outputs become actions, and how they learn from logged ones.

A head has no weights. Its actions are scaled: numbers span [-1, 1], and a label is its index. Every method takes any
leading axes. `allowed` is a mask over the labels, which only a categorical head has.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

LOG_STDS = math.log(0.01), 0.0  # of a mode. Without a floor, an action that repeats has an endless density
WIDTH_WEIGHT = 0.05  # beside a squared error: a mode's width needs less of a network than its place does


class Head:
    outputs: int  # that the network must give
    features: int  # of an embedded action: its numbers, then each label one-hot
    numbers: int  # continuous columns

    def blank(self, *shape: int) -> Tensor:
        """Zeros in the form of actions."""
        return torch.zeros(*shape, self.numbers)

    def embed(self, actions: Tensor) -> Tensor:
        """-> [..., features], for a network to read."""
        return actions

    def embedding(self, width: int) -> nn.Module:
        """A new layer: actions -> [..., width]."""
        return nn.Linear(self.features, width)

    def initialise(self, layer: nn.Module) -> None:
        """Prepare the new linear layer that gives the outputs."""

    def mean(self, outputs: Tensor, allowed: Tensor | None = None) -> Tensor:
        """The expected embedded action in the likeliest mode, [..., features]."""
        raise NotImplementedError

    def decode(self, features: Tensor) -> Tensor:
        """The actions nearest to embedded ones."""
        return features

    def choose(self, outputs: Tensor, allowed: Tensor | None = None) -> Tensor:
        """The actions to take."""
        return self.decode(self.mean(outputs, allowed))

    def relax(self, outputs: Tensor, allowed: Tensor | None = None, near: Tensor | None = None) -> Tensor:
        """The chosen actions, embedded, with a gradient for a critic or a model. It passes straight through choices.

        With `near`, they lie in the modes of those actions, and the gradient only moves those modes.
        """
        return self._harden(self.mean(outputs, allowed))

    def sample(self, outputs: Tensor, allowed: Tensor | None = None) -> Tensor:
        """Actions drawn with PyTorch's generator."""
        raise NotImplementedError

    def log_likelihood(self, outputs: Tensor, actions: Tensor, allowed: Tensor | None = None) -> Tensor:
        """-> [...]."""
        raise NotImplementedError

    def imitate(self, outputs: Tensor, actions: Tensor, allowed: Tensor | None = None) -> Tensor:
        """The cost of copying `actions`, [...]: a mean squared error for numbers, and cross-entropy for labels."""
        return -self.log_likelihood(outputs, actions, allowed)

    def guard_loss(
        self, outputs: Tensor, actions: Tensor, weights: Tensor | None = None
    ) -> dict[str, Tensor]:
        """What a method adds to its terms, to fit a `Guarded` head's modes. `weights` are the steps' in a mean."""
        return {}

    def distance(self, outputs: Tensor) -> Tensor:
        """Between each two of K modes: [..., K, outputs] -> [..., K, K]. Above 1, they have a valley between them."""
        raise NotImplementedError

    def _harden(self, features: Tensor) -> Tensor:
        if self.features == self.numbers:
            return features
        return self.embed(self.decode(features.detach())) + (features - features.detach())


class Categorical(Head):
    """One label, as int64 [...]. The outputs are logits."""

    def __init__(self, labels: int) -> None:
        self.outputs, self.features, self.numbers = labels, labels, 0

    def blank(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int64)

    def embed(self, actions: Tensor) -> Tensor:
        return (actions[..., None] == torch.arange(self.features, device=actions.device)).float()

    def embedding(self, width: int) -> nn.Module:
        return nn.Embedding(self.features, width)

    def mean(self, outputs: Tensor, allowed: Tensor | None = None) -> Tensor:
        return forbid(outputs, allowed).softmax(-1)

    def decode(self, features: Tensor) -> Tensor:
        return features.argmax(-1)

    def choose(self, outputs: Tensor, allowed: Tensor | None = None) -> Tensor:
        return forbid(outputs, allowed).argmax(-1)

    def sample(self, outputs: Tensor, allowed: Tensor | None = None) -> Tensor:
        return self.choose(
            outputs - torch.empty_like(outputs).exponential_().log(), allowed
        )  # Gumbel's trick

    def log_likelihood(self, outputs: Tensor, actions: Tensor, allowed: Tensor | None = None) -> Tensor:
        return taken(forbid(outputs, allowed).log_softmax(-1), actions)

    def distance(self, outputs: Tensor) -> Tensor:
        roots = outputs.softmax(-1).sqrt()
        return -2 * (roots @ roots.mT).clamp(min=1e-12).log()  # twice Bhattacharyya's


class Bounded(Head):
    """Numbers [..., A], as the outputs' tanh. As a density, it is a normal one with a deviation of 1."""

    def __init__(self, columns: int) -> None:
        self.outputs = self.features = self.numbers = columns

    def mean(self, outputs: Tensor, allowed: Tensor | None = None) -> Tensor:
        return outputs.tanh()

    def log_std(self, outputs: Tensor) -> Tensor:
        return torch.zeros_like(outputs)

    def sample(self, outputs: Tensor, allowed: Tensor | None = None) -> Tensor:
        mean = self.mean(outputs)
        return (mean + self.log_std(outputs).exp() * torch.randn_like(mean)).clamp(-1, 1)

    def log_likelihood(self, outputs: Tensor, actions: Tensor, allowed: Tensor | None = None) -> Tensor:
        log_std = self.log_std(outputs)
        return normal_log_density((actions - self.mean(outputs)) / log_std.exp(), log_std).sum(-1)

    def imitate(self, outputs: Tensor, actions: Tensor, allowed: Tensor | None = None) -> Tensor:
        return (self.mean(outputs) - actions).square().mean(-1)


class Normal(Bounded):
    """Numbers [..., A] with a learnt deviation each. The outputs are A for the means, then A for those."""

    def __init__(self, columns: int) -> None:
        self.outputs, self.features, self.numbers = 2 * columns, columns, columns

    def mean(self, outputs: Tensor, allowed: Tensor | None = None) -> Tensor:
        return outputs[..., : self.numbers].tanh()

    def log_std(self, outputs: Tensor) -> Tensor:
        least, most = LOG_STDS
        return least + (most - least) * (outputs[..., self.numbers :] + 1).sigmoid()

    def imitate(self, outputs: Tensor, actions: Tensor, allowed: Tensor | None = None) -> Tensor:
        errors, log_std = (self.mean(outputs) - actions).square(), self.log_std(outputs)
        return (errors + WIDTH_WEIGHT * (errors.detach() * (-2 * log_std).exp() / 2 + log_std)).mean(-1)

    def distance(self, outputs: Tensor) -> Tensor:
        # The narrower mode sets the unit, so that a wide one cannot join two that are apart.
        means, precisions = self.mean(outputs), (-2 * self.log_std(outputs)).exp()
        gaps = means[..., None, :] - means[..., None, :, :]
        return (gaps.square() * (precisions[..., None, :] + precisions[..., None, :, :])).sum(-1) / 8


class Product(Head):
    """Mixed actions, as float32 [..., columns]. `label_counts` is 0 for a column of numbers, which `numeric` gives."""

    def __init__(self, label_counts: Sequence[int], numeric: type[Bounded]) -> None:
        self.numeric = [column for column, count in enumerate(label_counts) if not count]
        self.labelled = [column for column, count in enumerate(label_counts) if count]
        self.numbers = len(self.numeric)
        self.parts: list[Head] = [numeric(self.numbers)] if self.numbers else []
        self.parts += [Categorical(count) for count in label_counts if count]
        self.outputs = sum(part.outputs for part in self.parts)
        self.features = sum(part.features for part in self.parts)

    def blank(self, *shape: int) -> Tensor:
        return torch.zeros(*shape, len(self.numeric + self.labelled))

    def embed(self, actions: Tensor) -> Tensor:
        parts = zip(self.parts, self._split(actions), strict=True)
        return torch.cat([part.embed(own) for part, own in parts], -1)

    def embedding(self, width: int) -> nn.Module:
        return _Embedding(self, width)

    def mean(self, outputs: Tensor, allowed: Tensor | None = None) -> Tensor:
        return torch.cat([part.mean(own) for part, own in self._each(outputs)], -1)

    def decode(self, features: Tensor) -> Tensor:
        blocks = features.split([part.features for part in self.parts], -1)
        return self._join([part.decode(own) for part, own in zip(self.parts, blocks, strict=True)])

    def sample(self, outputs: Tensor, allowed: Tensor | None = None) -> Tensor:
        return self._join([part.sample(own) for part, own in self._each(outputs)])

    def log_likelihood(self, outputs: Tensor, actions: Tensor, allowed: Tensor | None = None) -> Tensor:
        parts = zip(self._each(outputs), self._split(actions), strict=True)
        return torch.stack([part.log_likelihood(own, logged) for (part, own), logged in parts]).sum(0)

    def imitate(self, outputs: Tensor, actions: Tensor, allowed: Tensor | None = None) -> Tensor:
        parts = zip(self._each(outputs), self._split(actions), strict=True)
        return torch.stack([part.imitate(own, logged) for (part, own), logged in parts]).sum(0)

    def distance(self, outputs: Tensor) -> Tensor:
        return torch.stack([part.distance(own) for part, own in self._each(outputs)]).sum(0)

    def _each(self, outputs: Tensor) -> list[tuple[Head, Tensor]]:
        return list(zip(self.parts, outputs.split([part.outputs for part in self.parts], -1), strict=True))

    def _split(self, actions: Tensor) -> list[Tensor]:
        columns = actions.unbind(-1)
        numbers = [torch.stack([columns[column] for column in self.numeric], -1)] if self.numbers else []
        return numbers + [columns[column].long() for column in self.labelled]

    def _join(self, parts: list[Tensor]) -> Tensor:
        values = [*parts[0].unbind(-1), *parts[1:]] if self.numbers else parts
        columns = dict(zip(self.numeric + self.labelled, values, strict=True))
        return torch.stack([columns[column].float() for column in sorted(columns)], -1)


class _Embedding(nn.Linear):
    def __init__(self, head: Head, width: int) -> None:
        super().__init__(head.features, width)
        self.head = head

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(self.head.embed(input))


def normal_log_density(deviations: Tensor, log_std: Tensor) -> Tensor:
    """Of a point that lies `deviations` standard deviations from the mean."""
    return -0.5 * (deviations.square() + math.log(2 * math.pi)) - log_std


def taken(values: Tensor, actions: Tensor) -> Tensor:
    """Each row's value of its action: [B, A], [B] -> [B], or for K heads [B, K, A], [B] -> [B, K]."""
    indices = actions.reshape(*actions.shape, *[1] * (values.ndim - actions.ndim))
    return values.gather(-1, indices.expand(*values.shape[:-1], 1))[..., 0]


def forbid(scores: Tensor, allowed: Tensor | None) -> Tensor:
    """Scores in which no forbidden action can win a maximum or get weight in a softmax.

    `allowed` has the scores' shape, or is [B, A] for K heads' scores [B, K, A].
    """
    if allowed is None:
        return scores
    return scores.masked_fill(~(allowed if allowed.ndim == scores.ndim else allowed[:, None]), -1e30)
