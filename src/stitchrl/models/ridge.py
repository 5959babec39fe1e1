"""Linear regression in closed form, for many penalties at the price of one."""

import torch
from torch import Tensor

PENALTIES = (
    1e-7,
    1e-5,
    1e-4,
    1e-3,
    1e-2,
    1e-1,
    1.0,
    1e9,
)  # for standardised features. The last leaves the mean
HUBER = 4  # an error counts for at most this many times the root mean square, so that rare jumps do not count


class Ridge:
    """Features [N, F], with a weight for each row [N]. The intercept has no penalty."""

    def __init__(self, features: Tensor, weights: Tensor | None = None) -> None:
        self.weights = (features.new_ones(len(features)) if weights is None else weights).double()[:, None]
        self.mean = self.average(features)
        self.centred = features.double() - self.mean
        self.gram = (self.centred * self.weights).T @ self.centred / len(features)

    def average(self, values: Tensor) -> Tensor:
        return (values * self.weights).sum(0) / self.weights.sum()

    def solve(
        self, targets: Tensor, penalties: tuple[float, ...], width: int | None = None, prior: bool = False
    ) -> Tensor:
        """Targets [N, O] -> coefficients [P, F + 1, O], the intercept last. Only the first `width` features count.

        With `prior`, the penalty pulls towards a random draw in place of zero. Fits then disagree in each direction
        that the rows say nothing about (Osband et al. 2018).
        """
        values, vectors = torch.linalg.eigh(self.gram[:width, :width])
        moments = vectors.T @ (self.centred[:, :width].T @ (targets * self.weights)) / len(targets)
        penalty = values.new_tensor(penalties)[:, None, None]
        totals = values.clamp(min=0)[:, None] + penalty
        turned = moments / totals
        if prior:
            turned += (
                penalty / totals * turned.square().mean(1, keepdim=True).sqrt() * torch.randn_like(moments)
            )
        slopes = turned.new_zeros(len(penalties), len(self.mean), targets.shape[1])
        slopes[:, :width] = vectors @ turned
        return torch.cat([slopes, (self.average(targets) - self.mean @ slopes)[:, None]], 1).float()


def apply(coefficients: Tensor, features: Tensor) -> Tensor:
    """[..., F + 1, O] and [..., N, F] -> [..., N, O]."""
    return features @ coefficients[..., :-1, :] + coefficients[..., -1:, :]


def huber_limits(errors: Tensor, passes: int = 6) -> Tensor:
    """[N, O] -> the size [O] beyond which an error is a rare jump."""
    limits = torch.full_like(errors[0], torch.inf)
    for _ in range(passes):
        limits = HUBER * errors.clamp(-limits, limits).square().mean(0).sqrt()
    return limits + 1e-30


def robust_fit(features: Tensor, targets: Tensor, passes: int = 6) -> Tensor:
    """Huber's regression: [N, F] and [N, O] -> coefficients [F + 1, O]."""
    ridge, working = Ridge(features), targets
    for _ in range(passes):
        coefficients = ridge.solve(working, PENALTIES[:1])[0]
        fitted = apply(coefficients, features)
        limits = huber_limits(errors := targets - fitted)
        working = fitted + errors.clamp(-limits, limits)
    return coefficients


def standardiser(values: Tensor) -> tuple[Tensor, Tensor]:
    """[N, F] -> the mean and the gain [F]. A column that never moves has no gain, and a rare flag a modest one."""
    mean, (low, high) = values.mean(0), values.aminmax(dim=0)
    flags = ((values == low) | (values == high)).all(0)
    spread = (values - mean).square().mean(0).sqrt().maximum(flags * (high - low) / 4)
    return mean, torch.where(spread > 1e-6, 1 / spread, 0)
