"""Estimates on tasks whose values can be worked out."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from tasks import small, valve_log

import stitchrl
from stitchrl import StitchError
from stitchrl.cli import main
from stitchrl.estimation.fqe import FQE, Batch, Evidence, FQESettings, action_trace, resample
from stitchrl.estimation.importance import step_weights
from stitchrl.estimation.results import Findings, SelfCheck
from stitchrl.estimation.shadow import shadow
from stitchrl.estimation.verdict import judge
from stitchrl.policy.scaling import Scaling
from stitchrl.training.replay import Replay

QUICK = dict(steps=150, members=4, hidden=(32,), batch_size=128, target_rate=0.5, quiet=True)
TOKEN = dict(steps=10, members=3, hidden=(4,), target_rate=1, discount=0.5, extra_rounds=0, quiet=True)


def imitating(observations, actions, **options):
    """A policy that gives these actions at these observations."""
    count = len(actions)
    data = stitchrl.Dataset.from_arrays(
        observations=observations,
        actions=actions,
        rewards=np.arange(count),
        terminals=np.ones(count),
        **options,
    )
    return stitchrl.train(data, "bc", steps=100, lr=0.03, hidden=16, quiet=True)


class Table:
    """Four states and two actions, logged by a coin that mostly says 0. State 3 may end the episode."""

    moves = np.array(  # [action, state, next state]
        [
            [[0.9, 0.1, 0, 0], [0.8, 0.2, 0, 0], [0, 0.7, 0.3, 0], [0, 0, 0.6, 0.4]],
            [[0.2, 0.8, 0, 0], [0, 0.2, 0.8, 0], [0, 0, 0.3, 0.7], [0.1, 0, 0, 0.9]],
        ]
    )
    rewards = np.array([[0.2, 0, 0, 1], [0, 0, 0, 2]])  # [action, state]
    coin = np.array([0.6, 0.4])

    def __init__(self, ending):
        self.goes_on = np.array([1, 1, 1, 1 - ending])

    @staticmethod
    def value(data, discount, choices=None):
        """State 0's exact value under the moves that `data` holds, so that sampling adds no error."""
        states, after = data.observations.argmax(1), np.roll(data.observations.argmax(1), -1)
        after[data.offsets[1:] - 1] = np.where(data.terminated, 4, data.final_observations.argmax(1))
        kept = np.ones(data.steps, bool) if choices is None else data.actions == np.array(choices)[states]
        rows = [kept & (states == state) for state in range(4)]
        moves = np.array([np.eye(5)[after[own], :4].mean(0) for own in rows])
        return np.linalg.solve(np.eye(4) - discount * moves, [data.rewards[own].mean() for own in rows])[0]

    def log(self, episodes, length, seed=0):
        random, rows = np.random.default_rng(seed), []
        for _ in range(episodes):
            state = 0
            for step in range(length):
                action, ends = int(random.random() < self.coin[1]), random.random() > self.goes_on[state]
                after = self.moves[action, state].cumsum().searchsorted(random.random())
                rows.append((state, action, after, ends, step == length - 1 and not ends))
                if ends:
                    break
                state = after
        states, actions, after, terminals, timeouts = np.array(rows).T
        return stitchrl.Dataset.from_arrays(
            observations=np.eye(4)[states],
            next_observations=np.eye(4)[after],
            actions=actions,
            rewards=self.rewards[actions, states],
            terminals=terminals,
            timeouts=timeouts,
            action_probs=self.coin[actions],
        )


def tabular(choices):
    return imitating(np.eye(4), np.array(choices), discrete=True)


def endless(rewards, episodes=20, length=50):
    """Actions change nothing but the reward, and every episode is cut off."""
    random, count = np.random.default_rng(0), episodes * length
    actions = random.integers(2, size=count)
    return stitchrl.Dataset.from_arrays(
        observations=random.normal(size=(count, 4)),
        actions=actions,
        rewards=np.array(rewards)[actions],
        timeouts=np.arange(count) % length == length - 1,
    )


