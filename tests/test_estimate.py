"""Estimates on tasks whose values can be worked out."""

import json
from dataclasses import replace

import numpy as np
import pytest
from tasks import small, valve_log

import stitchrl
from stitchrl import StitchError
from stitchrl.cli import main
from stitchrl.estimation.estimate import allowance
from stitchrl.estimation.imagined import Imagined, paired_gain
from stitchrl.estimation.importance import step_weights
from stitchrl.estimation.results import Gain, Importance
from stitchrl.estimation.shadow import shadow
from stitchrl.estimation.verdict import judge
from stitchrl.estimation.witnesses import Baseline
from stitchrl.estimation.witnesses import Testimony as Heard
from stitchrl.models.coverage import Leaving

QUICK = dict(steps=300, members=4, hidden=(16,), batch_size=128, quiet=True)
TOKEN = dict(steps=10, members=3, hidden=(4,), target_rate=1, extra_rounds=0, quiet=True)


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
    return stitchrl.train(data, "bc", steps=100, lr=0.03, hidden=16, holdout=0, quiet=True)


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

    def value(self, discount, length, choices=None):
        """State 0's, exactly."""
        chances, values = np.tile(self.coin, (4, 1)) if choices is None else np.eye(2)[choices], np.zeros(4)
        for _ in range(length):
            values = (chances.T * (self.rewards + discount * self.goes_on * (self.moves @ values))).sum(0)
        return values[0]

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


@pytest.mark.parametrize(("discount", "value"), [(1, 50), (0.9, 10 * (1 - 0.9**50))])
def test_a_value_is_an_episodes_return(discount, value):
    result = stitchrl.estimate(always(1), endless([1, 1]), discount=discount, **TOKEN)
    [policy] = result.policies
    assert (policy.value, result.logged_value, result.self_check.predicted) == pytest.approx(
        [value] * 3, abs=0.01
    )
    assert (result.horizon, policy.verdict) == (50, "inconclusive")


@pytest.mark.parametrize(("ending", "discount"), [(0.5, 1), (0, 0.8)])
def test_both_witnesses_find_a_tables_exact_gains(ending, discount):
    table, choices = Table(ending), {"better": [1, 1, 1, 1], "worse": [1, 1, 0, 0]}
    runs = {name: tabular(actions) for name, actions in choices.items()}
    result = stitchrl.estimate(runs, table.log(600, 12), discount=discount, **QUICK | {"steps": 1000})
    logged = table.value(discount, 12)
    assert result.self_check.passed
    for policy, verdict in zip(result.policies, choices, strict=True):
        exact = table.value(discount, 12, choices[verdict]) - logged
        assert (policy.imagined.gain, policy.fitted_q.gain) == pytest.approx([exact] * 2, rel=0.25)
        assert abs(policy.gain - exact) < np.ptp(
            policy.gain_interval
        )  # twice its radius: one log may be unlucky
        assert policy.run == policy.verdict == verdict


def steady(amount, columns):
    return imitating(np.eye(columns), np.full(columns, amount), discrete=False)


def test_a_policy_that_gains_early_and_fails_late_is_worse():
    """Speed pays at once, and wears the machine by its square. At 1 it breaks after 10 of the 40 steps."""
    random, rows = np.random.default_rng(0), []
    for pace in random.uniform(0.3, 1, 200):
        wear = 0.0
        for step in range(40):
            speed = np.clip(pace + random.normal(0, 0.1), 0, 1)
            rows.append((wear, random.normal(), speed, (wear := wear + 0.1 * speed**2) > 1, step == 39))
            if wear > 1:
                break
    *seen, speeds, broken, last = np.array(rows, float).T
    data = stitchrl.Dataset.from_arrays(
        observations=np.stack(seen, 1),
        actions=speeds[:, None],
        rewards=speeds,
        terminals=broken,
        timeouts=last > broken,
    )
    runs = {"fast": steady(0.95, 2), "even": steady(0.48, 2)}
    even, fast = stitchrl.estimate(runs, data, **QUICK | {"steps": 1000}).policies
    assert (even.verdict, fast.verdict) == ("better", "worse")
    assert (even.value, fast.value) == pytest.approx((0.48 * 40, 0.95 * 12), rel=0.08)


def test_going_where_no_trip_went_is_never_better():
    """Everyone pays to swerve round something at the half-way mark. The log cannot show what it is."""
    random, offset, rows = np.random.default_rng(0), np.zeros(200), []
    goals = random.choice([-1, 1], 200) * random.uniform(1.5, 2.5, 200)
    for step in range(12):
        steer = 0.7 * (goals * (2 < step < 8) - offset) + random.normal(0, 0.1, 200)
        rows.append([np.full(200, step), offset, steer])
        offset = offset + steer
    ahead, offsets, steers = np.array(rows).transpose(1, 2, 0).reshape(3, -1)
    data = stitchrl.Dataset.from_arrays(
        observations=np.stack([ahead, offsets], 1),
        actions=steers[:, None],
        rewards=3 - abs(offsets),
        terminals=ahead == 11,
    )
    [found] = stitchrl.estimate(steady(0.001, 2), data, **QUICK | {"steps": 1000}).policies
    assert found.imagined.gain > 5
    assert (found.verdict, found.leaving, "where no logged one went" in found.reason) == (
        "inconclusive",
        1,
        True,
    )


