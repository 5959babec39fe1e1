"""A log as scaled tensors on the training device, and batches of its transitions."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from stitchrl.data.dataset import Dataset
from stitchrl.errors import StitchError
from stitchrl.policy.actor import Sizes
from stitchrl.policy.scaling import Scaling
from stitchrl.training.distributed import process_group


class Batch(NamedTuple):
    rows: Tensor  # [B]: where in the replay these came from
    observations: Tensor  # [B, D]
    actions: Tensor  # [B, A] in [-1, 1], or indices [B]
    rewards: Tensor  # [B]
    next_observations: Tensor  # [B, D]
    continues: Tensor  # [B]: 0 after a termination or a lost life; 1 elsewhere, time limits included
    allowed: Tensor | None  # [B, A]
    next_allowed: Tensor | None  # [B, A]


class Episodes(NamedTuple):
    """E episodes of N steps in all, scaled."""

    observations: Tensor  # [N, D]
    actions: Tensor  # [N, A] or [N]
    rewards: Tensor  # [N]
    allowed: Tensor | None  # [N, A]
    lengths: Tensor  # [E]
    terminated: Tensor  # [E]
    final_observations: Tensor  # [E, D]
    has_final: Tensor  # [E]
    life_lost: Tensor | None = None  # [N]

    @staticmethod
    def of(data: Dataset, scaling: Scaling) -> Episodes:
        def scaled(observations: NDArray[Any]) -> Tensor:
            if scaling.vision:  # frames stay in the log until a batch needs them
                return torch.zeros(len(observations), 0)
            return scaling.observations(torch.tensor(observations))

        return Episodes(
            observations=scaled(data.observations),
            actions=in_chunks(scaling.actions, torch.tensor(data.actions)),
            rewards=scaling.rewards(torch.tensor(data.rewards)),
            allowed=None if data.action_masks is None else torch.tensor(data.action_masks),
            lengths=torch.tensor(data.lengths),
            terminated=torch.tensor(data.terminated),
            final_observations=scaled(data.final_observations),
            has_final=torch.tensor(data.has_final) & (scaling.vision is None),
            life_lost=None if data.life_lost is None else torch.tensor(data.life_lost),
        )


class Replay:
    """An episode of T steps takes T + 1 rows, ending with its final observation, so row i + 1 follows row i."""

    def __init__(self, data: Dataset, scaling: Scaling, device: torch.device, spare_rows: int = 0) -> None:
        self.data = data
        self.scaling, self.device, self.sequential = scaling, device, data.sequential
        space, joined = data.task.actions, scaling.combinations
        self.sizes = Sizes(
            observations=scaling.vision.config.features if scaling.vision else data.observations.shape[1],
            actions=space.size if joined is None else len(joined),
            discrete=space.kind == "discrete" or joined is not None,
            horizon=int(data.lengths.max()),
            label_counts=space.label_counts if space.kind == "mixed" and joined is None else (),
        )
        self._fill(Episodes.of(data, scaling), spare_rows)

    def _fill(self, episodes: Episodes, spare_rows: int = 0) -> None:
        capacity = len(episodes.rewards) + len(episodes.lengths) + spare_rows
        with self.device:
            self.observations = torch.zeros(capacity, episodes.observations.shape[1])
            self.actions = torch.zeros(capacity, *episodes.actions.shape[1:], dtype=episodes.actions.dtype)
            self.rewards = torch.zeros(capacity)
            self.continues = torch.ones(capacity)
            self.has_next = torch.zeros(capacity, dtype=torch.bool)  # the next observation is known
            self.timesteps = torch.zeros(capacity, dtype=torch.int64)
            self.remaining = torch.zeros(capacity, dtype=torch.int64)  # steps left, this one included
            masked = episodes.allowed is not None
            self.allowed = torch.ones(capacity, self.sizes.actions, dtype=torch.bool) if masked else None
            self._usable = torch.zeros(capacity, dtype=torch.int64)
        self.used = self._step_count = 0
        self.transitions = self._usable[:0]  # the rows that a Bellman backup can use
        self.extend(episodes)

    def extend(self, episodes: Episodes) -> None:
        """Append within `spare_rows`."""
        new = Episodes(*(None if part is None else part.to(self.device) for part in episodes))  # type: ignore[arg-type]
        owners = torch.repeat_interleave(new.lengths)  # each step's episode
        rows = self.used + torch.arange(len(owners), device=self.device) + owners
        ends = self.used + (new.lengths + 1).cumsum(0) - 1
        self.used += len(rows) + len(ends)
        self._step_count += len(rows)
        self.sizes = self.sizes.model_copy(
            update={"horizon": max(self.sizes.horizon, int(new.lengths.max()))}
        )

        self.observations[rows] = new.observations
        self.observations[ends] = torch.where(new.has_final[:, None], new.final_observations, 0)
        self.actions[rows] = new.actions
        self.rewards[rows] = new.rewards
        self.continues[ends - 1] = (~new.terminated).float()
        if new.life_lost is not None:
            self.continues[rows[new.life_lost]] = 0
        self.has_next[rows] = True
        self.has_next[ends - 1] = new.has_final
        self.remaining[rows] = ends[owners] - rows
        self.timesteps[rows] = new.lengths[owners] - self.remaining[rows]

        bootstraps = self.has_next[rows]
        if self.allowed is not None and new.allowed is not None:
            self.allowed[rows] = new.allowed
            bootstraps = self.remaining[rows] > 1  # a final observation has no mask
        usable, count = rows[bootstraps | (self.continues[rows] == 0)], len(self.transitions)
        self._usable[count : count + len(usable)] = usable
        self.transitions = self._usable[: count + len(usable)]

    def rearranged(
        self, rows: Tensor, lengths: Tensor, actions: Tensor, rewards: Tensor, next_rows: Tensor
    ) -> Replay:
        """New episodes of `lengths` [E] through the states at `rows` [N], each step leading to `next_rows`."""
        last = lengths.cumsum(0) - 1
        as_logged = next_rows[last] == rows[last] + 1
        episodes = Episodes(
            observations=self.observations[rows],
            actions=actions,
            rewards=rewards,
            allowed=None if self.allowed is None else self.allowed[rows],
            lengths=lengths,
            terminated=as_logged & (self.continues[rows[last]] == 0),
            final_observations=self.observations[next_rows[last]],
            has_final=~as_logged | self.has_next[rows[last]],
        )
        replay = copy.copy(self)
        replay.sizes = self.sizes.model_copy(update={"horizon": int(lengths.max())})
        replay._fill(episodes)
        return replay

    def with_unit_rewards(self) -> tuple[Replay, float]:
        """The same log with its rewards divided by their root mean square, and that divisor."""
        replay, size = copy.copy(self), self.rewards[self.steps()].square().mean().sqrt().item() or 1.0
        replay.rewards = self.rewards / size
        return replay, size

    def steps(self) -> Tensor:
        """The rows that hold an action, in order."""
        return self.remaining.nonzero()[:, 0]

    def episode_bounds(self) -> tuple[Tensor, Tensor]:
        """The rows of each episode's first and last step."""
        last = (self.remaining == 1).nonzero()[:, 0]
        return last - self.timesteps[last], last

    def sample(self, size: int, rows: Tensor | None = None) -> Batch:
        """`size` of `rows`, with replacement. By default, of all the transitions."""
        return self.gather(draw(self.enough_transitions() if rows is None else rows, size))

    def enough_transitions(self) -> Tensor:
        if 3 * len(self.transitions) < self._step_count:
            raise StitchError(
                f"Only {len(self.transitions):,} of the log's {self._step_count:,} steps can be backed up: the others "
                "end a recording without a next observation, or without its action mask. Give longer episodes "
                "or next observations, leave the masks out with --action-masks '', or use bc."
            )
        return self.transitions

    def gather(self, rows: Tensor) -> Batch:
        following = rows + 1
        return Batch(
            rows=rows,
            observations=self.observations.index_select(0, rows),
            actions=self.actions.index_select(0, rows),
            rewards=self.rewards.index_select(0, rows),
            next_observations=self.observations.index_select(0, following),
            continues=self.continues.index_select(0, rows),
            allowed=None if self.allowed is None else self.allowed[rows],
            next_allowed=None if self.allowed is None else self.allowed[following],
        )


def draw(rows: Tensor, size: int) -> Tensor:
    return rows.index_select(0, process_group().draw(len(rows), size, rows.device))


@torch.no_grad()
def in_chunks(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """`function(rows)` for a whole log, in bounded memory."""
    return torch.cat([function(chunk) for chunk in rows.split(2048)])
