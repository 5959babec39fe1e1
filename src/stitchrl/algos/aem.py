"""Attention Ensemble Mixture (Han, Afifi, Moungla and Marot 2025).

An attention network weighs K Q heads for each transition. Total error is bounded by accumulated Bellman
errors (Theorem 1), so a head with a large one counts for less.
"""

from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from stitchrl.algos.dqn import QLearning, QSettings
from stitchrl.algos.losses import Penalty, backup, check_same_shape, taken
from stitchrl.algos.rem import mixed_backup
from stitchrl.policy.ensemble import AttentionActor, AttentionConfig
from stitchrl.settings import Fraction
from stitchrl.training.method import Handover, Phase, Terms
from stitchrl.training.registry import register
from stitchrl.training.replay import Batch


class AEMSettings(QSettings, AttentionConfig):
    backup: Literal["awbb", "wqf"] = "awbb"
    kl_weight: NonNegativeFloat = 1.0
    delay: PositiveInt = 2  # Q updates for each attention update
    even_share: Fraction = 0.25  # of the weight in the Q loss. A head without any would never catch up
    attention_lr: PositiveFloat = 3e-3


def awbb(
    batch: Batch, weights: Tensor, values: Tensor, next_values: Tensor, discount: float, penalty: Penalty
) -> Tensor:
    """Attention-weighted Bellman backups: each head takes its own maximum. -> the terms α_i·ℓ_i, [B, K]."""
    check_same_shape(weights, values)
    return weights * penalty(values, backup(batch, next_values.amax(-1), discount))


def wqf(
    batch: Batch, weights: Tensor, values: Tensor, next_values: Tensor, discount: float, penalty: Penalty
) -> Tensor:
    """The weighted Q function, Appendix B's ablation: the maximum follows the weighting. -> [B, 1]."""
    return penalty(*mixed_backup(batch, weights, values, next_values, discount))[:, None]


def log_ideal_attention(errors: Tensor) -> Tensor:
    """Bellman errors [B, K] -> log p, where p_i ∝ 1/|δ_i|."""
    return errors.abs().clamp(min=1e-6).log().neg().log_softmax(1)


def kl_divergence(log_weights: Tensor, log_ideal: Tensor) -> Tensor:
    """KL(α ‖ p): [B, K], [B, K] -> [B]."""
    check_same_shape(log_weights, log_ideal)
    return (log_weights.exp() * (log_weights - log_ideal)).sum(1)


def floored(log_weights: Tensor, even_share: float) -> Tensor:
    """The heads' weights in the Q loss, [B, K]: their attention, but for a share that is spread evenly."""
    return (1 - even_share) * log_weights.detach().exp() + even_share / log_weights.shape[1]


def attention_terms(
    log_weights: Tensor, errors: Tensor, weighted: Tensor, penalty: Penalty, kl_weight: float
) -> Terms:
    """Alone, the `weighted` error [B] would put all attention [B, K] on one head. The KL term spreads it."""
    with torch.no_grad():
        # Relative to the heads' mean, or large errors would outweigh the KL term and attention would collapse.
        typical = penalty(errors, torch.zeros_like(errors)).mean(1).clamp(min=1e-12)
        entropy = -(log_weights.exp() * log_weights).sum(1).mean()
    return {
        "attention": (weighted / typical).mean(),
        "kl": kl_weight * kl_divergence(log_weights, log_ideal_attention(errors)).mean(),
        "attention_entropy": entropy,
    }


@register("aem", AEMSettings, "discrete")
class AEM(QLearning):
    paper = dict(QLearning.paper, independent=True, attention_hidden=(256, 128), even_share=0)
    Actor = AttentionActor
    settings: AEMSettings
    actor: AttentionActor

    def phases(self) -> list[Phase]:
        settings = self.settings
        return [
            self.q_phase(self.q_loss, self.actor.q),
            Phase(
                self.attention_loss, [self.actor.attention], lr=settings.attention_lr, period=settings.delay
            ),
        ]

    def q_loss(self, batch: Batch) -> Handover:
        every, next_values = self.actor.q(batch.observations), self.next_values(batch)
        values = taken(every, batch.actions)
        log_weights = self.actor.log_attention(
            batch.observations, batch.actions, batch.next_observations, next_values
        )
        weights = floored(log_weights, self.settings.even_share)
        terms = {
            "bellman": self.weighted(batch, weights, values, next_values).mean(),
            "value": values.detach().mean(),
        }
        terms |= self.conservative(batch, every, values, weights)
        return Handover(terms, (log_weights, values.detach(), next_values))

    def attention_loss(self, batch: Batch, log_weights: Tensor, values: Tensor, next_values: Tensor) -> Terms:
        errors = values - backup(batch, next_values.amax(-1), self.settings.discount)
        weighted = self.weighted(batch, log_weights.exp(), values, next_values)
        return attention_terms(log_weights, errors, weighted, self.penalty, self.settings.kl_weight)

    def weighted(self, batch: Batch, weights: Tensor, values: Tensor, next_values: Tensor) -> Tensor:
        """Each transition's Bellman error under the attention `weights`, [B]."""
        terms = awbb if self.settings.backup == "awbb" else wqf
        return terms(batch, weights, values, next_values, self.settings.discount, self.penalty).sum(1)
