"""Playing an ONNX file beside the agent that it was made from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.errors import StitchError
from stitchrl.exporting.graph import MEMORY, NEXT, action_outputs
from stitchrl.policy.policy import Policy
from stitchrl.spaces import ContinuousActions, DiscreteActions

BATCHES = (1, 7)
TOLERANCE = 1e-3  # of a continuous action's range
MOST_TIES = 0.01  # rounding may break a near tie between two actions, modes or histories, the other way


@dataclass(frozen=True)
class Agreement:
    decisions: int
    different: int

    def __str__(self) -> str:
        return f"It matched PyTorch in {self.decisions - self.different:,} of {self.decisions:,} trial decisions."


class Runner:
    """An exported file at work, on one thread."""

    def __init__(self, path: Path, batch: int) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.inputs = {
            spec.name: np.zeros([batch, *spec.shape[1:]], spec.type[7:-1].replace("float", "float32"))
            for spec in self.session.get_inputs()
        }
        self.names = [spec.name for spec in self.session.get_outputs()]

    def act(self, reset: Any = False, **given: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Inputs that this graph does not take are left out."""
        for name, values in self.inputs.items():
            if name in given:
                values[:] = given[name]
            elif name.startswith(MEMORY):
                values[reset] = 0
        outputs = dict(zip(self.names, self.session.run(None, self.inputs), strict=True))
        self.inputs |= {name.removeprefix(NEXT): outputs[name] for name in outputs if name.startswith(NEXT)}
        return outputs


def check(policy: Policy, path: Path) -> Agreement:
    """Refuse a file that does not act as `policy` does, over episodes that outlast its memory."""
    same = np.concatenate([_compare(policy, Runner(path, batch), batch) for batch in BATCHES])
    agreement = Agreement(len(same), int((~same).sum()))
    if agreement.different > MOST_TIES * agreement.decisions:
        raise StitchError(
            f"The ONNX graph does not act as the policy does, so nothing was written. {agreement}"
        )
    return agreement


def _compare(policy: Policy, runner: Runner, batch: int) -> NDArray[np.bool_]:
    space, context = policy.task.actions, getattr(policy.actor.config, "context", 1)
    agent, noise, random = policy.start(batch, seed=0), np.random.default_rng(0), np.random.default_rng(1)
    same, overridden = [], np.zeros(batch, bool)
    executed: NDArray[Any] = np.zeros(())
    for step in range(40 + 3 * context):
        seen, reset = _plausible(policy, random, batch), step % (2 * context + 9) == np.arange(batch)
        rewards = random.normal(size=batch) / policy.scaling.reward_gain.item()
        masks: Any = True if policy.origin.masked else None
        if "masks" in runner.inputs:
            masks = random.random((batch, space.size)) < 0.7
            masks[np.arange(batch), random.integers(space.size, size=batch)] = True
        expected = agent.act(seen, rewards, reset, masks=masks)
        outputs = runner.act(
            reset,
            observations=seen,
            rewards=rewards,
            noise=noise.random((batch, policy.actor.noise_size), dtype=np.float32),  # as the agent draws it
            executed=executed,
            overridden=overridden,
            masks=masks,
        )
        answers = expected.values() if isinstance(expected, dict) else [expected]
        parts = zip(action_outputs(space).items(), answers, strict=True)
        alike = np.all([_alike(own, outputs[name], answer) for (name, own), answer in parts], 0)
        same.append(alike & outputs["valid"])
        executed, overridden = space.encode(expected), ~alike  # so that one broken tie does not spread
    return np.concatenate(same)


def _alike(
    space: ContinuousActions | DiscreteActions, given: NDArray[Any], expected: NDArray[Any]
) -> NDArray[Any]:
    if isinstance(space, DiscreteActions):
        return given == expected
    given, expected = given.reshape(-1, space.size), expected.reshape(-1, space.size)
    slack = TOLERANCE * np.subtract(space.high, space.low) + 2 * np.abs(np.spacing(expected))
    return (np.abs(given - expected) <= slack).all(1)


def _plausible(policy: Policy, random: np.random.Generator, batch: int) -> NDArray[Any]:
    """Observations with the log's means and spreads."""
    size, scaling = (batch, *policy.task.observations.shape), policy.scaling
    if scaling.vision:
        return random.integers(256, size=size, dtype=np.uint8)
    gain = scaling.observation_gain.numpy()
    offsets = np.divide(random.normal(size=size), gain, out=np.zeros(size), where=gain > 0)
    return (scaling.observation_mean.numpy() + offsets).astype(np.float32)
