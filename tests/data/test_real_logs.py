"""Public logs, against the figures that their sources give."""

import pytest

import stitchrl
from stitchrl import StitchError, load


@pytest.mark.parametrize(
    ("name", "episodes", "rows", "mean_return"),
    [
        ("d4rl-samples/hopper-medium-v2.npz", 21, 9013, 1327.4),
        ("d4rl-samples/hopper-expert-v2.npz", 10, 9803, 3550.1),
        ("d4rl-samples/hopper-medium-replay-v2.npz", 50, 8491, 444.9),
        ("d4rl-samples/halfcheetah-medium-v2.npz", 18, 8991, 2432.9),
        ("formats/minari/D4RL/door/human-v2", 25, 6729, 802.8),
        ("formats/d3rlpy/cartpole_v1.1.0.h5", 1582, 99_866, 63.1),
        ("formats/d3rlpy/pendulum_v1.1.0.h5", 500, 99_500, -180.5),
        ("formats/rllib/large.json", 21, 4137, 197),
        ("formats/rllib/parquet", 2, 210, 105),
        ("locomotion/hopper-medium-replay.hdf5", 1116, 151_257, 368.5),
        ("locomotion/walker2d-medium-replay.hdf5", 912, 231_123, 669.0),
        ("locomotion/halfcheetah-medium-replay.hdf5", 101, 101_000, 3681.1),
        ("locomotion/ant-medium-replay.hdf5", 355, 299_762, 755.1),
    ],
)
def test_figures(name, episodes, rows, mean_return, shared):
    audit = stitchrl.inspect(shared / "data" / name)
    assert (audit.episodes, audit.rows, audit.steps) == (episodes, rows, rows)
    assert audit.mean_return == pytest.approx(mean_return, abs=0.05)
    assert {f.kind for f in audit.findings if f.severity != "note"} <= {"possible_time_limits"}


@pytest.mark.parametrize("env", [None, "MountainCar-v0"])
def test_mountain_car(env, shared):
    data = load(shared / "data/mountaincar/dqn-seed0.npz", env=env)
    assert (stitchrl.inspect(data).rows, data.episodes, data.has_final.sum()) == (200_000, 1084, 1083)
    assert data.returns[:-1].mean() == pytest.approx(-184.6, abs=0.05)
    assert (~data.terminated[:-1]).sum() == 697
    assert (data.final_observations[data.terminated, 0] >= 0.5).all()  # at the goal


def test_a_heater_rig(shared):
    reward = '-abs("Temperature 1 (degC)" - "Set Point 1 (degC)")'
    data = load(shared / "data/formats/tclab", actions="Heater*", reward=reward)
    assert (data.episodes, data.observations.shape, data.actions.shape) == (1, (599, 4), (599, 2))
    assert data.rewards[0] == pytest.approx(20.83 - 23)


@pytest.mark.parametrize("name", ["interleaved", "semicolons", "words-for-flags", "repeated-row"])
def test_awkward_logs_that_equal_the_clean_one(name, shared, assert_same):
    assert_same(*(load(shared / "awkward-logs" / f"{stem}.csv") for stem in (name, "clean")))


@pytest.mark.parametrize(
    ("name", "figures", "said"),
    [
        ("clean", (6, 58, 3, "continuous"), ""),
        ("no-flags", (6, 58, 0, "continuous"), "truncated"),
        ("flags-only", (6, 55, 3, "continuous"), "unfinished"),
        ("huge-value", (6, 58, 3, "continuous"), "line 32: 'gap'"),
        ("constant-column", (6, 58, 3, "continuous"), "'lanes'"),
        ("gapped-actions", (6, 58, 3, "discrete"), "--continuous"),
        ("named-actions", (6, 58, 3, "discrete"), ""),
        ("repeated-row", (6, 58, 3, "continuous"), "episode 1, time 2"),
        ("flag-mid-episode", (9, 58, 3, "continuous"), "line 10"),
    ],
)
def test_awkward_logs(name, figures, said, shared):
    audit = stitchrl.inspect(shared / "awkward-logs" / f"{name}.csv")
    assert (audit.episodes, audit.steps, audit.terminated, audit.action_kind) == figures
    assert said in audit.findings[0].message if said else not audit.findings


@pytest.mark.parametrize(
    ("name", "message"), [("empty-cell", "line 18: 'speed'"), ("no-actions", "gap, speed")]
)
def test_awkward_logs_that_are_refused(name, message, shared):
    with pytest.raises(StitchError, match=message):
        load(shared / "awkward-logs" / f"{name}.csv")


def test_robots_of_equal_sizes_are_told_apart(shared):
    samples, cheetah = shared / "data/d4rl-samples", shared / "data/locomotion/halfcheetah-medium-replay.hdf5"
    for logs in ([samples / "hopper-*"], [cheetah, samples / "halfcheetah-*"]):
        assert "different_tasks" not in [finding.kind for finding in load(logs).source.findings]
    with pytest.raises(StitchError, match="two tasks"):
        load([cheetah, cheetah.with_stem("walker2d-medium-replay")])
