"""Agents, saved policies and evaluation."""

import gymnasium
import numpy as np
import pandas
import pytest
import torch
from tasks import Valve, play_along, small, valve_id, valve_log

import stitchrl
from stitchrl import StitchError, storage
from stitchrl.evaluation.statistics import mean_interval
from stitchrl.policy.actor import sample_top


def trained(algo, kind="continuous", **settings):
    return stitchrl.train(valve_log(kind), algo, steps=30, **small(algo, kind, **settings))


def random_log(observations, actions, **options):
    random = np.random.default_rng(0)
    return stitchrl.Dataset.from_arrays(
        observations=random.normal(size=(60, observations)),
        actions=random.uniform(-1, 1, (60, actions)),
        rewards=random.normal(size=60),
        terminals=np.arange(60) % 6 == 5,
        **options,
    )


STATEFUL = pytest.mark.parametrize(
    ("algo", "kind"), [("edt", "continuous"), ("dt", "continuous"), ("aem", "discrete")]
)


@STATEFUL
def test_episodes_in_a_batch_do_not_touch_and_a_reset_forgets(algo, kind):
    policy, observations = trained(algo, kind), valve_log(kind).observations[:30].reshape(10, 3, 2)
    together = play_along(policy, observations)
    for row, first in [(0, 5), (1, 0), (2, 0)]:
        agent = policy.start()
        alone = [agent.act(seen[None], [-10])[0] for seen in observations[first:, row]]
        np.testing.assert_allclose(together[first:, row], alone, atol=1e-3)


@STATEFUL
def test_keeping_rows_keeps_their_memory(algo, kind):
    policy, observations = trained(algo, kind), valve_log(kind).observations[:6].reshape(2, 3, 2)
    whole, part = policy.start(3), policy.start(3)
    whole.act(observations[0]), part.act(observations[0])
    part.keep([2, 0])
    np.testing.assert_allclose(
        part.act(observations[1, [2, 0]], 0), whole.act(observations[1], 0)[[2, 0]], 1e-5
    )


@pytest.mark.parametrize("algo", ["edt", "dt"])
def test_the_executed_action_replaces_the_policys_own(algo):
    policy, seen = trained(algo), valve_log("continuous").observations[:1]

    def second_action(executed):
        agent = policy.start()
        own = agent.act(seen)
        return agent.act(seen, [0], executed=executed(own))

    np.testing.assert_allclose(second_action(lambda own: own), second_action(lambda _: None), atol=1e-4)
    assert abs(second_action(lambda _: [[80]]) - second_action(lambda _: None)) > 1e-3


def test_aem_weighs_heads_evenly_until_it_has_seen_a_transition():
    agent, seen = trained("aem", "discrete").start(), valve_log("discrete").observations[:1]
    agent.act(seen)
    assert agent.memory["attention"].tolist() == [[0.25] * 4]
    agent.act(seen)
    assert agent.memory["attention"].std() > 0
    assert agent.memory["attention"].sum().item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observations": [[np.nan, 0]]}, "NaN"),
        ({"observations": [[1, 2, 3]]}, "shape"),
        ({"observations": [[1, 2], [3, 4]]}, "batch is 1"),
        ({"observations": [[1, 1e37]]}, "absurdly far"),
        ({"rewards": None}, "needs the last step's rewards"),
        ({"rewards": [np.inf]}, "reward is NaN or infinite"),
        ({"reset": [True, False]}, "reset must hold one value"),
        ({"executed": [9]}, "'9'"),
        ({"masks": [[False] * 3]}, "allows none"),
        ({"masks": [[True] * 2]}, "masks have shape"),
        ({"masks": [[0, -np.inf, 0]]}, "must be true or false"),
        ({"reset": [2]}, "must be true or false"),
    ],
)
def test_bad_input_is_an_error_and_leaves_the_memory_alone(arguments, message):
    policy, good = trained("dt", "discrete"), {"observations": [[1000, 0]], "rewards": [-1]}
    agent, untouched = policy.start(), policy.start()
    agent.act(**good), untouched.act(**good)
    with pytest.raises(StitchError, match=message):
        agent.act(**good | arguments)
    assert all(agent.memory[name].equal(untouched.memory[name]) for name in agent.memory)


def test_one_rows_value_is_not_spread_over_a_batch():
    with pytest.raises(StitchError, match="each of the 2 episodes"):
        trained("edt").start(2).act([[1000, 0]] * 2, reset=[1])


def test_records_are_read_by_name():
    frame = pandas.DataFrame({"a": [0, 1, 2.0], "b": [9, 5, 7.0], "action": [0.5, 1, 2], "reward": [1, 2, 3]})
    agent, swapped = stitchrl.train(frame, "bc", steps=5).start(), frame[["b", "a"]][:1]
    for records in ([swapped.iloc[0]], list(swapped.itertuples(index=False))):
        assert agent.act(records) == agent.act([[0, 9]]) != agent.act([[9, 0]])


def test_a_column_with_a_large_offset_still_counts():
    offsets = 1.5 * np.sin(np.arange(200))
    data = stitchrl.Dataset.from_arrays(
        observations=5_412_000 + offsets[:, None], actions=-offsets, rewards=offsets
    )
    assert "coarse_column" in [finding.kind for finding in stitchrl.inspect(data).findings]
    actions = (
        stitchrl.train(data, "bc", steps=200, hidden=16, lr=0.01).start(2).act([[5_411_999], [5_412_001]])
    )
    np.testing.assert_allclose(actions, [[1], [-1]], atol=0.3)


