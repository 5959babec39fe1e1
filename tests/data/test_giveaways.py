"""Columns and cells that would mislead training if they were taken as they come."""

import numpy as np
import polars as pl
import pytest

from stitchrl import StitchError, load
from stitchrl.data.audit import audit, extremes

STEP, EPISODE, ROW = pl.col("step"), pl.col("episode"), pl.int_range(pl.len())


@pytest.fixture
def trips():
    """40 episodes of 10 steps. Every other one ends in a terminal."""
    rng, step = np.random.default_rng(0), np.arange(400) % 10
    x, action = rng.normal(size=(40, 10)).cumsum(axis=1).ravel().round(3), rng.integers(3, size=400)
    columns = {"episode": np.arange(400) // 10, "step": step, "x": x, "action": action}
    return pl.DataFrame(
        columns | {"reward": (action - abs(x)).round(3), "terminal": np.arange(400) % 20 == 9}
    )


@pytest.fixture
def visits():
    """The logger takes its favourite of three offers with probability 0.7."""
    rng = np.random.default_rng(0)
    basket = rng.normal(size=1000).round(3)
    action = np.where(rng.random(1000) < 0.55, basket > 0, rng.integers(3, size=1000))
    chance = np.where(action == (basket > 0), 0.7, 0.15)
    return pl.DataFrame(
        {"basket": basket, "action": action, "chance": chance, "reward": rng.integers(2, size=1000)}
    )


def observed(data):
    return [column.name for column in data.task.observations.columns]


@pytest.mark.parametrize(
    "column",
    [
        pl.col("terminal").alias("hit_wall"),
        (EPISODE % 2).alias("survived"),
        pl.format("P-{}", EPISODE).alias("patient"),
        (EPISODE + 100).alias("run"),
        pl.format("ab{}f", ROW * 7919 % 401).alias("ticket"),
        (ROW * 7919 % 401).alias("userId"),
        ROW.alias("Record No."),
        STEP.alias("frame_index"),
        pl.col("terminal").alias("next.success"),
        pl.col("x").shift(-1).fill_null(0).alias("x_after"),
        (-pl.col("reward")).alias("energy_cost"),
        (2 * pl.col("reward")).alias("delta"),
        (pl.col("action") / 4).alias("prob_0"),
        pl.format("Mar {}, 2024 6:00 AM", 1 + ROW * 7 % 28).alias("created"),
        pl.lit(None, pl.Float64).alias("spare"),
        pl.when(ROW == 5).then(pl.lit("valve stuck")).alias("comment"),
    ],
    ids=lambda column: column.meta.output_name(),
)
def test_columns_that_are_left_out_and_named(column, trips, write):
    name = column.meta.output_name()
    table = trips.with_columns(reward=pl.col("action") + pl.col("x") / 99) if name == "delta" else trips
    data = load(write(table.with_columns(column)))
    assert (observed(data), data.source.columns[name]) == (["x"], "not used")
    assert any(name in finding.message for finding in data.source.findings)


@pytest.mark.parametrize(
    "column",
    [
        pl.col("action").shift(fill_value=0).alias("last_mode"),
        pl.col("x").shift(fill_value=0).alias("prev_x"),
        (pl.col("x").abs() * 30).round().alias("heat_index"),
        (EPISODE * 7 % 50 + 30).alias("age"),
        (EPISODE % 3).alias("machine_id"),
        (STEP + 1).alias("day"),
        (0.5 + pl.col("x").sin() / 4).alias("rain_probability"),
        (pl.col("x") * 2).alias("next_pipe"),
    ],
    ids=lambda column: column.meta.output_name(),
)
def test_state_stays(column, trips):
    data = load(trips.with_columns(column))
    assert observed(data) == ["x", column.meta.output_name()]
    assert "gives_away" not in {finding.kind for finding in audit.findings(data)}


@pytest.mark.parametrize(
    "column",
    [
        pl.format("code {}", "action").alias("c"),
        pl.col("x").shift(-1).fill_null(0).alias("c"),
        (EPISODE % 2).alias("c"),
    ],
)
def test_what_cannot_be_told_is_refused(column, trips):
    table = trips.with_columns(column, reward=(STEP == 9) * (EPISODE % 2))
    with pytest.raises(StitchError, match=r"'c'.*--observations"):
        audit.check(load(table))
    audit.check(load(table, observations="x,c"))


def test_the_rewards_own_column(trips):
    table = trips.rename({"reward": "cost"}).with_columns(kwh=pl.col("action") * 2.5 + ROW * 7 % 5)
    assert observed(load(table.drop("kwh"), reward="-cost")) == ["x"]
    assert observed(load(table.drop("cost"), reward="-abs(x) - 0.1 * kwh")) == ["x"]
    assert observed(load(table.drop("cost"), reward="-x")) == ["x", "kwh"]


@pytest.mark.parametrize("name", ["propensity_score", "pscore", "propensity"])
def test_one_decision_logs_with_propensities(name, visits):
    table = visits.rename({"chance": name})
    for source in (table, table.with_columns(terminal=1), table.with_columns(timestamp=ROW % 7)):
        data = load(source)
        assert (observed(data), data.terminated.sum(), data.continuing) == (["basket"], 1000, False)
        np.testing.assert_allclose(data.action_probs, visits["chance"], rtol=1e-6)
    assert load(table, one_step=False).episodes == 1


def test_one_decision_logs_without(visits):
    table = visits.drop("chance")
    assert load(table.with_columns(visit=ROW), episode="visit").terminated.all()
    assert "--one-step" in load(table).source.findings[0].message
    assert load(table, one_step=True).terminated.sum() == 1000


def test_a_probability_under_another_name(visits):
    with pytest.raises(StitchError, match="'chance' behaves as the probability"):
        audit.check(load(visits, one_step=True))
    assert observed(load(visits.rename({"chance": "p"}), one_step=True)) == ["basket"]


def test_a_robots_table(trips):
    table = trips.select(
        pl.concat_list("x", -pl.col("x")).alias("observation.state"),
        "action",
        pl.col("reward").alias("next.reward"),
        pl.col("terminal").alias("next.done"),
        pl.col("terminal").alias("next.success"),
        timestamp=STEP / 30,
        frame_index=STEP,
        episode_index=EPISODE,
        index=ROW,
    )
    data = load(table)
    assert (observed(data), data.episodes, data.steps) == (["observation.state"], 40, 400)


def absurd(column, role):
    found = extremes.find(np.asarray(column, np.float32), ["c"], role, np.arange(len(column)) % 100 == 99)
    return [row for one in found if one.absurd for row in one.rows.tolist()]


@pytest.mark.parametrize("role", ["observations", "actions"])
@pytest.mark.parametrize("rows", [60, 30_000])
@pytest.mark.parametrize(
    ("low", "high", "cell"),
    [
        (-1, 1, 255),
        (70, 80, -99),
        (0, 100, -999),
        (0, 100, 255),
        (0, 900, 9999),
        (1e-4, 2e-4, 1),
        (1010, 1011, 0),
    ],
)
def test_one_cell_never_sets_the_scale(role, rows, low, high, cell):
    column = np.random.default_rng(0).uniform(low, high, rows)
    column[31] = cell
    assert absurd(column, role) == [31]


def test_sentinels_that_last_or_stand_among_codes():
    column = np.random.default_rng(0).uniform(20, 60, 1000)
    column[100:400] = -99
    assert absurd(column, "observations") == list(range(100, 400))
    assert absurd([0, 1, 2] * 30 + [255], "actions") == [90]


@pytest.mark.parametrize("cell", [255, -99])
def test_a_sentinel_among_the_actions_codes(cell, trips):
    trips[31, "action"] = cell
    with pytest.raises(StitchError, match=f"row 31: 'action' is {cell}"):
        audit.check(load(trips))
    assert load(trips, bad_rows="split").task.actions.labels == (0, 1, 2)


def test_a_reward_of_minus_999_is_meant_only_at_an_ending():
    column = np.random.default_rng(0).normal(size=1000)
    column[[99, 150]] = -999
    assert absurd(column, "rewards") == [150]


@pytest.mark.parametrize("role", ["observations", "actions", "rewards"])
def test_tails_and_modes_are_no_outliers(role):
    rng = np.random.default_rng(0)
    running = rng.normal(100, 1, 5000)
    for column in [
        *rng.lognormal(0, 1.5, (20, 5000)),
        np.where(np.arange(5000) // 100 == 7, 0, running),  # a shutdown
        np.where(rng.random(5000) < 0.01, running, 0),  # contact forces
        np.where(np.arange(5000) % 500 == 7, 900, running)
        if role == "observations"
        else running,  # price spikes
        rng.integers(256, size=5000),
        rng.integers(100, size=5000),
        rng.choice([0, 100, 255], 5000),
    ]:
        assert absurd(column, role) == []


def test_returns_that_are_all_the_same(trips):
    found = audit.findings(load(trips.with_columns(reward=-1)))
    assert "constant_return" in {finding.kind for finding in found}