def always(action):
    return imitating(np.eye(4), np.full(4, action), discrete=True)


def test_a_constant_reward_is_worth_100():
    result = stitchrl.estimate(always(1), endless([1, 1]), **QUICK)
    [policy] = result.policies
    assert (policy.value, result.logged_value) == pytest.approx((100, 100), abs=0.01)
    assert (result.discount, policy.verdict) == (0.99, "inconclusive")
    assert result.self_check.known == pytest.approx(100 * (1 - 0.99**50))


def test_backups_reach_far_past_the_episodes_cuts():
    """The policy's constant 1 must be carried over 100 steps, from a logger's value of about 125."""
    result = stitchrl.estimate(always(1), endless([1.5, 1]), **QUICK | {"steps": 400})
    [policy] = result.policies
    assert policy.value == pytest.approx(100, abs=2)
    assert result.logged_value == pytest.approx(125, abs=3)
    assert (policy.verdict, policy.converged) == ("worse", True)
    assert policy.backups >= 400


@pytest.mark.parametrize("ending", [0, 0.5])
def test_tabular_values_match_the_exact_ones(ending):
    data, choices = Table(ending).log(600, 30), {"better": [1, 1, 1, 1], "worse": [1, 1, 0, 0]}
    runs = {name: tabular(actions) for name, actions in choices.items()}
    result = stitchrl.estimate(runs, data, discount=0.8, **QUICK | {"steps": 300, "target_rate": 0.2})
    logged = Table.value(data, 0.8)
    assert result.logged_value == pytest.approx(logged, rel=0.05)
    assert result.self_check.passed
    assert ("about the first 5 steps" in repr(result)) == bool(ending)
    for policy, verdict in zip(result.policies, choices, strict=True):
        exact = Table.value(data, 0.8, choices[verdict])
        assert policy.value == pytest.approx(exact, rel=0.05, abs=0.05)
        assert policy.gain_interval[0] < exact - logged < policy.gain_interval[1]
        assert policy.run == policy.verdict == verdict


def test_the_loss_on_a_worked_example():
    data = endless([0, 1], episodes=2, length=3)
    settings = FQESettings(discount=0.5, members=3, hidden=(1,))
    fqe = FQE(
        Evidence(Replay(data, Scaling(data.task), torch.device("cpu")), settings), None, remembers=False
    )
    fqe.limits = (-10, 10)
    for net, values in [(fqe.critics, [1.0, 2.0]), (fqe.targets, [4.0, 30.0])]:
        net[-1].bias.data[:] = torch.tensor(values)  # a layer norm of one unit leaves only the bias
    states, pairs = torch.zeros(3, 3, 4), torch.tensor([[0, 1, 1], [1, 0, 1]])[:, None].expand(2, 3, 3)
    batch = Batch(
        states, pairs[0], torch.ones(3, 3), torch.tensor([1.0, 1, 0]).expand(3, 3), states, pairs[1]
    )
    # Targets 1 + 10/2 (clamped), 1 + 4/2 and 1 (ended), against the values 1, 2 and 2.
    assert fqe.loss(batch)["bellman"].item() == pytest.approx((25 + 1 + 1) / 3)


def test_the_trace_starts_afresh_in_each_episode():
    data = replace(endless([0, 1], episodes=2, length=2), actions=np.array([0, 1, 1, 1]))
    trace = action_trace(Replay(data, Scaling(data.task), torch.device("cpu")))
    torch.testing.assert_close(
        trace, 0.6 * torch.tensor([[0, 0], [1, 0], [0.7, 1], [0, 0], [0, 1], [0, 1.7]])
    )


def test_resamples_vary_as_a_bootstrap_does_and_average_to_the_log():
    weights = resample(6, 20_000)
    torch.testing.assert_close(weights.mean(0), torch.ones(20_000, dtype=torch.float64))
    assert weights.var(0).mean().item() == pytest.approx(1, abs=0.05)


