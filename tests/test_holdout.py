"""Keeping episodes out of training, and knowing the others again."""

from dataclasses import replace

import numpy as np
import pytest
from tasks import same_weights

import stitchrl
from stitchrl import StitchError
from stitchrl.data.pieces import pieces
from stitchrl.runs.holdout import default_share, hold_out
from stitchrl.runs.marks import marked_steps, marks_of


def log(lengths, seed=0, states=None, ended=True):
    random, steps = np.random.default_rng(seed), sum(lengths)
    return stitchrl.Dataset.from_arrays(
        observations=random.integers(states, size=(steps, 1)) if states else random.normal(size=(steps, 2)),
        actions=np.arange(steps) % 2,
        rewards=random.normal(size=steps),
        **{"terminals" if ended else "timeouts": np.isin(np.arange(1, steps + 1), np.cumsum(lengths))},
    )


def seen(marks, data):
    return marked_steps(marks, data, data.observations)


@pytest.mark.parametrize(
    ("lengths", "change", "share"),
    [
        ([5] * 100, {}, 0.2),
        ([5] * 40, {}, 0.25),
        ([5] * 29, {}, 0),
        ([1000] * 18, {}, 0),
        ([3000] * 2, {}, 0.2),
        ([1000] * 9, {}, 0),
        ([3000], {"continuing": True}, 0.2),
        ([2000], {"continuing": True}, 0),
        ([1] * 100, {"sequential": False}, 0),
    ],
)
def test_only_a_log_that_can_give_a_verdict_is_held_out_from(lengths, change, share):
    assert default_share(replace(log(lengths, ended=False), **change)) == share


def test_held_out_episodes_are_not_trained_on():
    data = log([3] * 100)
    held, plain, default = (
        stitchrl.train(own, "bc", steps=5, hidden=4, quiet=True, holdout=share)
        for own, share in [(data, 0.2), (data.split(0.8)[0], 0), (data, None)]
    )
    assert same_weights(held, plain)
    assert same_weights(held, default)
    assert default.origin.logged_return == pytest.approx(data.returns.mean())
    with pytest.raises(StitchError, match="holdout is a share"):
        stitchrl.train(data, "bc", holdout=20)


def test_an_unbroken_record_keeps_back_its_end():
    data = replace(log([300, 700], ended=False), continuing=True)
    training, trained = hold_out(data, 0.2)
    assert (training.lengths.tolist(), trained.tolist()) == ([300, 500], [True] * 800 + [False] * 200)
    np.testing.assert_array_equal(training.final_observations[-1], data.observations[800])


@pytest.mark.parametrize("seed", range(5))
def test_pieces_hold_the_steps_asked_for(seed):
    random = np.random.default_rng(seed)
    data = log(random.integers(1, 20, 10), seed)
    starts, ends = np.sort(random.choice(data.steps + 1, 6, replace=False)).reshape(3, 2).T
    kept, cut = np.concatenate([*map(np.arange, starts, ends, strict=True)]), pieces(data, starts, ends)
    np.testing.assert_array_equal(cut.observations, data.observations[kept])
    after = kept[cut.offsets[1:] - 1] + 1
    assert set(after) == set(ends) | (set(data.offsets) & set(kept + 1))
    np.testing.assert_array_equal(cut.terminated, np.isin(after, data.offsets))


@pytest.mark.parametrize("seed", range(5))
def test_episodes_are_known_in_a_log_that_has_grown_been_reordered_and_rewarded_anew(seed):
    random = np.random.default_rng(seed)
    data, more = log(random.integers(1, 200, 40), seed), log([50] * 9, seed + 100)
    marks = marks_of(data, trained := hold_out(data, 0.3)[1])
    order = random.permutation(40)
    later = stitchrl.Dataset.join([more, replace(data, rewards=-data.rewards).filter(order)])
    expected = np.repeat(trained[data.offsets[order]], data.lengths[order])
    np.testing.assert_array_equal(seen(marks, later), np.append(np.zeros(450, bool), expected))


def test_a_record_is_known_when_it_is_cut_in_another_way():
    data = replace(log([2000], ended=False), continuing=True)
    marks = marks_of(data, hold_out(data, 0.2)[1])
    found = seen(marks, pieces(data, np.array([0]), np.array([1900])))
    assert (found[:1600].all(), found[1600:].any()) == (True, False)


def test_episodes_that_repeat_by_chance_count_only_in_the_log_that_was_trained_on():
    data = log([1] * 1000, states=4)
    marks = marks_of(data, trained := hold_out(data, 0.2)[1])
    np.testing.assert_array_equal(
        seen(marks, stitchrl.Dataset.join([data, log([1] * 50, 1, 4)]))[:1000], trained
    )
    assert not seen(marks, log([1] * 500, 2, 4)).any()


def test_stored_marks_keep_their_meaning():
    data = stitchrl.Dataset.from_arrays(
        observations=[[0.0], [1.5], [-2.0]], actions=["a", "b", "a"], rewards=[0, 1, 2], terminals=[0, 1, 1]
    )
    assert marks_of(data, np.ones(3, bool)) == "YeNozA5u1mghMg=="
