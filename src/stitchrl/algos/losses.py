"""Losses that several methods share. Each checks shapes: [B] minus [B, 1] would silently be [B, B]."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from stitchrl.nets.heads import Bounded, Categorical
from stitchrl.nets.heads import taken as taken
from stitchrl.training.replay import Batch

MOST_FAVOUR = 10.0

Penalty = Callable[[Tensor, Tensor], Tensor]
Pooling = Callable[[Tensor], Tensor]  # a statistic of this batch -> that of every process's


def check_same_shape(first: Tensor, second: Tensor) -> None:
    assert first.shape == second.shape, f"{tuple(first.shape)} against {tuple(second.shape)}"


def squared(predictions: Tensor, targets: Tensor) -> Tensor:
    check_same_shape(predictions, targets)
    return F.mse_loss(predictions, targets, reduction="none")


def huber(predictions: Tensor, targets: Tensor) -> Tensor:
    check_same_shape(predictions, targets)
    return F.huber_loss(predictions, targets, reduction="none")


def expectile(predictions: Tensor, targets: Tensor, level: float) -> Tensor:
    """A level above 0.5 pulls the predictions towards the high targets."""
    return torch.where(targets > predictions, level, 1 - level) * squared(predictions, targets)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """[..., N], [...] -> [...]."""
    return -taken(logits.log_softmax(-1), labels)


def imitation(outputs: Tensor, actions: Tensor, allowed: Tensor | None) -> Tensor:
    """`Head.imitate` for an actor with one mode and one kind of action: outputs [..., A] -> [...]."""
    head = Bounded if actions.is_floating_point() else Categorical
    if head is Bounded:
        check_same_shape(outputs, actions)
    return head(outputs.shape[-1]).imitate(outputs, actions, allowed)


def weighted_sum(values: Tensor, weights: Tensor) -> Tensor:
    check_same_shape(values, weights)
    return (values * weights).sum()


@torch.no_grad()
def favour(advantages: Tensor, weights: Tensor, focus: float, pool: Pooling) -> Tensor:
    """exp(focus · z) of the standardised advantages [...], capped, with a mean of 1 under the steps' `weights`."""
    centred = advantages - pool(weighted_sum(advantages, weights))
    deviations = centred / pool(weighted_sum(centred.square(), weights)).sqrt().clamp(min=1e-6)
    shares = (focus * deviations).exp().clamp(max=MOST_FAVOUR)
    return shares / pool(weighted_sum(shares, weights))


def backup(batch: Batch, next_values: Tensor, discount: float) -> Tensor:
    """r + γ(1 − d)·v′, for next values [B] or [B, K]."""
    shape = (len(batch.rewards), *[1] * (next_values.ndim - 1))
    assert len(next_values) == shape[0]
    return torch.addcmul(batch.rewards.view(shape), batch.continues.view(shape), next_values, value=discount)


def conservative_gap(candidates: Tensor, logged: Tensor) -> Tensor:
    """How far the soft maximum over candidates [..., N] exceeds the logged action's value [...]."""
    check_same_shape(candidates[..., 0], logged)
    return candidates.logsumexp(-1) - logged


def twin_error(values: Tensor, targets: Tensor) -> Tensor:
    """The sum of the critics' mean squared errors: [2, B], [B] -> a scalar."""
    return squared(values, targets.expand(len(values), -1)).mean(1).sum()
