"""What methods do at their default settings, but for a small number of updates."""

from dataclasses import replace

import numpy as np
import pytest
from tasks import METHODS, valve_log

import stitchrl
from stitchrl import StitchError
from stitchrl.catalogue import choose, find
from stitchrl.spaces import Environment
from stitchrl.training.outliers import usual_range


def train(data, algo, steps, **settings):
    return stitchrl.train(data, algo, steps=steps, holdout=0, quiet=True, **settings)


def as_kind(kind, numbers):
    labels = (numbers > 0).astype(int)
    return {"continuous": numbers[:, None], "discrete": labels, "mixed": {"size": numbers, "side": labels}}[
        kind
    ]


def investments(kind, least=0.3):
    """The first step's stake costs at once, and pays four times over three steps later. The logger mostly sells."""
    random, time = np.random.default_rng(0), np.tile(np.arange(4), 300)
    numbers = random.uniform(least, 1, 1200) * np.where(random.random(1200) < 0.42, 1, -1)
    stakes = np.repeat(np.sign(numbers[::4]) if kind == "discrete" else numbers[::4], 4)
    return stitchrl.Dataset.from_arrays(
        observations=np.stack([time, stakes * (time > 0)], 1),
        actions=as_kind(kind, numbers),
        rewards=stakes * np.array([-1, 0, 0, 4])[time],
        terminals=time == 3,
    )


def first_stake(policy):
    actions = policy.start().act([[0, 0]])
    return (actions["size"] if isinstance(actions, dict) else actions).item()


# Each method once, in its last kind of action. BC does not plan, and test_stitching.py has TS+BC's task.
PLANNERS = {algo: kind for algo, kind in METHODS if algo not in ("bc", "tsbc")}


@pytest.mark.parametrize(("algo", "kind"), [*PLANNERS.items(), ("cql", "continuous")])
def test_a_reward_that_comes_three_steps_later_is_pursued(algo, kind):
    steps = {"svg": 40, "qedt": 100, "dt": 150, "edt": 200, "qdt": 200}.get(
        algo, 600 if kind == "discrete" else 500
    )
    # These follow a slope, and will not cross the empty ground between the logged modes. So there they must touch.
    local = kind != "discrete" and algo in ("cql", "s4rl", "svg")
    assert first_stake(train(investments(kind, least=0 if local else 0.3), algo, steps)) > 0.3


@pytest.mark.parametrize(("algo", "settings"), [("bc", {}), ("qedt", {"discount": 0.5})])
def test_it_is_not_by_cloning_or_with_a_short_sight(algo, settings):
    assert (
        first_stake(train(investments("continuous"), algo, 100 if algo == "qedt" else 300, **settings)) < -0.3
    )


def forks(actions):
    """One decision, left or right, either of which earns 1."""
    random = np.random.default_rng(0)
    sides = random.choice([-1.0, 1.0], 600)
    return stitchrl.Dataset.from_arrays(
        observations=random.normal(size=(600, 1)),
        actions=actions(sides, random.normal(0, 0.1, 600)),
        rewards=1 + random.normal(0, 0.1, 600),
        terminals=np.ones(600, bool),
    )


# QDT and TS+BC act as DT and BC do. CQL and S4RL copy nothing: their actor looks for the critic's peak.
@pytest.mark.parametrize("algo", ["bc", "iql", "aac", "td3bc", "rebrac", "dt", "edt", "qedt"])
def test_no_method_averages_between_modes(algo):
    data = forks(lambda sides, noise: (sides + noise)[:, None])
    policy = train(data, algo, 100 if algo.endswith("dt") else 300)
    assert (abs(policy.start(600).act(data.observations)) > 0.5).mean() > 0.97