def test_a_policy_that_memorised_its_logs_luck_gains_nothing():
    random = np.random.default_rng(0)
    data = one_step_log(
        random.normal(size=(1000, 4)), random.integers(2, size=1000), random.normal(size=1000)
    )
    lucky, whole = (
        stitchrl.train(
            data, "bc", top_percent=10, steps=300, lr=0.01, hidden=(32, 32), holdout=share, quiet=True
        )
        for share in (None, 0)
    )
    result = stitchrl.estimate(
        {"lucky": lucky, "whole": whole}, replace(data, rewards=2 * data.rewards), **QUICK
    )
    found = {policy.run: policy for policy in result.policies}
    assert (result.episodes, result.held_out, found["lucky"].held_out) == (200, False, True)
    assert found["lucky"].gain_interval[0] < 0 < found["lucky"].gain_interval[1]
    assert (found["whole"].verdict, "trained on these episodes" in found["whole"].reason) == (
        "inconclusive",
        True,
    )


def test_a_gains_error_on_a_worked_example():
    """The two kinds of member differ by 1, 3 and 5 in the three folds, and the trips' mean gains are 1 to 6."""
    means, gaps = np.arange(1.0, 7), np.repeat([1.0, 3, 5], 2)
    gain = paired_gain(
        np.stack([means - gaps / 2, means + gaps / 2]), gaps.astype(int), np.zeros(6), np.zeros(6)
    )
    radius = np.sqrt(2.776**2 * 3.5 / 6 + 4.303**2 * 4 / 3 * 4)
    assert gain == pytest.approx((5, 2 - radius, 5 + radius), abs=0.01)


def test_picking_among_several_widens_each_interval():
    assert (allowance(1), allowance(10)) == pytest.approx((1, 2.803 / 1.96), abs=1e-3)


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
    weighed = policy.importance
    assert (policy.value, weighed.weighted, weighed.doubly_robust) == pytest.approx([0.3] * 3, abs=0.05)
    [fooled] = stitchrl.estimate(always(1), replace(data, action_probs=None), **QUICK).policies
    assert fooled.value == pytest.approx(0.6, abs=0.05)
    assert policy.gain < 0 < fooled.gain
    assert policy.verdict != "better"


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
        assert "hardly ever tried" in found[name].reason


def test_an_action_that_was_never_logged_is_unsupported():
    policy = imitating(np.eye(4), np.array([2, 2, 2, 1]))
    data = replace(endless([0, 1]), observations=np.eye(4, dtype=np.float32)[np.arange(1000) % 4])
    [found] = stitchrl.estimate(policy, data, **QUICK).policies
    assert (found.verdict, found.unsupported) == ("inconclusive", pytest.approx(0.75, abs=0.03))


def test_support_counts_evidence_among_thousands_of_labels():
    """Label 7 is taken 2.5% of the time, but 500 times. Most others are taken about four times."""
    random = np.random.default_rng(0)
    actions = np.where(np.arange(20_000) % 40, random.integers(5000, size=20_000), 7)
    data = one_step_log(
        random.normal(size=(20_000, 4)),
        actions,
        (actions == 7) + random.normal(0, 0.3, 20_000),
        discrete=True,
    )
    often, seldom = stitchrl.estimate([always(7), always(8)], data, **TOKEN).policies
    assert (often.verdict, often.gain) == ("better", pytest.approx(0.975, abs=0.1))
    assert (seldom.verdict, seldom.unsupported > 0.9) == ("inconclusive", True)


@pytest.mark.parametrize(("algo", "kind"), [("dt", "continuous"), ("edt", "mixed")])
def test_a_transformer_is_valued_as_its_simulator_scores_it(algo, kind):
    data = valve_log(kind)
    policy = stitchrl.train(data, algo, steps=300, **small(algo, kind))
    [found] = stitchrl.estimate([policy], data, **QUICK | {"steps": 1000, "hidden": (32, 32)}).policies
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
    assert shadow(policy, data, policy.start)[0].tolist() == expected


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
    assert shadow(policy, other, policy.start)[0].tolist() == [1] * 8
    with pytest.raises(StitchError, match="'gear', which the log lacks"):
        stitchrl.estimate(policy, table(gap=gaps), **TOKEN)
    with pytest.raises(StitchError, match="'reverse', which the policy never saw"):
        stitchrl.estimate(policy, table(gap=gaps, gear=np.array(["reverse", "low"] * 2)), **TOKEN)


@pytest.mark.parametrize(("given", "stretch"), [({}, 100), ({"stretch": 288}, 288)])
def test_one_unbroken_recording_is_cut_into_stretches(given, stretch):
    result = stitchrl.estimate(always(1), endless([0, 1], episodes=1, length=3000), **given, **TOKEN)
    assert (result.episodes, result.stretch, result.policies[0].verdict) == (
        3000 // stretch,
        stretch,
        "better",
    )
    assert result.policies[0].value == pytest.approx(stretch, rel=0.02)
    assert f"stretch of {stretch} steps" in repr(result)


