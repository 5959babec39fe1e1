"""What a reader learns about a table reaches the policy."""

import numpy as np
import polars as pl
import pytest

import stitchrl
from stitchrl import StitchError, load


def train(data, algo, **options):
    return stitchrl.train(data, algo=algo, steps=30, batch_size=16, **options)


@pytest.mark.parametrize("algo", ["bc", "dt", "dqn"])
@pytest.mark.parametrize("labels", [(1, 2, 7), ("accelerate", "brake", "hold")])
def test_the_policy_answers_with_logged_actions(algo, labels, drives):
    policy = train(load(drives.with_columns(action=pl.Series([labels[i % 3] for i in range(58)]))), algo)
    assert set(policy.start(batch=58).act(drives).tolist()) <= set(labels)


def test_a_saved_policy_takes_named_columns_and_ignores_a_constant_one(drives, tmp_path):
    train(load(drives.with_columns(lanes=3, road=pl.Series(["wet", "dry"] * 29))), "bc", out=tmp_path / "run")
    policy = stitchrl.load_policy(tmp_path / "run")
    named = policy.start().act({"road": "wet", "lanes": 3.01, "speed": 17.0, "gap": 30.0})
    np.testing.assert_allclose(named, policy.start().act([[30.0, 17.0, 3, "wet"]]), atol=1e-3)
    with pytest.raises(StitchError, match="'speed' is missing"):
        policy.start().act({"gap": 30.0})


def test_training_runs_the_audit_first(drives, write):
    drives[30, "gap"] = 1e30
    with pytest.raises(StitchError, match="line 32: 'gap'"):
        train(load(write(drives)), "bc")


def test_shuffled_rows_train_q_methods_but_not_transformers():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(2, 50, 3))
    data = stitchrl.Dataset.from_arrays(
        observations=states[0],
        next_observations=states[1],
        actions=np.arange(50) % 2,
        rewards=rng.normal(size=50),
    )
    assert train(data, "dqn").start().act(states[0, :1]).tolist() in ([0], [1])
    with pytest.raises(StitchError, match=r"shuffled|order"):
        train(data, "dt")