class MaskedValve(Valve):
    """Its actions start at 4, and it allows only the setting 5."""

    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": [0, 1, 0]}

    def step(self, action):
        return (
            self.draw(),
            float(action == 5),
            self.np_random.random() < 0.5,
            False,
            {"action_mask": [0, 1, 0]},
        )


def test_an_environments_mask_starts_at_its_first_action():
    data = stitchrl.Dataset.from_arrays(observations=np.eye(2), actions=[4, 5], rewards=[1, 0], discrete=True)
    result = stitchrl.evaluate(stitchrl.train(data, "bc", steps=1), lambda: MaskedValve("discrete"), 9)
    assert result.returns == result.lengths
    with pytest.raises(StitchError, match="`action_mask` forbids"):
        stitchrl.collect(lambda: MaskedValve("discrete"), policy=lambda _: 4, steps=5)


def test_dts_default_target_is_the_best_logged_return():
    agent = trained("dt").start()
    agent.act([[1000, 0]])
    assert agent.memory["to_go"][0, 0].item() == pytest.approx(
        valve_log("continuous").returns.max(), abs=1e-3
    )


def test_only_acting_settings_can_be_adjusted():
    policy = trained("edt")
    assert (policy.adjust(history="2").actor.config.history, policy.actor.config.history) == (2, "elastic")
    with pytest.raises(StitchError, match="'width' is not an acting setting"):
        policy.adjust(width=8)


def test_missing_damaged_and_newer_policies_are_refused(tmp_path, monkeypatch):
    with pytest.raises(StitchError, match="no policy at"):
        stitchrl.load_policy(tmp_path)
    file, policy = tmp_path / "policy", trained("bc")
    policy.save(file)
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(StitchError, match="damaged"):
        stitchrl.load_policy(file)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", storage.FORMAT_VERSION + 1)
        policy.save(file)
    with pytest.raises(StitchError, match="newer stitchrl"):
        stitchrl.load_policy(file)


def test_evaluation_equals_a_plain_loop_whatever_the_batch():
    policy, env, expected = (
        stitchrl.train(
            stitchrl.collect("CartPole-v1", quality="random", steps=500), "dt", steps=20, layers=1
        ),
        gymnasium.make("CartPole-v1"),
        [],
    )
    for seed in range(3_000_000, 3_000_007):
        agent, (seen, _), rewards, ended = policy.start(), env.reset(seed=seed), [], False
        while not ended:
            seen, reward, *flags, _ = env.step(agent.act(seen[None], rewards[-1:] or None)[0])
            rewards, ended = [*rewards, reward], any(flags)
        expected.append(sum(rewards))
    assert len(set(expected)) > 1
    for parallel in (1, 3, 50):
        result = stitchrl.evaluate(policy, episodes=7, seed=3, parallel=parallel)
        assert (result.returns, result.env, result.normalized_score) == (expected, "CartPole-v1", None)


def test_the_interval_is_students():
    assert mean_interval([1, 2, 3]) == pytest.approx((2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5), abs=1e-4)
    assert mean_interval([1]) is None


@pytest.mark.parametrize("columns", [27, 111])
def test_ant_is_scored_as_d4rl_does_with_or_without_its_contact_columns(columns):
    policy = stitchrl.train(random_log(columns, 8), "bc", steps=1)
    result = stitchrl.evaluate(policy, "Ant-v4", 2, max_steps=5)
    assert result.lengths == [5, 5]
    assert result.normalized_score == pytest.approx(100 * (result.mean_return + 325.6) / (3879.7 + 325.6))


def test_an_episode_that_never_ends_is_cut(capsys):
    class Endless(Valve):
        def step(self, action):
            return self.draw(), 1.0, False, False, {}

    assert stitchrl.evaluate(trained("bc"), lambda: Endless("continuous"), 1).returns == [10_000]
    assert "were cut" in capsys.readouterr().err


ONE_VALVE = Valve("continuous")


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (None, "named no environment"),
        ("Nowhere-v0", "cannot make the environment 'Nowhere-v0'"),
        (valve_id("discrete"), "the environment's actions are Discrete"),
        ("Pendulum-v1", "Observations must have shape"),
        (3, "a function that makes one"),
        (lambda: ONE_VALVE, "a new environment on each call"),
    ],
)
def test_an_environment_that_does_not_fit_is_named(env, message):
    with pytest.raises(StitchError, match=message):
        stitchrl.evaluate(stitchrl.train(random_log(2, 1), "bc", steps=1), env, 2)


def test_a_policy_file_never_chooses_a_module_to_import(tmp_path):
    stitchrl.train(random_log(3, 1, env="gymnasium:Pendulum-v1"), "bc", steps=1, out=tmp_path)
    with pytest.raises(StitchError, match="imports a module"):
        stitchrl.evaluate(tmp_path)
    assert stitchrl.evaluate(tmp_path, "gymnasium:Pendulum-v1", 1).lengths == [200]


def test_actions_are_drawn_from_the_likeliest_allowed_ones():
    logits, noise = (
        torch.tensor([1.0, 6, 2, 1e-3]).log().expand(800, 4),
        (torch.arange(800)[:, None] + 0.5) / 800,
    )
    assert sample_top(logits, noise, 0.5).bincount(minlength=4).tolist() == [0, 600, 200, 0]

    seen = valve_log("discrete").observations[:200]
    for algo in "edt", "dt", "iql":
        policy = trained(algo, "discrete").adjust(top_actions=1)
        assert set(policy.start(200).act(seen[:1].repeat(200, 0), masks=[[1, 0, 1]] * 200)) == {4, 6}
    with pytest.raises(StitchError, match="for discrete actions"):
        trained("dt", "continuous").adjust(top_actions=1).start().act(seen[:1])
