"""World models, on systems whose answers are known."""

import json
from functools import cache

import numpy as np
import polars as pl
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import stitchrl
from stitchrl import StitchError
from stitchrl.cli import main
from stitchrl.models.coverage import Coverage
from stitchrl.models.layout import ActionCodes, Layout
from stitchrl.models.predictor import Classifier
from stitchrl.models.ridge import Ridge, apply, robust_fit
from stitchrl.models.script import Script
from stitchrl.models.trips import Trips, stretch_for
from stitchrl.models.units import scaled_replay
from stitchrl.policy.history import Lags
from stitchrl.policy.remembering import RememberingActor, RememberingConfig

QUICK = dict(steps=300, hidden=16, members=3, quiet=True)
REWARD = "-abs(level) - CAST(pump = 'on' AS INT)"


def tank(steps=3000, rule=False):
    """The valve reaches the level 3 steps later, with a gain of 0.5. The pump takes 0.3 off at once."""
    random, level, pipe, rows = np.random.default_rng(0), 0.0, [0.0] * 3, []
    for step in range(steps):
        valve = -0.2 * level if rule else random.uniform(-1, 1)
        pump, shift = random.choice(["on", "off"]), "day" if step // 40 % 2 else "night"
        rows.append(dict(level=level, shift=shift, valve=valve, pump=pump))
        pipe.append(valve)
        level = 0.8 * level + 0.5 * pipe.pop(0) - 0.3 * (pump == "on") + random.normal(0, 0.05)
    return stitchrl.load(pl.DataFrame(rows), actions=["valve", "pump"], reward=REWARD)


@cache
def tank_model():
    return stitchrl.fit_model(tank(), **QUICK)


def levels(model, valve, pump):
    env = model.env()
    env.reset(seed=1)
    return np.array([env.step({"valve": valve, "pump": pump})[0][0] for _ in range(6)])


def test_dead_time_and_a_label_are_learnt():
    model = tank_model()
    assert (model.card.memory, model.card.reward) == (4, "expression")
    # The same seed gives the same luck, so the differences are the actions' effects alone.
    opened = levels(model, 1.0, "off") - levels(model, 0.0, "off")
    np.testing.assert_allclose(opened, [0, 0, 0, 0.5, 0.9, 1.22], atol=0.06)
    pumped = levels(model, 0.0, "on") - levels(model, 0.0, 0)  # by label, or by its number in the space
    np.testing.assert_allclose(pumped[:2], [-0.3, -0.54], atol=0.03)


def test_the_card_gives_held_out_errors_in_the_logs_units():
    card = tank_model().card
    level = card.columns[0]
    assert (level.name, card.horizons) == ("level", (1, 2, 5, 10, 20, 50))
    assert level.model[0] == pytest.approx(0.05, abs=0.01)
    assert level.model[-1] == pytest.approx(0.05 / np.sqrt(1 - 0.8**2), abs=0.02)
    assert level.no_change[-1] > 5 * level.model[-1]
    assert [action.known for action in card.actions] == [True, True]


def test_an_exact_rule_shows_nothing_of_its_action():
    card = stitchrl.fit_model(tank(1500, rule=True), **QUICK).card
    assert [(action.name, action.known) for action in card.actions] == [("valve", False), ("pump", True)]
    assert "cannot tell what 'valve' does" in str(card)


def test_logged_actions_and_their_own_luck_give_back_the_log():
    model = tank_model()
    dynamics, replay = model.dynamics, model.env(1).replay
    rows = replay.episode_bounds()[0][None, :5].expand(3, -1)
    history = dynamics.history(replay, rows)
    for scene in Script(dynamics, replay, rows).scenes(45):
        actions = dynamics.action_codes(replay.actions[scene.rows])
        outcome = dynamics(history, actions, scene.surprise)
        torch.testing.assert_close(
            outcome.observations, replay.observations[scene.rows + 1], atol=1e-4, rtol=0
        )
        torch.testing.assert_close(outcome.rewards, replay.rewards[scene.rows], atol=1e-4, rtol=0)
        history = history.push(actions, outcome.observations)


def test_a_labels_luck_repeats_its_outcome_and_is_otherwise_fair():
    torch.manual_seed(0)
    classifier, chances = Classifier(1, [3], 3, (1,)), torch.tensor([[0.6, 0.3, 0.1], [0.1, 0.2, 0.7]])
    logged, other = chances.log()[:, None].expand(2, 20_000, 3)
    outcomes = classifier.outcome(logged, classifier.surprise(logged, torch.zeros_like(logged)))
    luck = classifier.surprise(logged, outcomes)
    assert classifier.outcome(logged, luck).equal(outcomes)
    shares = torch.stack([outcomes.mean(0), classifier.outcome(other, luck).mean(0)])
    torch.testing.assert_close(shares, chances, atol=0.01, rtol=0)


