"""What every registered method must do."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from tasks import METHODS, play_along, same_weights, small, valve_log

import stitchrl
from stitchrl.catalogue import find
from stitchrl.policy.scaling import Scaling
from stitchrl.training import loop
from stitchrl.training.method import Handover
from stitchrl.training.replay import Replay
from stitchrl.training.trainer import build
from stitchrl.training.update import Update
from stitchrl.training.values import value_range

every_method = pytest.mark.parametrize(("algo", "kind"), METHODS)
IMITATORS = {"bc", "tsbc"}


def long_enough(algo, kind, **settings):
    if algo in ("cql", "s4rl") and kind == "continuous":
        settings["alpha"] = 0.1  # half of the log is one exact action, which the default would cling to
    if algo == "svg":
        return small(algo, kind, steps=60, model_steps=600, clone_steps=100)
    return small(algo, kind, steps=400 if algo == "qedt" else 1500, lr=3e-3, **settings)


# With one label, test_defaults.py has a harder task for the methods that plan.
@pytest.mark.parametrize(("algo", "kind"), [(a, k) for a, k in METHODS if k != "discrete" or a in IMITATORS])
def test_learns_the_known_optimum(algo, kind):
    data = valve_log(kind, skilled=algo in IMITATORS)
    policy = stitchrl.train(data, algo, **long_enough(algo, kind))
    # The best return is 0. Random actions get about -1200, and copying the poor operator less than -900.
    assert stitchrl.evaluate(policy, episodes=200, quiet=True).mean_return > -300


@every_method
def test_repeats_from_a_seed_and_leaves_the_callers_random_state(algo, kind):
    before = torch.get_rng_state()
    first, again, other = (
        stitchrl.train(valve_log(kind), algo, steps=20, seed=seed, **small(algo, kind)) for seed in (1, 1, 2)
    )
    assert same_weights(first, again)
    assert not same_weights(first, other)
    assert torch.get_rng_state().equal(before)


@every_method
def test_resumes_exactly_in_every_stage(algo, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "LOG_EVERY", 5)

    def run(name):
        return stitchrl.train(valve_log(kind), algo, steps=40, out=tmp_path / name, **small(algo, kind))

    whole, update, calls = run("whole"), Update.forward, []

    def dying(self, step):
        calls.append(step)
        if len(calls) % 13 == 0:  # after a checkpoint and a later line of metrics
            raise SystemExit
        return update(self, step)

    monkeypatch.setattr(Update, "forward", dying)
    for deaths in range(100):
        try:
            resumed = run("broken")
            break
        except SystemExit:
            assert deaths < 99
    assert deaths >= 3
    assert same_weights(whole, resumed)
    for file in (tmp_path / "whole").glob("*.*"):
        assert file.read_bytes() == (tmp_path / "broken" / file.name).read_bytes(), file.name


@every_method
def test_acts_the_same_after_reload(algo, kind, tmp_path):
    data = valve_log(kind)
    policy = stitchrl.train(data, algo, steps=20, out=tmp_path, **small(algo, kind))
    observations = data.observations[:70].reshape(10, 7, 2)  # longer than any logged episode
    actions = play_along(policy, observations)
    np.testing.assert_array_equal(actions, play_along(stitchrl.load_policy(tmp_path), observations))
    assert actions.shape == (10, 7, *{"discrete": (), "continuous": (1,), "mixed": (2,)}[kind])
    low, high = {"discrete": (4, 6), "continuous": (20, 80), "mixed": ((20, 4), (80, 6))}[kind]
    assert ((actions >= low) & (actions <= high)).all()


@every_method
def test_the_rewards_unit_does_not_matter(algo, kind):
    data = valve_log(kind)
    scaled = dataclasses.replace(data, rewards=data.rewards * 1024)  # a power of 2 keeps the arithmetic exact
    policies = [stitchrl.train(log, algo, steps=20, **small(algo, kind)) for log in (data, scaled)]
    observations, rewards = data.observations[:12].reshape(3, 4, 2), data.rewards[:12].reshape(3, 4)
    np.testing.assert_array_equal(
        play_along(policies[0], observations, rewards), play_along(policies[1], observations, rewards * 1024)
    )


@pytest.mark.parametrize(
    ("algo", "kind"), [names for names in METHODS if names[0] not in ("aac", "qedt", "svg")]
)
def test_the_paper_preset_makes_updates(algo, kind, tmp_path):
    stages = {"qdt": {"critic_steps": 2}, "tsbc": {"model_steps": 5, "value_steps": 2}}.get(algo, {})
    data = valve_log(kind, steps=90)
    stitchrl.train(data, algo, preset="paper", steps=2, batch_size=4, out=tmp_path, quiet=True, **stages)
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last.pop("stage"), last.pop("step")) == ("train", 2)
    assert last
    assert np.isfinite(list(last.values())).all()


@pytest.mark.parametrize("algo", [algo for algo, kind in METHODS if kind == "discrete"])
def test_masks_bind_the_policy(algo):
    random, steps = np.random.default_rng(0), 300
    masks, actions = random.random((steps, 3)) < 0.5, random.integers(3, size=steps)
    masks[np.arange(steps), actions] = True
    data = stitchrl.Dataset.from_arrays(
        observations=random.normal(size=(steps, 2)),
        actions=actions,
        rewards=actions,
        terminals=np.arange(steps) % 3 == 2,
        action_masks=masks,
    )
    agent = stitchrl.train(data, algo, steps=100, **small(algo, "discrete")).start(steps)
    for _ in range(3):
        assert masks[np.arange(steps), agent.act(data.observations, data.rewards, masks=masks)].all()
    with pytest.raises(stitchrl.StitchError, match="log had action masks"):
        agent.act(data.observations, data.rewards)
    assert len(agent.act(data.observations, data.rewards, masks=True)) == steps


@pytest.mark.parametrize("algo", ["dqn", "ensemble", "rem", "qrdqn", "aem", "bcq"])
@pytest.mark.parametrize(("ending", "value"), [("timeouts", 2), ("terminals", 1)])
def test_values_run_through_time_limits_but_not_terminals(algo, ending, value):
    random, states = np.random.default_rng(0), np.zeros((200, 1))
    data = stitchrl.Dataset.from_arrays(
        observations=states,
        next_observations=states,
        actions=random.integers(2, size=200),
        rewards=np.ones(200),
        **{ending: np.ones(200, bool)},
    )
    policy = stitchrl.train(data, algo, steps=500, discount=0.5, target_period=20, **small(algo, "discrete"))
    assert policy.actor.q(torch.zeros(1, 1)).mean().item() == pytest.approx(value, abs=0.05)


@pytest.mark.parametrize(
    ("algo", "kind", "settings"),
    [
        ("aem", "discrete", {"independent": True}),
        ("aem", "discrete", {"backup": "wqf"}),
        ("aem", "discrete", {"delay": 1}),
        ("s4rl", "continuous", {"augmentation": "adversarial"}),
        ("edt", "discrete", {"condition": "sample", "binned_input": True, "history": "local"}),
        ("edt", "continuous", {"mixed_precision": False, "dropout": 0.05}),
    ],
)
def test_variants_learn(algo, kind, settings):
    policy = stitchrl.train(valve_log(kind), algo, **long_enough(algo, kind, **settings))
    assert stitchrl.evaluate(policy, episodes=200, quiet=True).mean_return > -300


def test_without_its_kl_term_aems_attention_collapses(tmp_path):
    def final_entropy(kl_weight):
        out = tmp_path / str(kl_weight)
        settings = small("aem", "discrete", kl_weight=kl_weight)
        stitchrl.train(valve_log("discrete"), "aem", steps=1500, out=out, **settings)
        return json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["attention_entropy"]

    assert final_entropy(0) < 0.3 * np.log(4) < 0.8 * np.log(4) < final_entropy(1)


def test_a_log_that_mostly_cannot_be_backed_up_is_refused():
    random = np.random.default_rng(0)
    shuffled = {
        name: random.normal(size=(50, 2)) for name in ("observations", "next_observations", "actions")
    }
    shuffled |= {"rewards": random.normal(size=50), "terminals": np.arange(50) < 2}
    origin = stitchrl.train(shuffled, steps=1).origin
    assert (origin.algo, origin.logged_return) == ("iql", None)
    with pytest.raises(stitchrl.StitchError, match="top_percent ranks whole episodes"):
        stitchrl.train(shuffled, "bc", steps=1, top_percent=10)
    with pytest.raises(stitchrl.StitchError, match="shuffled transitions"):
        stitchrl.train(shuffled, "edt")
    masked = shuffled | {"actions": np.arange(50) % 2, "action_masks": np.ones((50, 2), bool)}
    with pytest.raises(stitchrl.StitchError, match="Only 2 of the log's 50 steps"):
        stitchrl.train(masked)


def test_a_chunk_is_played_to_its_end_or_to_a_reset(tmp_path):
    time = np.tile(np.arange(3), 40)
    data = stitchrl.Dataset.from_arrays(
        observations=np.stack([np.repeat(np.arange(40) % 2, 3), time], 1),
        actions={
            "size": (time + 0.5) * np.repeat(np.arange(40) % 2 * 2 - 1, 3),
            "lamp": np.array([*"abc"])[time],
        },
        rewards=time,
        terminals=time == 2,
    )
    stitchrl.train(data, "bc", steps=300, lr=0.02, chunk=3, hidden=16, holdout=0, out=tmp_path, quiet=True)
    agent = stitchrl.load_policy(tmp_path).start(2)
    played = [agent.act([[0, 0], [1, 0]], reset=[False, step == 2]) for step in range(4)]
    assert ["".join(step["lamp"]) for step in played] == ["aa", "bb", "ca", "ab"]
    sizes = [[-0.5, 0.5], [-1.5, 1.5], [-2.5, 0.5], [-0.5, 1.5]]
    np.testing.assert_allclose([step["size"] for step in played], sizes, atol=0.3)
    assert stitchrl.export(tmp_path, tmp_path / "chunks.onnx").agreement.different == 0


def test_percent_bc_copies_only_the_best_episodes():
    data = valve_log("discrete")
    scores = [
        stitchrl.evaluate(stitchrl.train(data, "bc", steps=800, **small("bc", "discrete", top_percent=top)))
        for top in (10, 100)
    ]
    assert scores[0].mean_return > -150
    assert scores[1].mean_return < -800


@pytest.mark.parametrize("algo", ["aem", "dqn", "rem"])
def test_a_rare_disaster_counts_in_full(algo):
    """Action 1 usually pays 1, but costs 100 one time in 20. Huber's penalty would all but ignore that."""
    actions, disaster = np.arange(2000) % 2, np.arange(2000) % 40 == 1
    data = stitchrl.Dataset.from_arrays(
        observations=np.zeros((2000, 1)),
        actions=actions,
        rewards=np.where(disaster, -100.0, actions),
        terminals=np.ones(2000, bool),
    )
    policy = stitchrl.train(data, algo, steps=300, reward_scaling="none", **small(algo, "discrete"))
    assert policy.start().act([[0.0]]).tolist() == [0]