def test_importance_weights_on_a_worked_example():
    """Ratios (2, 2), (2) and (4, 0). The episode that ended keeps its weight of 2 at the second step."""
    ratios = np.array([*np.log([2, 2, 2, 4]), -np.inf])
    weights, effective = step_weights(ratios, np.array([0, 2, 3, 5]), np.ones(3))
    assert weights == pytest.approx([2 / 8, 4 / 6, 2 / 8, 4 / 8, 0])
    assert effective == pytest.approx([64 / 24, 36 / 20])


def one_step_log(observations, actions, rewards, **more):
    terminals = np.ones(len(rewards))
    return stitchrl.Dataset.from_arrays(
        observations=observations, actions=actions, rewards=rewards, terminals=terminals, **more
    )


def test_the_probabilities_expose_a_logger_that_saw_more():
    """It chose 1 mostly on good days, which the log does not show. Action 1 really costs 0.2."""
    random = np.random.default_rng(0)
    good = random.random(3000) < 0.5
    actions = (random.random(3000) < np.where(good, 0.8, 0.2)).astype(int)
    log = (random.normal(size=(3000, 4)), actions, good - 0.2 * actions)
    data = one_step_log(*log, action_probs=np.where(actions == good, 0.8, 0.2))
    [policy] = stitchrl.estimate(always(1), data, **QUICK).policies
    assert policy.value == pytest.approx(0.6, abs=0.05)  # fooled
    assert (policy.importance.weighted, policy.importance.doubly_robust) == pytest.approx(
        (0.3, 0.3), abs=0.05
    )
    assert policy.verdict == "inconclusive"
    assert "probabilities" in policy.reason


def test_continuous_actions_in_awkward_units_and_their_support():
    """The logger has two habits, near 100 and near 300. The reward is the action."""
    random = np.random.default_rng(0)
    actions = random.choice([100, 300], 3000) + random.normal(0, 10, 3000)
    density = sum(np.exp(-0.5 * ((actions - mode) / 10) ** 2) for mode in (100, 300)) / (
        20 * np.sqrt(2 * np.pi)
    )
    data = one_step_log(random.normal(5000, 1, (3000, 4)), actions, actions, action_probs=density)
    amounts = {"high": 300.5, "between": 230.5, "beyond": 500.5}
    runs = {
        name: imitating(np.eye(4), np.full(4, amount), discrete=False) for name, amount in amounts.items()
    }
    found = {
        policy.run: policy for policy in stitchrl.estimate(runs, data, **QUICK | {"steps": 300}).policies
    }
    high = found["high"]
    assert (high.value, high.importance.weighted, high.importance.doubly_robust) == pytest.approx(
        [300] * 3, abs=6
    )
    assert (high.verdict, high.unsupported) == ("better", 0)
    for name in ("between", "beyond"):
        assert (found[name].verdict, found[name].unsupported > 0.9) == ("inconclusive", True)
        assert "hardly ever took" in found[name].reason


def test_an_action_that_was_never_logged_is_unsupported():
    policy = imitating(np.eye(4), np.array([2, 2, 2, 1]))
    data = replace(endless([0, 1]), observations=np.eye(4, dtype=np.float32)[np.arange(1000) % 4])
    [found] = stitchrl.estimate(policy, data, discount=0.5, **QUICK).policies
    assert (found.verdict, found.unsupported) == ("inconclusive", pytest.approx(0.75, abs=0.03))


@pytest.mark.parametrize(("algo", "kind"), [("edt", "discrete"), ("dt", "continuous")])
def test_a_transformer_is_valued_as_its_simulator_scores_it(algo, kind):
    data = valve_log(kind)
    policy = stitchrl.train(data, algo, steps=300, **small(algo, kind))
    [found] = stitchrl.estimate(
        [policy], data, discount=1, **QUICK | {"steps": 300, "hidden": (32, 32)}
    ).policies
    true = stitchrl.evaluate(policy, episodes=500, quiet=True).mean_return
    assert found.value == pytest.approx(true, abs=0.15 * abs(data.returns.mean()))
    assert (found.verdict, found.run) == ("better", f"policy 0 ({algo})")