def test_episodes_end_as_the_log_shows():
    """Customers who are pushed leave half of the time, and the others one time in ten."""
    random = np.random.default_rng(0)
    pushed = random.integers(2, size=4000)
    left = random.random(4000) < np.where(pushed, 0.5, 0.1)
    data = stitchrl.Dataset.from_arrays(
        observations=random.normal(size=(4000, 1)), actions=pushed, rewards=1.0 - 3 * left, terminals=left
    )
    env = stitchrl.fit_model(data, **QUICK).env(3000)
    for action, chance in enumerate([0.1, 0.5]):
        env.reset(seed=0)
        _, rewards, ended, _, _ = env.step(np.full(3000, action))
        assert ended.mean() == pytest.approx(chance, abs=0.04)
        np.testing.assert_allclose(rewards, 1 - 3 * ended, atol=1e-4)
        assert not env.step(np.full(3000, action))[1][ended].any()  # the step that resets them earns nothing


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_is_a_gymnasium_environment():
    check_env(env := tank_model().env(), skip_render_check=True)
    with pytest.raises(StitchError, match="'sideways'"):
        env.step({"valve": 0.0, "pump": "sideways"})


def test_a_saved_model_plays_the_same_and_scores_a_policy(tmp_path, capsys):
    (model := tank_model()).save(folder := tmp_path / "model")
    np.testing.assert_array_equal(levels(model, 0.3, "on"), levels(stitchrl.load_model(folder), 0.3, "on"))
    assert (folder / "predictions.png").read_bytes().startswith(b"\x89PNG")

    seen = dict(shift=np.array(["day", "night"] * 20), level=np.linspace(-2, 2, 40))  # in another order
    scores = []
    for pump in "off", "on":
        actions = dict(pump=np.array([pump] * 40), valve=np.full(40, 0.25))
        log = stitchrl.Dataset.from_arrays(observations=seen, actions=actions, rewards=np.arange(40))
        stitchrl.train(log, "bc", steps=1, hidden=2, quiet=True).save(
            path := tmp_path / f"{pump}.safetensors"
        )
        main(["evaluate", str(path), "--env", str(folder), "--episodes", "20", "--json"])
        scores.append(json.loads(capsys.readouterr().out)["mean_return"] / model.card.horizon)
    assert scores == pytest.approx([-0.625, -1.875], abs=0.07)  # the level settles at 0.625, or at -0.875


def test_the_command_replaces_only_its_own_files(tmp_path, capsys):
    random = np.random.default_rng(0)
    log = dict(observations=random.normal(size=(200, 2)), actions=random.normal(size=(200, 1)))
    np.savez(path := tmp_path / "log.npz", **log, rewards=log["actions"][:, 0], terminals=np.ones(200, bool))
    command = ["model", str(path), "--out", str(tmp_path), "--set", "steps=10", "--json"]
    for _ in range(2):
        main(command)
        assert json.loads(capsys.readouterr().out)["columns"][-1]["model"] == pytest.approx([0], abs=1e-3)
    (tmp_path / "predictions.png").write_text("mine")
    with pytest.raises(SystemExit):
        main(command)
    assert (tmp_path / "predictions.png").read_text() == "mine"
    with pytest.raises(StitchError, match="no world model"):
        stitchrl.load_model(tmp_path / "nothing")


def test_ridge_matches_the_normal_equations():
    torch.manual_seed(0)
    features, targets, weights = torch.randn(50, 3) + 2, torch.randn(50, 2), torch.rand(50)
    design = torch.cat([features, torch.ones(50, 1)], 1)
    gram = design.T @ (design * weights[:, None]) / 50 + 0.1 * torch.diag(torch.tensor([1.0, 1, 1, 0]))
    expected = torch.linalg.solve(gram, design.T @ (targets * weights[:, None]) / 50)
    torch.testing.assert_close(
        Ridge(features, weights).solve(targets, (0.1,))[0], expected, atol=1e-4, rtol=0
    )


def test_fits_disagree_where_two_inputs_always_moved_together():
    torch.manual_seed(0)
    features = torch.randn(200, 1).expand(200, 2)
    fits = torch.cat([Ridge(features).solve(features[:, :1], (1e-7,), prior=True) for _ in range(20)])
    assert (
        apply(fits, torch.tensor([[1.0, 1]])).std() < 1e-4 < 0.1 < apply(fits, torch.tensor([[1.0, 0]])).std()
    )


