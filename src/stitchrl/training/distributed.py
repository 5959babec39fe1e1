"""Data parallelism: the processes that `torchrun` starts train one model together.

They share one random state. Each draws the whole batch's indices and keeps its own share, so that together they
make the update that one process would make on the whole batch.
"""

import atexit
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, distributed

from stitchrl.device import choose_device
from stitchrl.errors import StitchError


@dataclass(frozen=True)
class ProcessGroup:
    """Alone, every exchange gives back what it was given."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Only the leader reads and writes the run's folder, so machines need no shared disk."""
        return self.rank == 0

    def draw(self, limit: int, count: int, device: torch.device) -> Tensor:
        """This process's share of `count` random indices below `limit`."""
        if self.size == 1:
            return torch.randint(limit, (count,), device=device)
        return torch.randint(limit, (self.size, math.ceil(count / self.size)), device=device)[self.rank]

    def mean(self, value: Tensor) -> Tensor:
        return self.means([value])[0]

    def means(self, tensors: list[Tensor]) -> list[Tensor]:
        """Over the processes, in one exchange, and without a gradient."""
        if self.size == 1:
            return tensors
        flat = torch.cat([tensor.detach().flatten() for tensor in tensors]) / self.size
        distributed.all_reduce(flat)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]

    def gather[T](self, value: T) -> list[T]:
        """Every process's, the leader's first."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def copy_leaders(self, tensors: list[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            # As bytes, because Gloo and NCCL lack some types, int16 among them.
            packed = tensor.detach().contiguous()
            distributed.broadcast(packed.view(-1).view(torch.uint8), 0)
            tensor.detach().copy_(packed)

    def from_leader[T](self, work: Callable[[], T]) -> T:
        """What `work` gives, or raises, in the leader. The others need not be able to do it."""
        with self.sharing_errors():
            value = work() if self.leads else None
        return cast(T, self.gather(value)[0])

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Raise any process's refusal in all of them. The others would wait for it, or fail with a traceback."""
        refusal: Exception | None = None
        try:
            yield
        except (StitchError, OSError) as error:
            refusal = error
        messages = self.gather(refusal and str(refusal))
        if refusal or any(messages):
            raise refusal or StitchError(next(filter(None, messages)))

    def check_same(self, **parts: object) -> None:
        for name, part in parts.items():
            if any(other != part for other in self.gather(part)):
                raise StitchError(
                    f"Under torchrun the processes train one model, but they differ in their {name}. "
                    "For separate runs, use `stitchrl study`."
                )


_ALONE = ProcessGroup()
_GROUP = ContextVar("process_group", default=_ALONE)


def process_group() -> ProcessGroup:
    return _GROUP.get()


@contextmanager
def joined_group(name: str) -> Iterator[torch.device]:
    """Join torchrun's other processes, if there are any, and yield this one's device."""
    if not distributed.is_torchelastic_launched() or int(os.environ["WORLD_SIZE"]) == 1:
        yield choose_device(name)
        return
    if str(name).startswith("cuda:"):
        raise StitchError(f"Under torchrun each process has its own GPU. Give the device cuda, not {name}.")
    if (device := choose_device(name, gpu=int(os.environ["LOCAL_RANK"]))).type == "cuda":
        torch.cuda.set_device(device)
    if not distributed.is_initialized():  # it stays, since a group cannot reliably be made twice
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(distributed.destroy_process_group)
    token = _GROUP.set(ProcessGroup(distributed.get_rank(), distributed.get_world_size()))
    try:
        yield device
    finally:
        _GROUP.reset(token)
