"""Where a method's file offers it by name. `stitchrl.catalogue` reads this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from stitchrl.training.method import Method, Settings

ActionKind = Literal["continuous", "discrete", "mixed"]
ANY_ACTIONS = get_args(ActionKind)


@dataclass(frozen=True)
class Registration:
    name: str
    actions: ActionKind
    method: type[Method]
    settings: type[Settings]


REGISTERED: dict[tuple[str, str], Registration] = {}


def register[M: type[Method]](
    name: str, settings: type[Settings], actions: ActionKind | Sequence[ActionKind] | None = None
) -> Callable[[M], M]:
    """Offer a method as `algo=name`, for these kinds of action. By default, continuous and discrete ones."""

    def add(method: M) -> M:
        for kind in [actions] if isinstance(actions, str) else actions or ("continuous", "discrete"):
            REGISTERED[name, kind] = Registration(name, kind, method, settings)
        return method

    return add