def test_rare_jumps_do_not_sway_a_robust_fit():
    features = torch.linspace(-1, 1, 1000)[:, None]
    targets = 2 * features + 50 * (torch.arange(1000) >= 995)[:, None]
    torch.testing.assert_close(robust_fit(features, targets), torch.tensor([[2.0], [0]]), atol=0.01, rtol=0)


def test_categories_are_found_by_their_values():
    steps = torch.arange(12)
    columns = [steps * 0.1, steps % 2, *torch.eye(3)[steps % 3].T, torch.ones(12), steps > 8]
    layout = Layout.of(torch.stack(columns, 1), (0,))
    assert (layout.numbers, layout.categories) == ((0,), ((1,), (2, 3, 4), (6,)))


def test_only_the_commonest_of_many_labels_get_codes_of_their_own():
    layout = Layout(observations=1, numbers=(), categories=(), label_counts=(5000,))
    codes, common = ActionCodes(layout), torch.tensor([4321, 17])
    codes.fit(torch.tensor([4321, 4321, 17]))
    assert codes(torch.tensor([4321, 17, 4999, 4998])).argmax(1).tolist() == [0, 1, 255, 255]
    assert codes.decode(codes(common))[:, 0].tolist() == [4321, 17]
    assert codes.pooled(torch.eye(5000)[common], layout).equal(codes(common))


@pytest.mark.parametrize(
    ("lengths", "stretch"), [([5000], 250), ([288] * 17 + [40], 288), ([600], 50), ([30, 31, 33] * 5, 31)]
)
def test_a_record_is_cut_into_round_stretches_or_its_own_days(lengths, stretch):
    assert stretch_for(np.array(lengths)) == stretch


def test_each_trip_is_kept_from_two_members():
    replay = scaled_replay(tank(1050))
    trips = Trips.of(replay, 6, torch.arange(1051) >= 300, 100)
    assert (trips.first.tolist(), trips.lengths.tolist()) == (list(range(300, 1000, 100)), [100] * 7)
    assert trips.left_out(torch.arange(1050)).sum(0).tolist() == [0] * 300 + [2] * 750


def test_a_gap_is_told_from_an_edge_among_noisy_columns():
    random, ahead = np.random.default_rng(0), np.tile(np.linspace(-1, 1, 40), 200)
    bump = np.exp(-8 * ahead**2)
    across = np.repeat(random.choice([-1, 1], 200) * random.uniform(1, 2, 200), 40) * bump
    data = stitchrl.Dataset.from_arrays(
        observations=np.column_stack(
            [ahead + random.normal(0, 0.02, 8000), across, random.normal(size=(8000, 4))]
        ),
        actions=random.normal(size=(8000, 1)),
        rewards=ahead,
        terminals=ahead == 1,
    )
    replay = scaled_replay(data)
    coverage, found = Coverage(replay, Trips.of(replay, 5)), {}
    for width in 0, 1.5, 3:
        states = torch.tensor(data.observations[:800])
        states[:, 1] = width * torch.tensor(bump[:800])
        found[width] = coverage.leaving(replay.scaling.observations(states), torch.arange(800) // 40, 20)
    assert found[0].gaps == found[3].beyond == 1
    assert max(*found[1.5], found[3].gaps) <= 0.05


def test_every_column_of_a_wide_log_has_an_edge():
    random = np.random.default_rng(0)
    data = stitchrl.Dataset.from_arrays(
        observations=random.uniform(-1, 1, (2000, 40)),
        actions=random.normal(size=(2000, 1)),
        rewards=random.normal(size=2000),
        terminals=np.arange(2000) % 20 == 19,
    )
    coverage = Coverage(replay := scaled_replay(data), Trips.of(replay, 5))
    beyond = replay.observations[:40].clone().fill_diagonal_(2.5)  # the logged ones end at 1.75
    assert coverage.leaving(beyond, torch.arange(40), 40).beyond == 1


def test_an_actors_memory_is_the_models_history():
    dynamics, replay = tank_model().dynamics, tank_model().env(1).replay
    assert dynamics.layout.lags == Lags(observations=4, actions=4)
    actor = RememberingActor(replay.sizes, RememberingConfig(hidden=4, lags=dynamics.layout.lags))
    seen = []
    actor.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    policy = stitchrl.Policy(
        replay.data.task, replay.scaling, actor, stitchrl.train(replay.data, "bc", steps=1).origin
    )
    agent, data = policy.start(), replay.data
    for row in range(8):
        agent.act_encoded(data.observations[[row]], executed=data.actions[[row - 1]])
    torch.testing.assert_close(torch.cat(seen), dynamics.history(replay, torch.arange(8)).features())