@pytest.mark.parametrize(("algo", "kind"), [("dqn", "discrete"), ("td3bc", "continuous"), ("aac", "mixed")])
def test_impossible_values_are_not_backed_up_and_their_policy_is_not_kept(algo, kind):
    algorithm = find(algo, kind)
    method = build(algorithm, algorithm.resolve(None, {}), valve_log(kind), torch.device("cpu"))
    method.calibrate(method.observe)
    for name, weight in method.named_parameters():
        weight.data += 1e4 * name.endswith("bias") * (not name.startswith(("actor.net", "target_actor")))
    batch = method.sample()
    terms, _ = Handover.of(method.phases()[0].loss(batch))
    assert (method.next_values(batch).max() if algo == "dqn" else terms["value"]) <= 0  # rewards are costs
    with pytest.raises(stitchrl.StitchError, match="beyond anything that the log's rewards allow"):
        method.calibrate(method.observe)


@pytest.mark.parametrize(
    ("rewards", "discount", "expected"),
    [([1, -2, 10], 0.5, (-4, 10)), ([0, 0, 1], 1, (0, 1)), ([-1, -1, 5], 1, (-np.inf, 5))],
)
def test_the_possible_values(rewards, discount, expected):
    data = stitchrl.Dataset.from_arrays(
        observations=np.eye(3), actions=[0, 1, 0], rewards=rewards, terminals=[False, False, True]
    )
    assert value_range(Replay(data, Scaling(data.task), torch.device("cpu")), discount) == expected
