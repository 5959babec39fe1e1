"""The parts of a world model: ensembles that predict numbers or labels, and can replay a logged outcome's luck."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stitchrl.models.ridge import huber_limits
from stitchrl.nets.mlp import mlp

FARTHEST = 8.0  # deviations. Past it, only the linear part goes on


class Predictor(nn.Module):
    """K members, each a linear map of the inputs and of a small network's last hidden layer.

    An outcome is a function of the prediction and of a `surprise`, which no action changes. So a logged outcome's
    surprise tells what would have happened, with the same luck, after other inputs.
    """

    mean: Tensor  # [I]
    gain: Tensor  # [I]
    curved: Tensor  # [I]: 1 for the inputs that the network sees
    coefficients: Tensor  # [K, I + hidden + 1, O]

    def __init__(self, inputs: int, outputs: int, members: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.members, self.outputs = members, outputs
        self.body = mlp(inputs, hidden, 1, members=members)[:-1]
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("gain", torch.zeros(inputs))
        self.register_buffer("curved", torch.ones(inputs))
        self.register_buffer("coefficients", torch.zeros(members, inputs + hidden[-1] + 1, outputs))

    def standardise(self, inputs: Tensor) -> Tensor:
        return (inputs - self.mean) * self.gain

    def hidden(self, standard: Tensor) -> Tensor:
        return self.body(standard.clamp(-FARTHEST, FARTHEST) * self.curved)

    def member_features(self, member: int, inputs: Tensor) -> Tensor:
        """[N, I] -> [N, I + hidden], without the work of the other members."""
        standard, own = self.standardise(inputs), {n: w[[member]] for n, w in self.body.named_parameters()}
        hidden = torch.func.functional_call(self.body, own, standard.clamp(-FARTHEST, FARTHEST) * self.curved)
        return torch.cat([standard, hidden[0]], 1)

    def forward(self, inputs: Tensor) -> Tensor:
        """[B, I] or [K, B, I] -> [K, B, O]."""
        if not self.gain.any():  # there was nothing to learn
            return self.coefficients[:, -1:].expand(-1, inputs.shape[-2], -1)
        linear, curved, bias = self.coefficients.tensor_split([len(self.mean), -1], 1)
        outputs = torch.baddbmm(
            bias, standard := self.standardise(inputs).expand(self.members, -1, -1), linear
        )
        return torch.baddbmm(outputs, self.hidden(standard), curved) if curved.any() else outputs

    def surprise(self, predictions: Tensor, outcomes: Tensor) -> Tensor:
        raise NotImplementedError

    def outcome(self, predictions: Tensor, surprises: Tensor) -> Tensor:
        raise NotImplementedError

    def losses(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """[..., O] -> [..., O]. Outputs that are fitted together have the same loss."""
        raise NotImplementedError

    def working(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The targets [N, O] and weights [N] whose regression is one Newton step from `predictions`."""
        raise NotImplementedError


class Regressor(Predictor):
    """The surprise is the residual. If `robust`, rare jumps, such as a new set point, do not sway the fit."""

    def __init__(self, inputs: int, outputs: int, members: int, hidden: Sequence[int], robust: bool) -> None:
        super().__init__(inputs, outputs, members, hidden)
        self.robust = robust

    def surprise(self, predictions: Tensor, outcomes: Tensor) -> Tensor:
        return outcomes - predictions

    def outcome(self, predictions: Tensor, surprises: Tensor) -> Tensor:
        return predictions + surprises

    def losses(self, predictions: Tensor, targets: Tensor) -> Tensor:
        squares = (predictions - targets).square()
        return (1 + squares).sqrt() - 1 if self.robust else squares

    def working(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if self.robust:
            limits = huber_limits(errors := targets - predictions)
            targets = predictions + errors.clamp(-limits, limits)
        return targets, torch.ones_like(targets[:, 0])


class Classifier(Predictor):
    """Logits for groups of labels, side by side. Outcomes are one-hot, and the surprise is Gumbel noise."""

    def __init__(self, inputs: int, groups: Sequence[int], members: int, hidden: Sequence[int]) -> None:
        super().__init__(inputs, sum(groups), members, hidden)
        self.groups = list(groups)

    def each(self, function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        if len(self.groups) < 2:
            return function(values) if self.groups else values
        return torch.cat([function(group) for group in values.split(self.groups, -1)], -1)

    def log_chances(self, logits: Tensor) -> Tensor:
        return self.each(lambda group: group.log_softmax(-1), logits)

    def surprise(self, predictions: Tensor, outcomes: Tensor) -> Tensor:
        """A draw of the noise, given that it led to `outcomes` (Oberst and Sontag 2019). Zeros give a free draw."""
        # Each label waits for an exponential time, divided by its chance, and the first to come wins.
        waits = torch.empty_like(predictions).exponential_()
        winners = self.each(lambda group: group.sum(-1, keepdim=True).expand_as(group), waits * outcomes)
        return -(self.log_chances(predictions).exp() * winners + (1 - outcomes) * waits + 1e-38).log()

    def outcome(self, predictions: Tensor, surprises: Tensor) -> Tensor:
        """Its gradient is that of the chances."""
        scores = predictions.detach() + surprises
        drawn = self.each(lambda group: F.one_hot(group.argmax(-1), group.shape[-1]).float(), scores)
        if not predictions.requires_grad:
            return drawn
        chances = self.log_chances(predictions).exp()
        return drawn + chances - chances.detach()

    def losses(self, predictions: Tensor, targets: Tensor) -> Tensor:
        terms = -self.log_chances(predictions) * targets
        return self.each(lambda group: group.sum(-1, keepdim=True).expand_as(group), terms)

    def working(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        chances = self.log_chances(predictions).exp()
        curvature = 2 * (chances * (1 - chances)).amax(-1, keepdim=True) + 1e-3
        return predictions + (targets - chances) / curvature, curvature[:, 0]
