"""The Q-function, for every kind of action."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stitchrl.nets.heads import Categorical, Head, taken
from stitchrl.nets.mlp import StackedLinear, mlp

CHUNK = 1024  # rows whose activations stay in a CPU's cache, and need no fresh pages from the system
MANY_LABELS = 128  # from here on, picking each row's weights is cheaper than working out every label's value


class QFunction(nn.Module):
    """K members in one batched product. A bare label has an output of its own, and other actions are inputs."""

    def __init__(
        self, observations: int, head: Head, hidden: Sequence[int], members: int = 2, layer_norm: bool = False
    ) -> None:
        super().__init__()
        self.head, self.labels = head, head.outputs if isinstance(head, Categorical) else 0
        inputs = observations + (0 if self.labels else head.features)
        self.net = mlp(inputs, hidden, self.labels or 1, members=members, layer_norm=layer_norm)
        self.register_load_state_dict_pre_hook(_unnest_version_2)  # type: ignore[no-untyped-call]

    def forward(self, observations: Tensor, actions: Tensor, *, per_member: bool = False) -> Tensor:
        """Observations [..., D] and actions -> [K, ...]. The observations broadcast to the actions' leading axes.

        With `per_member`, the first axis of both is the members', and each values its own batch.
        """
        if not self.labels:
            return self.of_embedded(observations, self.head.embed(actions), per_member=per_member)
        rows = observations.expand(*actions.shape, -1).flatten(int(per_member), -2)
        *body, last = self.net
        assert isinstance(last, StackedLinear)
        picks = actions.flatten(int(per_member)).expand(len(last.weight), -1)  # [K, N]
        if self.labels < MANY_LABELS:
            values = taken(self.net(rows), picks)
        else:
            hidden = nn.Sequential(*body)(rows).mT  # [K, H, N]
            weights = last.weight.gather(2, picks[:, None].expand_as(hidden))
            values = (hidden * weights).sum(1) + last.bias[:, 0].gather(1, picks)
        return values.unflatten(1, actions.shape[per_member:])

    def of_embedded(self, observations: Tensor, features: Tensor, *, per_member: bool = False) -> Tensor:
        """As `forward`, for actions that the head has embedded or relaxed, with a gradient in them."""
        leading = features.shape[:-1]
        rows = observations.expand(*leading, -1)
        rows = (rows if self.labels else torch.cat([rows, features], -1)).flatten(int(per_member), -2)
        if rows.is_cpu and rows.shape[-2] > CHUNK:
            outputs = torch.cat([self.net(chunk) for chunk in rows.split(CHUNK, -2)], 1)
        else:
            outputs = self.net(rows)
        outputs = outputs.unflatten(1, leading[per_member:])
        return (outputs * features).sum(-1) if self.labels else outputs[..., 0]

    def expected(
        self, observations: Tensor, outputs: Tensor, allowed: Tensor | None = None, near: Tensor | None = None
    ) -> Tensor:
        """The value [K, ...] of a policy's outputs: the mean over bare labels, or else that of `Head.relax`."""
        head = self.head
        features = head.mean(outputs, allowed) if self.labels else head.relax(outputs, allowed, near)
        return self.of_embedded(observations, features)


def _unnest_version_2(module: QFunction, stored: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """AAC's checkpoints had one more level."""
    for name in [name for name in stored if name.startswith(f"{prefix}net.net.")]:
        stored[prefix + name.removeprefix(f"{prefix}net.")] = stored.pop(name)
