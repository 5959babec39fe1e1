"""Whether a trip goes where no logged one went. No model can show a danger that the log never met."""

from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import distance_transform_edt
from scipy.spatial import KDTree
from torch import Tensor

from stitchrl.models.layout import MARGIN
from stitchrl.models.trips import Trips
from stitchrl.training.replay import Replay

USUAL = 0.95  # the share of logged trips that stay within the rest of the log, by definition
CELLS, LEAST_CELLS = 96, 1.5  # along each side of a map, and the least distance that counts
MOST_COLUMNS, MOST_AXES = 16, 10  # for the maps, and for the neighbours
MOST_ALONE = 512  # further columns, which each get a map alone
SIDE_SHARE, SIDE_STEPS = 0.1, 20  # the least of a map's line that must lie on each side of a gap
MOST_POINTS, MOST_QUERIES = 50_000, 40_000


class Leaving(NamedTuple):
    """Shares of some trips."""

    beyond: float  # those far from every logged state. One that only just leaves counts in part
    gaps: float  # those that enter a gap which the logged trips pass on both sides, as if avoiding it


class Coverage:
    """Distances from the logged states, in units of the farthest that a usual logged trip strays from the others.

    A map for each pair of columns finds a gap, such as an obstacle, that other columns' noise would hide. The
    nearest neighbour finds the combinations of many columns.
    """

    def __init__(self, replay: Replay, trips: Trips, amounts: Tensor | None = None) -> None:
        """With `amounts` [rows, A], it is of what `beside` joins, and has only the maps with an amount on one side."""
        rows, owners = (part.cpu() for part in trips.steps())
        observations, folds = replay.observations.cpu(), trips.folds.cpu()[owners]
        if amounts is not None:
            observations = beside(amounts.cpu(), observations)
        states, everywhere = observations[rows], observations[replay.steps().cpu()]
        low, high = everywhere.aminmax(dim=0)
        moving = (high > low).nonzero()[:, 0].tolist() or [0]
        chosen = moving[:: (len(moving) - 1) // MOST_COLUMNS + 1]
        pairs = list(combinations(chosen, 2)) or [(chosen[0], chosen[0])]
        pairs += [(own, own) for own in moving if own not in chosen][:MOST_ALONE]  # every column has an edge
        if amounts is not None:
            count = amounts.shape[1]
            pairs = [
                (own, other)
                for own in range(min(count, MOST_COLUMNS))
                for other in {count, *chosen}
                if own < other
            ]
        self.pairs = torch.tensor(pairs)  # [P, 2]
        self.middle, self.gain = (low + high) / 2, 1 / ((0.5 + MARGIN) * (high - low)).clamp(min=1e-6)
        sample = _thinned(everywhere, MOST_POINTS)
        # The space between a column's few values, such as gears, is no gap.
        levels = 1 + (sample.sort(0).values.diff(dim=0) > 0).sum(0)
        self.gain *= ((levels - 1) * 2 * (1 + 2 * MARGIN) / (CELLS - 1)).clamp(max=1)
        self.axes = torch.linalg.eigh(sample.T.cov().reshape(len(low), -1).nan_to_num()).eigenvectors[
            :, -MOST_AXES:
        ]

        distances = torch.zeros(len(rows), len(self.pairs) + 1)
        stride = len(rows) // MOST_QUERIES + 1
        for fold in folds.unique() if len(folds.unique()) > 1 else ():
            tested, others = ((folds == fold) & (owners % stride == 0)), states[folds != fold]
            if tested.any():
                distances[tested] = self._distances(
                    states[tested], _distance_maps(self._counts(others)), self._tree(others)
                )
        farthest = _farthest(distances, owners, len(trips.first))[::stride]
        floors = torch.tensor([LEAST_CELLS] * len(self.pairs) + [0.1])
        units = farthest.quantile(USUAL, 0, interpolation="higher").maximum(floors)
        self.units = units * (farthest / units).amax(1).quantile(USUAL, interpolation="higher").clamp(min=1)
        counts, self.tree = self._counts(everywhere), self._tree(everywhere)
        self.maps = _distance_maps(counts)
        self.gap_maps = self.maps * _enclosed(counts)[:, None]

    def leaving(self, states: Tensor, owners: Tensor, trips: int) -> Leaving:
        """Of states [N, D], and the trip of each [N]."""
        scores = [
            torch.stack(
                [(self._distances(own, self.maps, self.tree) / self.units).amax(1), self.strays(own)[1]], 1
            )
            for own in states.split(8192)
        ]
        beyond, within = _farthest(torch.cat(scores), owners, trips).T
        return Leaving((beyond - 1).clamp(0, 1).mean().item(), (within > 1).float().mean().item())

    def strays(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """[N, D] -> the greatest distance on any map [N], and that into any gap. Both have a gradient."""
        distances = self._on_maps(states.cpu(), torch.cat([self.maps, self.gap_maps], 1)) / self.units[:-1]
        anywhere, in_gaps = distances.amax(2).to(states.device)
        return anywhere, in_gaps

    def _places(self, states: Tensor) -> Tensor:
        """[N, D] -> [P, N, 2], in [-1, 1]."""
        return ((states - self.middle) * self.gain)[:, self.pairs].transpose(0, 1)

    def _counts(self, states: Tensor) -> Tensor:
        """Of the states in each cell, [P, CELLS, CELLS]."""
        cells = (
            (((states - self.middle) * self.gain + 1) / 2 * (CELLS - 1)).round().long().clamp(0, CELLS - 1)
        )
        counts = [
            (cells[:, down] * CELLS + cells[:, across]).bincount(minlength=CELLS**2)
            for across, down in self.pairs
        ]
        return torch.stack(counts).view(-1, CELLS, CELLS)

    def _on_maps(self, states: Tensor, maps: Tensor) -> Tensor:
        """[N, D] and [P, C, CELLS, CELLS] -> [C, N, P]."""
        places = self._places(states)[:, None]
        return F.grid_sample(maps, places, padding_mode="border", align_corners=True)[:, :, 0].permute(
            1, 2, 0
        )

    def _tree(self, states: Tensor) -> KDTree:
        return KDTree(np.unique(_thinned(states, MOST_POINTS) @ self.axes, axis=0))

    def _distances(self, states: Tensor, maps: Tensor, tree: KDTree) -> Tensor:
        nearest, _ = tree.query(states @ self.axes, eps=1)
        return torch.cat([self._on_maps(states, maps)[0], torch.from_numpy(nearest).float()[:, None]], 1)


def beside(amounts: Tensor, states: Tensor) -> Tensor:
    """Continuous actions [N, A], a constant, against which an action is seen alone, and their states [N, D]."""
    return torch.cat([amounts, torch.zeros_like(amounts[:, :1]), states], 1)


def _distance_maps(counts: Tensor) -> Tensor:
    """Each cell's distance from the nearest that holds a state, [P, 1, CELLS, CELLS]."""
    return torch.from_numpy(np.stack([distance_transform_edt(own == 0) for own in counts.numpy()])).float()[
        :, None
    ]


def _enclosed(counts: Tensor) -> Tensor:
    """Whether many states lie on each side of a cell, along its row or its column."""
    enclosed = torch.zeros_like(counts, dtype=torch.bool)
    for axis in (1, 2):
        before, total = counts.cumsum(axis), counts.sum(axis, keepdim=True)
        enclosed |= before.minimum(total - before) >= (SIDE_SHARE * total).clamp(min=SIDE_STEPS)
    return enclosed


def _thinned(states: Tensor, most: int) -> Tensor:
    return states[:: len(states) // most + 1]


def _farthest(distances: Tensor, owners: Tensor, trips: int) -> Tensor:
    """[N, V] -> each trip's greatest, [trips, V]."""
    greatest = distances.new_zeros(trips, distances.shape[1])
    return greatest.scatter_reduce_(0, owners[:, None].expand_as(distances), distances, "amax")
