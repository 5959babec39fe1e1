"""Which of a log's numbers are labels, and how a world model writes observations and actions."""

import torch
from torch import Tensor, nn

from stitchrl.nets.modes import make_head
from stitchrl.policy.history import Lags
from stitchrl.settings import Config

MOST_LABELS = 256  # of one action. The rarer ones share a code
MARGIN = 0.25  # an imagined observation stays within this share of the logged range beyond it


class Layout(Config):
    """What a log decides about a model's shape."""

    observations: int
    numbers: tuple[int, ...]  # the columns that change by an amount
    categories: tuple[tuple[int, ...], ...]  # the columns of each one-hot group, or one that has two values
    label_counts: tuple[int, ...]  # of each action column, or 0 where it is continuous
    lags: Lags = Lags()

    @property
    def category_sizes(self) -> list[int]:
        return [max(2, len(columns)) for columns in self.categories]

    @property
    def label_sizes(self) -> list[int]:
        return [min(count, MOST_LABELS) for count in self.label_counts if count]

    @property
    def amounts(self) -> int:
        """The number of continuous actions."""
        return self.label_counts.count(0)

    @property
    def actions(self) -> int:
        return self.amounts + sum(self.label_sizes)

    @property
    def features(self) -> int:
        return self.lags.width(self.observations, self.actions)

    @staticmethod
    def of(observations: Tensor, label_counts: tuple[int, ...]) -> Layout:
        """From the values [N, D], so that one-hot columns are found in a plain array too."""
        low, high = observations.aminmax(dim=0)
        on, moves = observations == high, low < high
        flags = ((on | (observations == low)).all(0) & moves).nonzero()[:, 0].tolist()
        numbers, groups = (
            tuple(column for column in moves.nonzero()[:, 0].tolist() if column not in flags),
            [],
        )
        while flags:
            size, total = 1, torch.zeros_like(on[:, 0], dtype=torch.int64)
            for count, column in enumerate(flags, 1):
                total += on[:, column]
                if total.max() > 1 or total.min() == 1:
                    size = count if total.max() == 1 else 1
                    break
            groups.append(tuple(flags[:size]))
            flags = flags[size:]
        return Layout(
            observations=len(low), numbers=numbers, categories=tuple(groups), label_counts=label_counts
        )


class ObservationCodes(nn.Module):
    """Scaled observations [..., D], as numbers and as one-hot categories."""

    low: Tensor
    high: Tensor
    number_columns: Tensor
    label_columns: Tensor
    label_highs: Tensor

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.register_buffer("low", torch.zeros(layout.observations))
        self.register_buffer("high", torch.zeros(layout.observations))
        # Each label says that its column is high, but for the first of a column that stands alone.
        labels = [
            (column, high)
            for group in layout.categories
            for column, high in ([(group[0], False)] * (len(group) == 1) + [(own, True) for own in group])
        ]
        for name, values in [
            ("number_columns", layout.numbers),
            ("label_columns", [column for column, _ in labels]),
            ("label_highs", [high for _, high in labels]),
        ]:
            self.register_buffer(name, torch.tensor(values, dtype=torch.int64), persistent=False)

    def numbers(self, observations: Tensor) -> Tensor:
        return observations[..., self.number_columns]

    def categories(self, observations: Tensor) -> Tensor:
        on = (2 * observations > self.low + self.high)[..., self.label_columns]
        return (on == self.label_highs).float()

    def join(self, numbers: Tensor, categories: Tensor) -> Tensor:
        span, columns = self.high - self.low, self.label_columns
        joined = self.low.expand(*numbers.shape[:-1], -1).index_copy(-1, self.number_columns, numbers)
        joined = joined.index_add(-1, columns, categories * self.label_highs * span[columns])
        return joined.clamp(self.low - MARGIN * span, self.high + MARGIN * span)


class ActionCodes(nn.Module):
    """Scaled actions as vectors [..., E], as a head embeds them, but for the rarest labels, which share a code."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        counts = layout.label_counts
        self.head = make_head([min(count, MOST_LABELS) for count in counts])
        self.crowded = [column for column, count in enumerate(counts) if count > MOST_LABELS]
        for column in self.crowded:  # the labels, the commonest first
            self.register_buffer(f"labels{column}", torch.arange(counts[column]))
            self.register_buffer(f"codes{column}", torch.arange(counts[column]).clamp(max=MOST_LABELS - 1))

    def fit(self, actions: Tensor) -> None:
        for column in self.crowded:
            labels, codes = self.get_buffer(f"labels{column}"), self.get_buffer(f"codes{column}")
            counts = _columns(actions)[:, column].long().bincount(minlength=len(labels))
            labels.copy_(counts.argsort(descending=True, stable=True))
            codes[labels] = codes.clone()

    def forward(self, actions: Tensor) -> Tensor:
        return self.head.embed(self._through("codes", _columns(actions)))

    def decode(self, vectors: Tensor) -> Tensor:
        """-> [..., columns]. The shared code stands for the commonest of its labels."""
        return self._through("labels", self.head.decode(vectors))

    def pooled(self, embedded: Tensor, layout: Layout) -> Tensor:
        """From a head's own embedding, with its gradient."""
        if not self.crowded:
            return embedded
        columns = [column for column, count in enumerate(layout.label_counts) if count]
        amounts, *one_hots = embedded.split([layout.amounts, *filter(None, layout.label_counts)], -1)
        pooled = [
            own.new_zeros(*own.shape[:-1], MOST_LABELS).index_add(-1, self.get_buffer(f"codes{column}"), own)
            if column in self.crowded
            else own
            for column, own in zip(columns, one_hots, strict=True)
        ]
        return torch.cat([amounts, *pooled], -1)

    def _through(self, table: str, actions: Tensor) -> Tensor:
        actions = actions.clone() if self.crowded else actions
        for column in self.crowded:
            actions[..., column] = self.get_buffer(f"{table}{column}")[actions[..., column].long()].float()
        return actions


def _columns(actions: Tensor) -> Tensor:
    """Bare labels [...] get a last axis, as other kinds of action have."""
    return actions if actions.is_floating_point() else actions[..., None].float()
