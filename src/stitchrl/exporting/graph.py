"""A policy's decision with named inputs and outputs, in the log's own units. Zeros start every input but the first."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stitchrl.policy.actor import Memory, Step
from stitchrl.policy.decision import Inputs, conditions, decide, initial_state
from stitchrl.policy.policy import Policy
from stitchrl.spaces import Actions, ContinuousActions, DiscreteActions

MEMORY, NEXT = "memory.", "next."  # the output "next.memory.time" is the next call's "memory.time"


def action_outputs(space: Actions) -> dict[str, ContinuousActions | DiscreteActions]:
    """The graph's first outputs, with what each holds."""
    if space.kind == "mixed":
        return {f"actions.{part.name}": part.space for part in space.parts}
    return {"actions": space}


class Graph(nn.Module):
    """`Agent.act`, with all that the agent holds between calls as inputs and outputs."""

    def __init__(self, policy: Policy, masks: bool) -> None:
        super().__init__()
        self.scaling, self.actor, self.masks = policy.scaling, policy.actor, masks
        self.seen = policy.task.observations
        self.eval()

    def blank_inputs(self, batch: int) -> dict[str, Tensor]:
        actor = self.actor
        inputs = {
            "observations": torch.zeros(batch, *self.seen.shape, dtype=getattr(torch, self.seen.dtype)),
            "rewards": torch.zeros(batch),
            "executed": self.scaling.unscale_actions(actor.head.blank(batch)),
            "overridden": torch.zeros(batch, dtype=torch.bool),
        }
        if actor.noise_size:
            inputs["noise"] = torch.zeros(batch, actor.noise_size)
        if self.masks:
            inputs["masks"] = torch.ones(batch, actor.sizes.actions, dtype=torch.bool)
        memory = initial_state(self.scaling, actor, batch) | actor.initial_memory(batch)
        return inputs | {MEMORY + name: zeros for name, zeros in memory.items()}

    def decide(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        actor, rewards = self.actor, inputs["rewards"]
        met: list[Tensor] = []  # a graph cannot raise the agent's errors

        def noted(step: Step, memory: Memory) -> tuple[Tensor, Memory]:
            met.extend(rows for rows, _ in conditions(step, rewards if actor.needs_rewards else None))
            return actor.act(step, memory)

        given = {"noise": rewards[:, None][:, :0]} | {
            name: inputs[name] for name in inputs.keys() & Inputs._fields
        }
        state = {name: inputs[MEMORY + name] for name in initial_state(self.scaling, actor, 1)}
        # Copies, because an actor may write its memory in place.
        carried = {name: inputs[MEMORY + name].clone() for name in actor.initial_memory(1)}
        with _PortableMath():
            actions, ours, memory = decide(self.scaling, noted, Inputs(**given), state, carried)
        ours |= {name: memory[name] for name in carried}
        if actions.is_floating_point():
            met.append(actions.isfinite().all(1))
        notes = {name: memory[name] for name in memory if name == "length" or name not in carried}
        if "disagreement" in memory and (limit := actor.config.disagreement_limit) is not None:
            notes["unfamiliar"] = memory["disagreement"] > limit
        answer = {**self._by_name(actions), "valid": torch.stack(met).all(0)}
        return answer | notes | {NEXT + MEMORY + name: tensor for name, tensor in ours.items()}

    def _by_name(self, actions: Tensor) -> dict[str, Tensor]:
        """As the space decodes them, but with indices for labels."""
        if (space := self.scaling.task.actions).kind != "mixed":
            return {"actions": actions}
        return {
            name: actions[:, place.start].long()
            if own.kind == "discrete"
            else actions[:, place].reshape(-1, *part.shape)
            for (name, own), part, place in zip(
                action_outputs(space).items(), space.parts, space.places, strict=True
            )
        }

    def forward(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        return [tensor.clone() for tensor in self.decide(inputs).values()]  # each output needs its own name


class _PortableMath(TorchFunctionMode):
    """Stands in for what ONNX has no operator for."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return (normal_quantile if func is torch.special.ndtri else func)(*args, **(kwargs or {}))


# Giles 2010, "Approximating the erfinv function": good to float32's precision. The highest power comes first.
_CENTRE = (
    2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
    -0.00125372503, -0.00417768164, 0.246640727, 1.50140941,
)  # fmt: skip
_TAILS = (
    -0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
    -0.0076224613, 0.00943887047, 1.00167406, 2.83297682,
)  # fmt: skip


def normal_quantile(shares: Tensor) -> Tensor:
    depth = -(4 * shares * (1 - shares)).log()
    central = depth < 5
    base, total = torch.where(central, depth - 2.5, depth.sqrt() - 3), torch.zeros_like(shares)
    for centre, tail in zip(_CENTRE, _TAILS, strict=True):
        total = total * base + torch.where(central, centre, tail)
    return 2**0.5 * total * (2 * shares - 1)
