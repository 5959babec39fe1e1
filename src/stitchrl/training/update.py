"""One update of a learner: a batch, its phases' optimiser steps, then its target syncs."""

import math

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from stitchrl.training.method import Learner, Phase, Settings, Terms


class Optimiser(nn.Module):
    """Fused AdamW for one phase. Its state is buffers, so checkpoints hold it like any weights."""

    def __init__(self, phase: Phase, settings: Settings) -> None:
        super().__init__()
        self.phase, self.settings = phase, settings
        self.weights: list[Tensor] = [weight for module in phase.trains for weight in module.parameters()]
        self.means = self._state("mean", [torch.zeros_like(weight) for weight in self.weights])
        self.squares = self._state("square", [torch.zeros_like(weight) for weight in self.weights])
        self.counts = self._state("count", [weight.new_zeros(()) for weight in self.weights])

    def _state(self, name: str, tensors: list[Tensor]) -> list[Tensor]:
        for index, tensor in enumerate(tensors):
            self.register_buffer(f"{name}{index}", tensor)
        return tensors

    def learning_rate(self, step: int) -> float:
        settings = self.settings
        rate, warmup = self.phase.lr or settings.lr, settings.warmup
        if (self.phase.schedule or settings.schedule) == "cosine":
            rate *= (1 + math.cos(math.pi * step / settings.steps)) / 2
            warmup = min(warmup, settings.steps // 10)
        return rate * min(1, (step + 1) / (warmup + 1))

    def minimise(self, loss: Tensor, step: int) -> None:
        # The fused kernel walks memory in order, so each gradient must be laid out as its weight is.
        gradients = [g.contiguous() for g in torch.autograd.grad(loss, self.weights, materialize_grads=True)]
        with torch.no_grad():
            shrink = None
            if self.settings.clip:
                shrink = (nn.utils.get_total_norm(gradients, foreach=True) / self.settings.clip).clamp(min=1)
            adamw(
                self.weights,
                gradients,
                self.means,
                self.squares,
                [],
                self.counts,
                fused=True,
                grad_scale=shrink,
                amsgrad=False,
                beta1=self.phase.betas[0],
                beta2=self.phase.betas[1],
                lr=self.learning_rate(step),
                weight_decay=self.settings.weight_decay,
                eps=1e-8,
                maximize=False,
            )
            if self.phase.after_step:
                self.phase.after_step(self.learning_rate(step))


class Update(nn.Module):
    """A learner with its optimisers. Its `state_dict` is all that a checkpoint needs, bar the random state."""

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.learner = learner.to(learner.replay.device).train()
        self.optimisers = [Optimiser(phase, learner.settings) for phase in learner.phases()]
        self.moments = nn.ModuleList(self.optimisers)
        self.syncs = [
            (sync, list(sync.target.parameters()), list(sync.online.parameters())) for sync in learner.syncs()
        ]

    def forward(self, step: int) -> Terms:
        """Make update number `step`, counted from 0, and return the terms to log."""
        batch = self.learner.sample()
        logged: Terms = {}
        for optimiser in self.optimisers:
            if (step + 1) % optimiser.phase.period == 0:
                terms = optimiser.phase.loss(batch)
                first, *others = (term for term in terms.values() if term.requires_grad)
                optimiser.minimise(sum(others, first), step)
                logged |= {name: term.detach() for name, term in terms.items()}
        with torch.no_grad():
            for sync, target, online in self.syncs:
                if (step + 1) % sync.period == 0:
                    torch._foreach_lerp_([*target], [*online], sync.rate)
        return logged