def imagined(gain=(10, 8, 12), beyond=0.0, gaps=0.0):
    return Imagined(Gain(*gain), Leaving(beyond, gaps))


FAILS = {"replayed": imagined((-9, -10, -8))}


@pytest.mark.parametrize(
    ("heard", "logger", "verdict", "reason"),
    [
        ({}, {}, "better", "bears that out"),
        ({"imagined": imagined((-10, -12, -8)), "fitted": Gain(-3, -9, 3)}, {}, "worse", "falls short"),
        ({"imagined": imagined((3, -3, 9))}, {}, "inconclusive", "about 490 unseen episodes"),
        ({}, {"episodes": 9}, "inconclusive", "too few"),
        ({"untried": 0.3}, {}, "inconclusive", "hardly ever tried"),
        ({"imagined": imagined(beyond=0.9)}, {}, "inconclusive", "cannot show what awaits"),
        ({"imagined": imagined(beyond=0.3)}, {}, "better", "beats"),
        ({"imagined": imagined(gaps=0.1)}, {}, "inconclusive", "a mishap there"),
        ({"fitted": Gain(-5, -7, -3)}, {}, "inconclusive", "witnesses disagree"),
        ({"fitted": Gain(-5, -20, 10)}, {}, "better", "too unsteady"),
        ({"imagined": imagined((2, 0.4, 3.6)), "converged": False}, {}, "inconclusive", "cannot yet tell"),
        ({"importance": Importance(1, 1, (-9, 1), 50)}, {}, "inconclusive", "probabilities"),
        ({}, FAILS, "better", "size of the difference is not known"),
        ({"fitted": Gain(5, -1, 11)}, FAILS, "better", "size of the difference is not known"),
        ({"fitted": Gain(-1, -7, 5)}, FAILS, "inconclusive", "cannot yet tell"),
        (
            {"imagined": imagined((7, 5, 9)), "fitted": Gain(5, -1, 11)},
            FAILS,
            "inconclusive",
            "cannot yet tell",
        ),
        ({"converged": False}, FAILS, "inconclusive", "Neither witness"),
        ({"converged": False}, {"masks_vary": True}, "inconclusive", "Neither witness"),
    ],
)
def test_each_doubt_withholds_the_verdict(heard, logger, verdict, reason):
    baseline = Baseline(Gain(100, 98, 102), 10, (0, 1000), 100, 50, True, imagined((0, -1, 1)), False)
    testimony = Heard(imagined(), Gain(9, 5, 13), True, 500, 0, None)
    ruling = judge(replace(testimony, **heard), replace(baseline, **logger), unseen=True)
    assert (ruling.verdict, reason in ruling.reason) == (verdict, True), ruling
    assert (ruling.interval is None) == any(word in reason for word in ("few", "tried", "awaits", "Neither"))
    assert ruling.gain.low <= ruling.gain.value <= ruling.gain.high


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
    values = [(policy["verdict"] == "better", policy["value"]) for policy in result["policies"]]
    assert values == sorted(values, reverse=True)
    alone = command(capsys, run, "--data", run.parent / "log.csv")  # read as the run's was
    assert alone["policies"][0]["gain"] in [policy["gain"] for policy in result["policies"]]
    doubled = command(capsys, run, "--reward", "-2 * abs(gap)")
    assert doubled["logged_value"] == pytest.approx(2 * result["logged_value"])
    assert (doubled["held_out"], doubled["episodes"]) == (True, 120)

    both = command(capsys, run, csv_run("b", "--steps", "1"))
    assert (both["held_out"], both["episodes"]) == (True, 60)


def test_an_earlier_releases_run_is_judged_on_what_it_held_out(csv_run, capsys):
    policy = stitchrl.load_policy(run := csv_run("a", "--steps", "1", "--holdout", "0.4"))
    replace(policy, origin=policy.origin.model_copy(update={"episode_marks": None})).save(run)
    lines = (run.parent / "log.csv").read_text().splitlines()
    (grown := run.parent / "grown.csv").write_text("\n".join([*lines, "900,0.5,go", "900,0.25,stop"]))
    result = command(capsys, run, "--data", grown)
    assert (result["held_out"], result["episodes"]) == (True, 121)
    assert not stitchrl.estimate(
        stitchrl.load_policy(run),
        stitchrl.load(grown, episode="lap", actions="move", reward="-abs(gap)"),
        **TOKEN,
    ).held_out


def test_a_few_episodes_give_no_verdict():
    data = replace(endless([0, 1], episodes=4, length=8), terminated=np.ones(4, bool))
    [found] = stitchrl.estimate(always(1), data, **TOKEN | {"members": 6}).policies
    assert (found.verdict, found.gain_interval, "too few" in found.reason) == ("inconclusive", None, True)
    with pytest.raises(StitchError, match="Fewer than 3 episodes"):
        stitchrl.estimate(always(1), data.filter([0, 1]), **TOKEN)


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
