"""One update of a learner: a batch, its phases' optimiser steps, then its target syncs."""

import math
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stitchrl import capture
from stitchrl.nets.kernels import adamw_step, lerp_all
from stitchrl.training.distributed import process_group
from stitchrl.training.method import Handover, Learner, Phase, Settings, Terms


class Optimiser(nn.Module):
    """Fused AdamW for one phase. Its state is buffers, so checkpoints hold it like any weights."""

    def __init__(self, phase: Phase, settings: Settings) -> None:
        super().__init__()
        self.phase, self.settings = phase, settings
        self.weights: list[Tensor] = [weight for module in phase.trains for weight in module.parameters()]
        self.means = self._state("mean", [torch.zeros_like(weight) for weight in self.weights])
        self.squares = self._state("square", [torch.zeros_like(weight) for weight in self.weights])
        self.counts = self._state("count", [weight.new_zeros(()) for weight in self.weights])
        # A tensor, so that a replayed update reads the present one.
        self.rate = torch.zeros((), device=self.weights[0].device if self.weights else None)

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

    def minimise(self, loss: Tensor) -> None:
        # The fused kernel walks memory in order, so each gradient must be laid out as its weight is.
        gradients = [g.contiguous() for g in torch.autograd.grad(loss, self.weights, materialize_grads=True)]
        gradients = process_group().means(gradients)
        with torch.no_grad():
            shrink = None
            if self.settings.clip:
                shrink = (nn.utils.get_total_norm(gradients, foreach=True) / self.settings.clip).clamp(min=1)
            state = self.means, self.squares, self.counts
            decay, betas = self.settings.weight_decay, self.phase.betas
            adamw_step(
                self.weights, gradients, *state, lr=self.rate, betas=betas, weight_decay=decay, shrink=shrink
            )
            if self.phase.after_step:
                self.phase.after_step(self.rate)


class Due(NamedTuple):
    """Which of a learner's phases and syncs an update makes. On a GPU, each such set has its own graph."""

    phases: tuple[bool, ...]
    syncs: tuple[bool, ...]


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
        replayable = learner.replayable and process_group().size == 1
        self.recorder = capture.recorder(learner.replay.device) if replayable else None
        self.captured: dict[Due, capture.Captured[Terms]] = {}

    def forward(self, step: int) -> Terms:
        """Make update number `step`, counted from 0, and return the terms to log."""
        for optimiser in self.optimisers:
            optimiser.rate.fill_(optimiser.learning_rate(step))
        due = Due(
            tuple((step + 1) % optimiser.phase.period == 0 for optimiser in self.optimisers),
            tuple((step + 1) % sync.period == 0 for sync, _, _ in self.syncs),
        )
        if not self.recorder:
            return self.run(due)
        if due not in self.captured:
            self.captured[due] = capture.Captured(partial(self.run, due), self.recorder)
        terms = self.captured[due]()
        # The next replay overwrites them.
        return dict(zip(terms, torch.stack([*terms.values()]), strict=True)) if terms else {}

    def run(self, due: Due) -> Terms:
        batch = self.learner.sample()
        logged: Terms = {}
        handed: tuple[Any, ...] = ()
        for optimiser in compress(self.optimisers, due.phases):
            terms, more = Handover.of(optimiser.phase.loss(batch, *handed))
            handed += more
            first, *others = (term for term in terms.values() if term.requires_grad)
            optimiser.minimise(sum(others, first))
            logged |= {name: term.detach() for name, term in terms.items()}
        with torch.no_grad():
            for sync, target, online in compress(self.syncs, due.syncs):
                lerp_all(target, online, sync.rate)
        return logged