@pytest.mark.parametrize("algo", ["edt", "dt", "aem"])
def test_lanes_give_the_actions_of_episodes_played_one_by_one(algo):
    data = stitchrl.collect("CartPole-v1", quality="random", steps=200, quiet=True)
    policy, expected = stitchrl.train(data, algo, steps=3, **small(algo, "discrete")), []
    for index in range(data.episodes):
        (seen, actions, rewards, _), agent = data.episode(index), policy.start()
        for step, observation in enumerate([*seen, data.final_observations[index]]):
            expected += [*agent.act(observation[None], rewards[step - 1], executed=actions[[step - 1]])]
    assert shadow(policy, data, policy.start).tolist() == expected


def test_a_policy_keeps_to_the_logged_masks():
    data = endless([0, 1])
    data = replace(data, action_masks=np.stack([np.ones(1000, bool), data.actions == 1], 1))
    policy = imitating(np.zeros((4, 4)), np.array([1, 1, 1, 0]))
    [found] = stitchrl.estimate(policy, data, discount=0.5, **QUICK).policies
    assert found.value == pytest.approx(1, abs=0.3)  # 2, if it could always take the paying action


def test_columns_are_matched_by_name():
    def table(**columns):
        return one_step_log(columns, np.arange(len(columns["gap"])) % 2, np.arange(len(columns["gap"])))

    gaps, gears = np.array([1.0, 2, 3, 4]), np.array(["high", "low", "high", "low"])
    policy = stitchrl.train(table(gap=gaps, gear=gears), "bc", steps=50, lr=0.03, hidden=8, quiet=True)
    other = table(noise=gaps[::-1], Gear=np.array(["low"] * 4), gap=gaps)
    assert shadow(policy, other, policy.start).tolist() == [1] * 8
    with pytest.raises(StitchError, match="'gear', which the log lacks"):
        stitchrl.estimate(policy, table(gap=gaps), **TOKEN)
    with pytest.raises(StitchError, match="'reverse', which the policy never saw"):
        stitchrl.estimate(policy, table(gap=gaps, gear=np.array(["reverse", "low"] * 2)), **TOKEN)


def test_one_unbroken_recording_is_cut_into_stretches():
    result = stitchrl.estimate(always(1), endless([0, 1], episodes=1, length=3000), discount=0.5, **QUICK)
    assert (result.episodes, result.policies[0].verdict) == (30, "better")
    assert result.policies[0].value == pytest.approx(2, abs=0.05)
    assert "stretch of 100 steps" in repr(result)


@pytest.mark.parametrize(
    ("change", "check", "episodes", "verdict", "reason"),
    [
        ({}, {}, 10, "better", "beats"),
        ({"gain_interval": (-2, -1)}, {}, 10, "worse", "falls short"),
        ({"gain_interval": (-1, 2)}, {}, 10, "inconclusive", "includes zero"),
        ({}, {}, 9, "inconclusive", "too few"),
        ({"converged": False}, {}, 10, "inconclusive", "still moving"),
        ({}, {"converged": False}, 10, "inconclusive", "still moving"),
        ({}, {"passed": False}, 10, "inconclusive", "cannot be trusted"),
    ],
)
def test_each_doubt_withholds_the_verdict(change, check, episodes, verdict, reason):
    found = replace(Findings(2, (1, 3), 1.5, (1, 2), True, 600, 0.0, None), **change)
    given = judge(found, replace(SelfCheck(0.5, 0.5, True, True), **check), episodes)
    assert (given[0], reason in given[1]) == (verdict, True)


def test_rewards_that_no_observation_explains_fail_the_self_check():
    """Only late steps pay, and nothing tells the time."""
    data = replace(endless([0, 1], length=100), rewards=np.float32(np.arange(2000) % 100 >= 40))
    result = stitchrl.estimate(always(1), data, discount=0.8, **QUICK)
    assert (result.self_check.passed, result.policies[0].verdict) == (False, "inconclusive")
    assert "cannot be trusted" in result.policies[0].reason


