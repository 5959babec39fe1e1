"""One decision of a policy as a pure function. An agent calls it, and an exported graph is a trace of it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from stitchrl.policy.actor import Actor, Memory, Step
from stitchrl.policy.scaling import Scaling

# Standard deviations. Far short of where float32 overflows inside a network, and NaN would pick action 0.
LARGEST_OBSERVATION = 1e12
LARGEST_REWARD = 1e15


class Inputs(NamedTuple):
    """For B episodes, encoded as in a dataset, and in the log's units."""

    observations: Tensor
    rewards: Tensor  # [B]: what the last actions earned
    noise: Tensor  # [B, noise_size], uniform in [0, 1)
    masks: Tensor | None = None
    executed: Tensor | None = None  # the actions that were really applied at the last step
    overridden: Tensor | None = None  # [B]: where `executed` counts. By default, everywhere


class Decision(NamedTuple):
    actions: Tensor  # encoded as in a dataset
    state: Memory
    memory: Memory  # the actor's, with its notes on this decision


def initial_state(scaling: Scaling, actor: Actor, batch: int) -> Memory:
    """What is carried beside the actor's memory. An episode starts where "time" is 0."""
    state = {"time": torch.zeros(batch, dtype=torch.int64), "last_action": actor.head.blank(batch)}
    return state | ({"frames": scaling.vision.blank_stacks(batch)} if scaling.vision else {})


def decide(
    scaling: Scaling,
    act: Callable[[Step, Memory], tuple[Tensor, Memory]],
    inputs: Inputs,
    state: Memory,
    memory: Memory,
) -> Decision:
    """`act` is the actor's, behind whatever check of `conditions` the caller can make."""
    seen, time, last_actions = inputs.observations, state["time"], state["last_action"]
    frames = {}
    if scaling.vision:
        seen = frames["frames"] = scaling.vision.push(state["frames"], seen, time)
    if inputs.executed is not None:
        executed, rows = scaling.actions(inputs.executed), inputs.overridden
        last_actions = executed if rows is None else executed.where(_along(rows, executed), last_actions)
    rewards = scaling.rewards(torch.where(time > 0, inputs.rewards, 0))
    step = Step(scaling.observations(seen), last_actions, rewards, time, inputs.masks, inputs.noise)
    chosen, memory = act(step, memory)
    return Decision(
        scaling.unscale_actions(chosen), {"time": time + 1, "last_action": chosen, **frames}, memory
    )


def conditions(step: Step, rewards: Tensor | None) -> Iterator[tuple[Tensor, str]]:
    """The rows [B] that meet each condition for acting, and what is wrong with the others."""
    near = (step.observations.abs() < LARGEST_OBSERVATION).all(1)
    yield near, "An observation is absurdly far from the logged ones. Check its units."
    if rewards is not None:
        yield (
            (rewards.abs() < LARGEST_REWARD) | (step.time == 0),
            "A reward is NaN or infinite, or absurdly large.",
        )
    if step.allowed is not None:
        yield step.allowed.any(1), "A mask allows none of the logged actions."


def _along(rows: Tensor, actions: Tensor) -> Tensor:
    return rows.view(-1, *[1] * (actions.ndim - 1))
