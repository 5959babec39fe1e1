"""The heads' disagreement, and its limit."""

import numpy as np
import pytest
import torch
from tasks import small, valve_log

import stitchrl
from stitchrl.policy.uncertainty import Disagreement


def test_disagreement_is_the_spread_of_heads_fitted_to_noisy_targets():
    random = np.random.default_rng(0)
    features = random.normal(size=(500, 3)) @ [[1, 0, 0], [1, 1, 0], [0, 0, 0.5]]
    features -= features.mean(0)
    heads = np.linalg.lstsq(features, random.normal(size=(500, 20_000)))[0]
    states = np.array([[1.0, 1, 0], [1, -1, 0], [0, 0, 5]])
    spread = Disagreement(3)
    spread.fit(torch.tensor(features).float())
    expected = (states @ heads).std(1) * (500 / 3) ** 0.5
    np.testing.assert_allclose(spread(torch.tensor(states).float()), expected, rtol=0.03)


def judged(policy, observations):
    agent = policy.start(len(observations))
    agent.act(observations)
    return agent.uncertainty


@pytest.mark.parametrize(("algo", "independent"), [("aem", False), ("rem", False), ("ensemble", True)])
def test_the_limit_passes_the_log_and_stops_what_lies_outside(algo, independent, tmp_path):
    data = valve_log("discrete")
    stitchrl.train(
        data,
        algo,
        steps=300,
        out=tmp_path,
        familiar_share=0.9,
        independent=independent,
        **small(algo, "discrete"),
    )
    policy = stitchrl.load_policy(tmp_path)
    logged = judged(policy, data.observations)
    assert logged.unfamiliar.mean() == pytest.approx(0.1, abs=0.005)
    assert logged.attention.shape == (data.steps, 4) and np.allclose(logged.attention.sum(1), 1)
    assert judged(policy, data.observations + np.array([1500, 0])).unfamiliar.all()
    assert judged(policy.adjust(disagreement_limit=0), data.observations).unfamiliar.all()


def test_who_has_no_uncertainty_says_why():
    def agent(algo):
        return stitchrl.train(valve_log("discrete"), algo, steps=1, **small(algo, "discrete")).start()

    for algo, message in ("bc", "Only an ensemble"), ("dqn", "Only an ensemble"), ("aem", "Call act first"):
        with pytest.raises(stitchrl.StitchError, match=message):
            agent(algo).uncertainty  # noqa: B018
