import numpy as np
import pandas as pd
import polars as pl
import pytest

from stitchrl import StitchError
from stitchrl.spaces import Column, ContinuousActions, DiscreteActions, Observations, Task

ROAD = Observations(shape=(3,), columns=(Column(name="gap"), Column(name="road", categories=("dry", "wet"))))
PLAIN = Observations(shape=(2,), columns=(Column(name="gap"), Column(name="speed")))
NAMED = {"road": ["wet", "dry"], "other": [0, 0], "Gap": [30, 40]}


@pytest.mark.parametrize(
    "batch",
    [
        NAMED,
        pd.DataFrame(NAMED),
        pl.DataFrame(NAMED),
        pl.DataFrame(NAMED).to_dicts(),
        [[30, "wet"], [40, "dry"]],
        np.array([[30, 0, 1], [40, 1, 0]]),
    ],
)
def test_every_form_of_a_batch_encodes_alike(batch):
    np.testing.assert_array_equal(ROAD.encode(batch), np.float32([[30, 0, 1], [40, 1, 0]]), strict=True)


def test_one_named_observation_is_a_batch_of_one():
    assert PLAIN.encode({"speed": 2, "gap": 1}).tolist() == PLAIN.encode([[1, 2]]).tolist() == [[1, 2]]
    assert PLAIN.encode(pd.Series({"speed": 2, "gap": 1})).tolist() == [[1, 2]]


def test_nested_dicts_and_tuples():
    nested = Observations(shape=(3,), columns=(Column(name="goal/at", shape=(2,)), Column(name="fuel")))
    assert nested.encode({"fuel": np.array([3]), "goal": {"at": np.array([[1, 2]])}}).tolist() == [[1, 2, 3]]
    pair = Observations(shape=(3,), columns=(Column(name="0", categories=(0, 1)), Column(name="1")))
    assert pair.encode((np.array([1, 0]), np.array([5, 6]))).tolist() == [[0, 1, 5], [1, 0, 6]]


@pytest.mark.parametrize(
    ("space", "batch", "message"),
    [
        (ROAD, {"gap": [1]}, "'road' is missing"),
        (ROAD, {"gap": [1], "road": ["icy"]}, "'icy'.*dry, wet"),
        (ROAD, {"gap": [None], "road": ["dry"]}, "NaN or infinite in 'gap'"),
        (ROAD, {"gap": [1, 2], "road": ["dry"]}, "one length"),
        (ROAD, {"gap": ["far"], "road": ["dry"]}, "numbers"),
        (PLAIN, np.ones((1, 3)), r"\(batch, 2\).*gap, speed"),
        (PLAIN, np.array([[1, np.inf]]), "'speed'"),
        (Observations(shape=(2,)), np.ones(2), r"\(batch, 2\), not \(2,\)"),
        (Observations(shape=(2,)), {"gap": 1}, "numbers"),
        (Observations(shape=(2, 2), dtype="uint8"), np.full((1, 2, 2), 0.5), "0 to 255"),
        (DiscreteActions(labels=(1, 2, 7)), [3], "1, 2, 7"),
        (DiscreteActions(labels=(1, 2, 7)), [np.nan], "nan"),
        (DiscreteActions(labels=("go", "stop")), ["goo"], "Did you mean 'go'"),
        (ContinuousActions(low=(0, 0), high=(1, 1)), np.ones((2, 3)), r"\(batch, 2\)"),
        (ContinuousActions(low=(0,), high=(1,)), [np.nan], "NaN"),
    ],
)
def test_a_wrong_batch_is_an_error(space, batch, message):
    with pytest.raises(StitchError, match=message):
        space.encode(batch)


@pytest.mark.parametrize("labels", [(1, 2, 7), (0.1, 0.5), ("1", "brake")])
def test_labels_survive_json_and_encoding(labels):
    task = Task(observations=ROAD, actions=DiscreteActions(labels=labels))
    again = Task.model_validate_json(task.model_dump_json())
    assert again == task
    assert again.actions.decode(again.actions.encode(labels[::-1])).tolist() == list(labels[::-1])


def test_named_continuous_actions():
    space = ContinuousActions(low=(0, 0), high=(1, 1), columns=("steer", "accel"))
    assert space.encode({"accel": [1], "steer": [0.5]}).tolist() == [[0.5, 1]]
