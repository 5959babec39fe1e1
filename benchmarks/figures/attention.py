"""What AEM's attention follows, and whether the heads' disagreement tells unseen traffic from the log's.

    python benchmarks/figures/attention.py LOG POLICY... --unseen KEY=VALUE [--steps N] [--plot FILE]

The first policy drives twice, with some random actions: in the log's traffic, and with the unseen setting.
"""

import argparse
import json

import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy.stats import mannwhitneyu

import stitchrl
from stitchrl.algos.losses import backup, taken
from stitchrl.training.replay import Replay

DISCOUNT = 0.95  # the driving default


@torch.no_grad()
def attention_and_errors(policy, data):
    """[N, K] each. The online heads stand in for the target ones, which they equal at the end of a run."""
    replay, actor = Replay(data, policy.scaling, torch.device("cpu")), policy.actor
    batch = replay.gather(replay.transitions[:: max(1, len(replay.transitions) // 10_000)])
    following = actor.q(batch.next_observations)
    errors = taken(actor.q(batch.observations), batch.actions) - backup(batch, following.amax(-1), DISCOUNT)
    weights = actor.log_attention(batch.observations, batch.actions, batch.next_observations, following).exp()
    return weights.numpy(), errors.abs().numpy()


def plot(weights, errors, path):
    relative, members = (errors / errors.mean(1, keepdims=True)).ravel(), weights.shape[1]
    ideal = (1 / errors.clip(1e-6)) / (1 / errors.clip(1e-6)).sum(1, keepdims=True)
    groups = np.array_split(np.argsort(relative), 40)
    middles = [np.median(relative[group]) for group in groups]
    _, axes = plt.subplots(figsize=(6.4, 3.4), layout="constrained")
    spread = np.array([np.quantile(weights.ravel()[group], [0.1, 0.5, 0.9]) for group in groups]).T
    axes.fill_between(middles, spread[0], spread[2], alpha=0.25, linewidth=0)
    axes.plot(middles, spread[1], label="Learnt: median, and 10% to 90%")
    axes.plot(
        middles, [np.median(ideal.ravel()[group]) for group in groups], "--", label="Its target, ∝ 1/error"
    )
    axes.axhline(1 / members, color="grey", linewidth=0.5)
    axes.set(
        xlabel="A head's Bellman error, over the heads' mean on that transition", ylabel="Attention weight"
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    plt.savefig(path, dpi=110)


def judge(policy, data):
    agent = policy.start(data.steps)
    agent.act(data.observations)
    return agent.uncertainty


@torch.no_grad()
def own_spread(policy, data):
    """The standard deviation of the trained heads, for comparison."""
    values = policy.actor.q(policy.scaling.observations(torch.tensor(data.observations)))
    return values.var(1).mean(1).sqrt().numpy()


def auroc(old, new):
    return mannwhitneyu(new, old).statistic / len(new) / len(old)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("log")
    parser.add_argument("policies", nargs="+")
    parser.add_argument("--unseen", required=True, action="append")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--plot")
    given = parser.parse_args()
    log, policies = stitchrl.load(given.log), [stitchrl.load_policy(path) for path in given.policies]

    def drive(**settings):
        options = dict(policy=policies[0], noise=0.1, steps=given.steps, seed=1, workers=0, quiet=True)
        return stitchrl.collect(log.task.environment.id, env_settings=settings, **options)

    familiar = drive()
    for setting in given.unseen:
        key, value = setting.split("=")
        unseen = drive(**{key: json.loads(value)})
        for policy in policies:
            old, new = judge(policy, familiar), judge(policy, unseen)
            print(
                f"{setting}: AUROC {auroc(old.disagreement, new.disagreement):.3f}, or for the trained heads' own "
                f"spread {auroc(own_spread(policy, familiar), own_spread(policy, unseen)):.3f}. "
                f"Flagged: {old.unfamiliar.mean():.1%} of the familiar states and {new.unfamiliar.mean():.1%} of these"
            )

    weights, errors = attention_and_errors(policies[0], log)
    ranks = [array.argsort(1).argsort(1).ravel() for array in (weights, errors)]
    print(f"Rank correlation of attention and error within a transition: {np.corrcoef(*ranks)[0, 1]:.2f}")
    print(
        f"Weights lie between {np.quantile(weights, 0.01):.3f} and {np.quantile(weights, 0.99):.3f} (1% to 99%)"
    )
    print(
        f"The heads' errors differ by {np.median(errors.std(1) / errors.mean(1)):.1%} of their mean (median)"
    )
    if given.plot:
        plot(weights, errors, given.plot)


if __name__ == "__main__":
    main()