@pytest.mark.parametrize(
    ("algo", "labels"),
    [("bc", False), ("bc", True), ("iql", False), ("iql", True), ("aem", True), ("qdt", True)],
)
def test_columns_that_go_together_stay_together(algo, labels, tmp_path):
    def actions(sides, noise):
        lever = np.where(sides > 0, "up", "down") if labels else sides + noise
        return {"lever": lever, "lamp": np.where(sides > 0, "green", "red")}

    data = forks(actions)
    train(data, algo, 300 if algo in ("bc", "iql") else 5).save(tmp_path)
    agent = stitchrl.load_policy(tmp_path).start(600)
    chosen = agent.act(data.observations, 0, executed=agent.act(data.observations))
    up = chosen["lever"] == "up" if labels else chosen["lever"] > 0
    assert (up == (chosen["lamp"] == "green")).all()


def test_the_critic_takes_a_given_discount():
    def critics(**settings):
        return find("qedt", "continuous").resolve(None, settings).critic_discount

    assert (critics(), critics(discount="0.5"), critics(discount=0.5, critic_discount=0.9)) == (
        0.99,
        0.5,
        0.9,
    )


def test_the_papers_presets_keep_their_one_mode():
    for algo, kind in METHODS:
        if (algorithm := find(algo, kind)).method.paper:
            settings = algorithm.resolve("paper", {}).model_dump()
            assert (settings.get("modes", 1), settings.get("caution", 0)) == (1, 0), algo


def test_the_log_or_the_preset_picks_the_defaults_and_the_simulators_name_does_not():
    def settings(sensors, preset=None):
        data = stitchrl.Dataset.from_arrays(
            observations=np.eye(4, sensors), actions=[0, 1] * 2, rewards=[1] * 4
        )
        data = replace(data, task=data.task.model_copy(update={"environment": Environment(id="parking-v0")}))
        resolved = choose("aem", [data], preset).resolve(preset, {}, [data])
        return resolved.alpha, resolved.discount, resolved.favour_best

    assert settings(4) == (0, 0.99, False)
    assert settings(40) == (1, 0.99, False)
    assert settings(4, "driving") == (1, 0.95, False)
    assert settings(4, "steering") == (12, 0.95, True)


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("edt", {"layers": 10**6}),
        ("edt", {"layers": 200, "width": 10_000}),
        ("edt", {"search_step": 10**30}),
        ("aem", {"members": 10**8}),
        ("aem", {"members": 4000, "hidden": "9000,9000", "independent": True}),
        ("bc", {"steps": 10**12}),
        ("bc", {"hidden": (10**9,)}),
        ("qedt", {"backup_steps": 10**8}),
    ],
)
def test_absurd_sizes_are_refused(algo, settings):
    with pytest.raises(StitchError, match="over the limit of"):
        stitchrl.train(valve_log("discrete"), algo, **settings)


def test_one_stray_cell_sets_neither_the_scale_nor_the_bounds():
    random = np.random.default_rng(0)
    seen, valve = random.uniform(-1, 1, (200, 2)), random.uniform(0, 1, 200)
    seen[7, 0], valve[9] = -99, 255
    data = stitchrl.Dataset.from_arrays(
        observations=seen,
        actions={"cooler": np.where(np.arange(200) == 3, "on", "off"), "valve": valve},
        rewards=valve * 0,
        terminals=np.ones(200, bool),
        allow=["extreme_value"],
    )
    policy = train(data, "bc", 1)
    assert policy.scaling.observation_gain.tolist() == pytest.approx([3**0.5] * 2, rel=0.1)
    assert policy.task.actions.parts[1].space.high == pytest.approx([1], abs=0.05)
    assert policy.task.actions.parts[0] == data.task.actions.parts[0]


def test_a_rare_flag_or_habit_is_no_stray():
    values = np.random.default_rng(0).uniform(0, 0.1, (50_000, 2))
    values[:, 0], values[:20, 1] = np.arange(50_000) == 5, -1
    low, high = usual_range(values)
    assert (low.tolist(), high.tolist()) == (values.min(0).tolist(), values.max(0).tolist())
