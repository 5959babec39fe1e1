"""The parts of a log that are replayed, and which members of an ensemble have not seen each."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stitchrl.training.replay import Replay

FEWEST_TRIPS = 10
STRETCHES = (1000, 500, 250, 200, 100, 50)  # lengths, in steps
ENOUGH_STRETCHES = 20


class Trips(NamedTuple):
    """E episodes, or stretches of long recordings, in K folds. Member k is not fitted to folds k and k + 1."""

    first: Tensor  # [E]: rows of the replay
    lengths: Tensor  # [E]: as logged
    horizons: Tensor  # [E]: the most steps that another policy is given
    row_folds: Tensor  # [rows]: -1 where a row only helps to learn features
    members: int
    width: int = 2  # the folds that each member leaves out

    @staticmethod
    def of(replay: Replay, members: int, usable: Tensor | None = None, stretch: int | None = None) -> Trips:
        """Those that lie wholly in the `usable` rows [rows]."""
        steps = replay.remaining > 0
        starts, lengths = runs_of(steps if usable is None else steps & usable)
        if stretch:
            # A stretch that ends in a termination is as long as it could be.
            ended = replay.continues[starts + lengths - 1] == 0
            counts = torch.where(ended, lengths + stretch - 1, lengths) // stretch
            run = torch.repeat_interleave(counts)
            offsets = stretch * (torch.arange(len(run), device=run.device) - (counts.cumsum(0) - counts)[run])
            starts, lengths = starts[run] + offsets, (lengths[run] - offsets).clamp(max=stretch)
        terminated = replay.continues[starts + lengths - 1] == 0
        horizons = torch.where(terminated, stretch or replay.sizes.horizon, lengths)

        folds = torch.randperm(len(starts), device=starts.device) % members
        owners = torch.searchsorted(starts, torch.arange(len(steps), device=steps.device), right=True) - 1
        row_folds = folds[owners.clamp(min=0)] if len(starts) else torch.zeros_like(owners)
        return Trips(
            starts, lengths, horizons, row_folds if usable is None else row_folds.where(usable, -1), members
        )

    @property
    def folds(self) -> Tensor:
        return self.row_folds[self.first]

    def left_out(self, rows: Tensor) -> Tensor:
        """[N] -> [K, N]: whether each member is kept from the row."""
        folds, members = self.row_folds[rows], torch.arange(self.members, device=rows.device)[:, None]
        return (folds >= 0) & ((folds - members) % self.members < self.width)

    def steps(self) -> tuple[Tensor, Tensor]:
        """Each logged step's row and trip, [N] and [N]."""
        owners = torch.repeat_interleave(self.lengths)
        before = (self.lengths.cumsum(0) - self.lengths)[owners]
        return self.first[owners] + torch.arange(len(owners), device=owners.device) - before, owners

    def ranges(self, replay: Replay) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where each starts and ends among the steps of the replay's dataset."""
        starts = torch.searchsorted(replay.steps(), self.first)
        return starts.numpy(), (starts + self.lengths).numpy()

    def returns(self, replay: Replay, discount: float) -> Tensor:
        """As logged, [E]."""
        rows, owners = self.steps()
        earned = replay.rewards[rows].double() * discount ** (rows - self.first[owners]).double()
        return earned.new_zeros(len(self.first)).index_add_(0, owners, earned)

    def subset(self, count: int) -> Trips:
        """At most `count`, spread evenly over the folds."""
        if count >= len(self.first):
            return self
        order = torch.randperm(len(self.first))
        order = order[self.folds[order].argsort(stable=True)]
        kept = order[torch.arange(count) * len(order) // count].sort().values
        return self._replace(first=self.first[kept], lengths=self.lengths[kept], horizons=self.horizons[kept])


def runs_of(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Where each run of true values starts, and its length."""
    edges = mask.int().diff(prepend=mask.new_zeros(1).int(), append=mask.new_zeros(1).int())
    starts = (edges > 0).nonzero()[:, 0]
    return starts, (edges < 0).nonzero()[:, 0] - starts


def is_record(terminated: NDArray[np.bool_], continuing: bool, episodes: int) -> bool:
    """Whether stretches stand for episodes: in an unbroken record, or among few `episodes` that do not end."""
    return continuing or (episodes < FEWEST_TRIPS and int(terminated.sum()) <= 1)


def stretch_for(lengths: NDArray[np.int64]) -> int:
    """The longest round length that cuts recordings into enough stretches, or the days that they already are."""
    values, counts = np.unique(lengths, return_counts=True)
    usual = int(values[counts.argmax()])
    if counts.max() >= FEWEST_TRIPS and 2 * usual * counts.max() >= lengths.sum():
        return usual
    for length in STRETCHES:
        count = (lengths // length).sum()
        if count >= ENOUGH_STRETCHES and 3 * count * length >= 2 * lengths.sum():
            return length
    return min(STRETCHES[-1], int(np.median(lengths)))