@pytest.fixture
def csv_run(tmp_path, monkeypatch):
    """Trains on a table that needs options to read, then leaves its folder."""
    random = np.random.default_rng(0)
    rows = [f"{row // 10},{random.normal():.3f},{random.choice(['go', 'stop'])}" for row in range(3000)]
    (tmp_path / "log.csv").write_text("\n".join(["lap,gap,move", *rows]))

    def train(out, *more):
        monkeypatch.chdir(tmp_path)
        reading = ["--episode", "lap", "--actions", "move", "--reward", "-abs(gap)"]
        main(["train", "log.csv", "--out", out, "--algo", "bc", "--set", "hidden=4", *reading, *more])
        monkeypatch.chdir(tmp_path / out)
        return tmp_path / out

    return train


def command(capsys, *arguments):
    capsys.readouterr()
    settings = [f"--set={key}={value}" for key, value in dict(steps=10, members=3, target_rate=1).items()]
    main(["estimate", *map(str, arguments), "--json", "--discount", "0.5", *settings])
    return json.loads(capsys.readouterr().out)


def test_a_run_finds_its_log_its_held_out_episodes_and_its_checkpoints(csv_run, capsys):
    run = csv_run("a", "--steps", "400", "--holdout", "0.4")
    result = command(capsys, run, "--checkpoints")
    assert (result["discount"], result["held_out"], result["episodes"]) == (0.5, True, 120)
    names = {str(run), *(str(run / f"policy-{step}.safetensors") for step in (100, 200, 300))}
    assert {policy["run"] for policy in result["policies"]} == names
    values = [policy["value"] for policy in result["policies"]]
    assert values == sorted(values, reverse=True)
    alone = command(capsys, run, "--data", run.parent / "log.csv")  # read as the run's was
    assert alone["policies"][0] in result["policies"]
    doubled = command(capsys, run, "--reward", "-2 * abs(gap)")
    assert doubled["logged_value"] == pytest.approx(2 * result["logged_value"], rel=0.2)

    both = command(capsys, run, csv_run("b", "--steps", "1"))
    assert (both["held_out"], both["episodes"], "also trained on" in both["notes"][0]) == (False, 300, True)


def test_held_out_episodes_are_not_trained_on():
    data = valve_log("discrete", steps=300)
    held, plain = (
        stitchrl.train(log, "bc", steps=5, quiet=True, **more).actor.net[0].weight
        for log, more in [(data, {"holdout": 0.25}), (data.split(0.75)[0], {})]
    )
    assert held.equal(plain)
    with pytest.raises(StitchError, match="holdout is a share"):
        stitchrl.train(data, "bc", holdout=20)


def test_a_log_that_changed_moved_or_was_never_recorded_is_asked_for(csv_run):
    run = csv_run("a", "--steps", "1")
    log = run.parent / "log.csv"
    log.write_text(log.read_text().replace("go", "stop", 1))
    with pytest.raises(StitchError, match="no longer gives the log"):
        stitchrl.estimate(run)
    log.unlink()
    with pytest.raises(StitchError, match=r"cannot be read again.*--data"):
        stitchrl.estimate(run)
    (run / "log.json").unlink()
    with pytest.raises(StitchError, match="does not remember"):
        stitchrl.estimate(run)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"sequential": False}, {}, "shuffled"),
        ({}, {"discount": 1}, "cut off"),
        ({}, {"discount": 2}, "discount=2"),
        ({}, {"member": 3}, "Did you mean 'members'"),
        ({}, {"checkpoints": True}, "no earlier policies"),
    ],
)
def test_mistakes_are_named(change, options, message):
    with pytest.raises(StitchError, match=message):
        stitchrl.estimate(always(1), replace(endless([0, 1]), **change), **options)


def test_a_policy_of_another_task_is_refused():
    with pytest.raises(StitchError, match="discrete, but the log's are continuous"):
        stitchrl.estimate(always(1), valve_log("continuous"), **TOKEN)
    with pytest.raises(StitchError, match="No run"):
        stitchrl.estimate([], valve_log("continuous"))
