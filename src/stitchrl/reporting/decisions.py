"""What a policy notes about its own decisions: EDT's history lengths, an ensemble's attention and disagreement."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.dataset import Dataset
from stitchrl.data.pieces import pieces
from stitchrl.envs.actions import first_action
from stitchrl.envs.make import open_envs
from stitchrl.envs.play import play
from stitchrl.estimation.shadow import shadow
from stitchrl.policy.agent import Agent
from stitchrl.policy.elastic import ElasticActor
from stitchrl.policy.ensemble import AttentionActor
from stitchrl.policy.policy import Policy

STEPS, EPISODES = 2000, 30  # watching stops at whichever comes first
NOTED = ("length", "attention", "disagreement")
Trace = dict[str, NDArray[Any]]  # one episode's notes, [T, ...] each


def has_notes(policy: Policy) -> bool:
    spread = getattr(policy.actor, "disagreement", None)
    return isinstance(policy.actor, ElasticActor | AttentionActor) or bool(spread and spread.fitted)


class Watcher:
    """Stands in for an agent of one episode, and keeps its notes."""

    def __init__(self, agent: Agent) -> None:
        self.agent, self.keep = agent, agent.keep
        self.notes: dict[str, list[NDArray[Any]]] = defaultdict(list)

    def act(self, *inputs: Any, **named: Any) -> Any:
        return self._noting(self.agent.act(*inputs, **named))

    def act_encoded(self, *inputs: Any) -> Any:
        return self._noting(self.agent.act_encoded(*inputs))

    def _noting(self, actions: Any) -> Any:
        for name in self.agent.memory.keys() & set(NOTED):
            self.notes[name].append(self.agent.memory[name][0].numpy())
        return actions

    def trace(self) -> Trace:
        return {name: np.stack(values) for name, values in self.notes.items()}


def in_simulator(policy: Policy, env: str | None, episodes: int) -> list[Trace]:
    traces, steps = list[Trace](), 0
    with open_envs(env, 1, task=policy.task, held_out=True) as (_, envs):
        while steps < STEPS and len(traces) < min(episodes, EPISODES):
            watcher = Watcher(
                policy.start(1, len(traces), first_action=first_action(envs.about.action_space))
            )
            steps += len(play(envs, watcher, [len(traces)], STEPS)[0].rewards)
            traces.append(watcher.trace())
    return traces


def along_log(policy: Policy, data: Dataset) -> list[Trace]:
    traces, steps = list[Trace](), 0
    for episode in np.random.default_rng(0).permutation(data.episodes)[:EPISODES]:
        watcher = Watcher(policy.start())
        start, end = data.offsets[[episode]], data.offsets[[episode + 1]]
        piece = pieces(data, start, np.minimum(end, start + STEPS))
        steps += len(shadow(policy, piece, lambda _, own=watcher: own)[0])  # type: ignore[misc]
        traces.append({name: values[:-1] for name, values in watcher.trace().items()})  # less the final state
        if steps >= STEPS:
            break
    return traces
