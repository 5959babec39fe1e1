"""Several tasks in one update, around shared weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from stitchrl.training.method import Handover, Learner, Phase, Settings, Sync


class MultiTask(Learner):
    """Each loss is the mean of the tasks' own, on batches of equal size, however long their logs are."""

    def __init__(self, learners: Sequence[Learner], settings: Settings) -> None:
        super().__init__(learners[0].replay, settings)
        self.learners, self.tasks = learners, nn.ModuleList(learners)
        self.replayable = all(learner.replayable for learner in learners)

    def sample(self) -> list[Any]:
        return [learner.sample() for learner in self.learners]

    def phases(self) -> list[Phase]:
        return [
            _joined(phases) for phases in zip(*(learner.phases() for learner in self.learners), strict=True)
        ]

    def syncs(self) -> list[Sync]:
        return [
            replace(
                syncs[0],
                online=nn.ModuleList(sync.online for sync in syncs),
                target=nn.ModuleList(sync.target for sync in syncs),
            )
            for syncs in zip(*(learner.syncs() for learner in self.learners), strict=True)
        ]


def _joined(phases: Sequence[Phase]) -> Phase:
    def loss(batches: list[Any], *handed: Sequence[Any]) -> Handover:
        each = zip(phases, batches, *handed, strict=True)
        terms, results = zip(*(Handover.of(phase.loss(*given)) for phase, *given in each), strict=True)
        means = {name: torch.stack([task[name] for task in terms]).mean() for name in terms[0]}
        return Handover(means, tuple(zip(*results, strict=True)))

    # One list, which gives a shared weight once.
    return replace(
        phases[0], loss=loss, trains=[nn.ModuleList(net for phase in phases for net in phase.trains)]
    )


def share(owner: nn.Module, borrower: nn.Module) -> None:
    """Give `borrower` the weights of `owner`, wherever their shapes agree."""
    own = dict(borrower.named_parameters())
    for name, weight in owner.named_parameters():
        if name in own and own[name].shape == weight.shape:
            path, _, leaf = name.rpartition(".")
            borrower.get_submodule(path).register_parameter(leaf, weight)
