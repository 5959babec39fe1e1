import numpy as np
import polars as pl
import pytest

from stitchrl import StitchError, load
from stitchrl.data.tables.step_reward import StepReward

TABLE = pl.DataFrame(
    {"Temp": [80, 81, 83], "Temp Error": [0, 1, 3], "cost": [1.0, 2.0, 4.0], "action": ["a", "b", "a"]}
)


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        ("-cost", [-1, -2, -4]),
        ("- COST", [-1, -2, -4]),
        ("temp-cost", [79, 79, 79]),
        ("temp-error", [0, 1, 3]),
        ('-2 * "Temp Error"', [0, -2, -6]),
        ("Temp / 2", [40, 40.5, 41.5]),
        ("CASE action WHEN 'a' THEN 1 ELSE 0 END", [1, 0, 1]),
        ("0", [0, 0, 0]),
        (0, [0, 0, 0]),
    ],
)
def test_expressions(reward, expected, write):
    assert load(write(TABLE), reward=reward, observations="Temp").rewards.tolist() == expected


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("-2 * Temp Error", 'double quotes around the name: "Temp Error"'),
        ("Temp -- cost", "cannot stand there"),
        ("+".join(["cost"] * 2000), "too long"),
        ("(" * 50 + "cost" + ")" * 50, "too long"),
    ],
    ids=lambda text: text[:20],
)
def test_mistakes(reward, message):
    with pytest.raises(StitchError, match=message):
        load(TABLE, reward=reward)


@pytest.mark.parametrize("form", ["cost IN (SELECT x FROM read_csv('{}'))", "(FROM read_csv('{}'))"])
def test_an_expression_opens_no_file(form, write):
    with pytest.raises(StitchError, match="not hold a query"):
        load(TABLE, reward=form.format(write("x\n1\n", "other.csv")))


def test_the_reward_of_steps_that_are_not_in_the_log():
    table = TABLE.with_columns(next_temp=pl.Series([81, 83, 84]))
    reward = StepReward(
        load(table, observations="Temp", reward="next_temp - temp - CAST(action = 'b' AS INT)")
    )
    assert (reward.observations, reward.next_observations, reward.actions) == (["Temp"], ["Temp"], ["action"])
    values = reward({"Temp": np.ones(2)}, {"action": np.array(["a", "b"])}, {"Temp": np.full(2, 4.0)})
    assert values.tolist() == [3, 2]
    assert StepReward(load(table, observations="Temp", reward="temp - cost")).others == ["cost"]
    assert StepReward(load(table, observations="Temp", reward="temp - avg(temp)")).others


def test_a_name_with_a_dot_needs_quotes():
    with pytest.raises(StitchError, match=r'double quotes around the name: "next.gain"'):
        load(TABLE.rename({"cost": "next.gain"}), reward="2 * next.gain")
