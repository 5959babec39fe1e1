"""One decision of a policy as a pure function, in the log's own units. Zeros start every input but the first."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stitchrl.policy.actor import Step
from stitchrl.policy.agent import LARGEST_OBSERVATION, LARGEST_REWARD
from stitchrl.policy.policy import Policy

MEMORY, NEXT = "memory.", "next."  # the output "next.memory.time" is the next call's "memory.time"


class Decision(nn.Module):
    """`Agent.act`, with all that the agent holds between calls as inputs and outputs."""

    def __init__(self, policy: Policy, masks: bool) -> None:
        super().__init__()
        self.scaling, self.actor, self.masks = policy.scaling, policy.actor, masks
        self.seen = policy.task.observations
        self.eval()

    def blank_inputs(self, batch: int) -> dict[str, Tensor]:
        actor, vision = self.actor, self.scaling.vision
        inputs = {
            "observations": torch.zeros(batch, *self.seen.shape, dtype=getattr(torch, self.seen.dtype)),
            "rewards": torch.zeros(batch),
            "executed": actor.blank_actions(batch),
            "overridden": torch.zeros(batch, dtype=torch.bool),
        }
        if actor.noise_size:
            inputs["noise"] = torch.zeros(batch, actor.noise_size)
        if self.masks:
            inputs["masks"] = torch.ones(batch, actor.sizes.actions, dtype=torch.bool)
        memory = {"time": torch.zeros(batch, dtype=torch.int64), "last_action": actor.blank_actions(batch)}
        memory |= {"frames": vision.blank_stacks(batch)} if vision else {}
        return inputs | {
            MEMORY + name: zeros for name, zeros in (memory | actor.initial_memory(batch)).items()
        }

    def decide(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        scaling, actor = self.scaling, self.actor
        seen, time, allowed = inputs["observations"], inputs[MEMORY + "time"], inputs.get("masks")
        ours = {"time": time + 1}
        if scaling.vision:
            seen = ours["frames"] = scaling.vision.push(inputs[MEMORY + "frames"].float(), seen.float(), time)
            seen = ours["frames"] = seen.to(torch.uint8)
        overridden = inputs["overridden"] if actor.sizes.discrete else inputs["overridden"][:, None]
        rewards = torch.where(time > 0, inputs["rewards"], 0)
        step = Step(
            observations=scaling.observations(seen),
            last_actions=torch.where(
                overridden, scaling.actions(inputs["executed"]), inputs[MEMORY + "last_action"]
            ),
            last_rewards=scaling.rewards(rewards),
            time=time,
            allowed=allowed,
            noise=inputs.get("noise", rewards[:, None][:, :0]),
        )
        carried = list(actor.initial_memory(1))
        with _PortableMath():
            # Copies, because an actor may write its memory in place.
            chosen, memory = actor.act(step, {name: inputs[MEMORY + name].clone() for name in carried})
        ours |= {"last_action": chosen} | {name: memory[name] for name in carried}

        # A graph cannot raise the agent's errors, and NaN would quietly pick action 0.
        valid = (step.observations.abs() < LARGEST_OBSERVATION).all(1)
        if actor.needs_rewards:
            valid &= rewards.abs() < LARGEST_REWARD
        if not actor.sizes.discrete:
            valid &= chosen.isfinite().all(1)
        if allowed is not None:
            valid &= allowed.any(1)
        notes = {name: memory[name] for name in memory if name == "length" or name not in carried}
        if "disagreement" in memory and (limit := actor.config.disagreement_limit) is not None:
            notes["unfamiliar"] = memory["disagreement"] > limit
        answer = {"actions": scaling.unscale_actions(chosen), "valid": valid}
        return answer | notes | {NEXT + MEMORY + name: tensor for name, tensor in ours.items()}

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
