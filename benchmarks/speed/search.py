"""Time one EDT action at the paper's size: the streaming search against the authors' procedure.

python benchmarks/speed/search.py
"""

import time

import numpy as np
import torch
from plain_edt import try_length

import stitchrl
from stitchrl.policy.returns import from_bins, sample_expert_bins

ROUNDS = 7


def paper_size_policy():
    random, steps = np.random.default_rng(0), 2000
    data = stitchrl.Dataset.from_arrays(
        observations=random.normal(size=(steps, 17)),
        actions=random.uniform(-1, 1, (steps, 6)),
        rewards=random.normal(size=steps),
        timeouts=np.arange(steps) % 1000 == 999,
    )
    return stitchrl.train(data, "edt", preset="paper", steps=1, batch_size=1, device="cpu", quiet=True)


def authors_action(actor, mode):
    config = actor.config
    history = torch.randn(40, 17), torch.rand(40), torch.rand(40, 6)

    def sample(_, logits):
        return from_bins(
            sample_expert_bins(logits, torch.rand(1), config.kappa, config.top_bins), config.bins
        )

    @mode()
    def act():
        lengths = range(1, config.context + 1, config.search_step)
        return max(
            (try_length(actor, history, length, sample) for length in lengths), key=lambda tried: tried[0]
        )

    return act


def streaming_action(policy, batch):
    agent, observations = policy.start(batch), np.random.default_rng(0).normal(size=(batch, 17))
    for _ in range(policy.actor.config.context):  # fill the ring
        agent.act(observations)
    return lambda: agent.act(observations)


def main():
    policy = paper_size_policy()
    cases = {  # the call, the actions that it gives, the calls in a round
        "The authors' procedure": (authors_action(policy.actor, torch.no_grad), 1, 2),
        # Under inference mode, our wide layers send their products to oneDNN, as they do in `agent.act`.
        "The same, with oneDNN's products": (authors_action(policy.actor, torch.inference_mode), 1, 2),
        "`agent.act`, one episode": (streaming_action(policy, 1), 1, 40),
        "`agent.act`, 32 episodes": (streaming_action(policy, 32), 32, 4),
    }
    times = {name: [] for name in cases}
    for _ in range(ROUNDS):  # in turns, so that a slow spell of the machine hits every case
        for name, (call, actions, calls) in cases.items():
            began = time.perf_counter()
            for _ in range(calls):
                call()
            times[name].append((time.perf_counter() - began) / (actions * calls))
    medians = {name: np.median(rounds) for name, rounds in times.items()}
    print("| | ms per action | Speed-up |\n|---|---|---|")
    for name, seconds in medians.items():
        print(f"| {name} | {1000 * seconds:.3g} | {next(iter(medians.values())) / seconds:.0f}x |")


if __name__ == "__main__":
    main()
