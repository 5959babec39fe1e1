import gymnasium
import numpy as np
import pytest

import stitchrl
from stitchrl import Dataset, StitchError
from stitchrl.data.readers.rows import last_rows


def arrays(steps=12, **changes):
    rng = np.random.default_rng(0)
    return {
        "observations": rng.normal(size=(steps, 2)),
        "actions": rng.normal(size=(steps, 1)),
        "rewards": np.ones(steps),
        **changes,
    }


def walks(lengths, seed=0):
    """T + 1 states for each episode, which start far apart."""
    rng = np.random.default_rng(seed)
    return [
        rng.normal(size=(length + 1, 3)).cumsum(axis=0) + rng.normal(scale=50, size=3) for length in lengths
    ]


def kinds(data):
    return [finding.kind for finding in stitchrl.inspect(data).findings]


def test_terminal_and_timeout_together_mean_terminal():
    data = Dataset.from_arrays(**arrays(4, terminals=[0, 1, 0, 0], timeouts=[0, 1, 1, 0]))
    assert data.offsets.tolist() == [0, 2, 3, 4]
    assert data.terminated.tolist() == [True, False, False]


def test_a_lone_done_at_the_common_longest_length_is_a_time_limit():
    flags = last_rows([9, 4, 9, 9, 6])
    assert Dataset.from_arrays(**arrays(37, dones=flags)).terminated.tolist() == [0, 1, 0, 0, 1]
    trusted = Dataset.from_arrays(**arrays(37, terminals=flags))
    assert trusted.terminated.all()
    assert "possible_time_limits" in kinds(trusted)


def test_one_longest_episode_is_no_time_limit_unless_the_environment_says_so():
    log = arrays(230, actions=np.arange(230) % 3, dones=last_rows([30, 200]))
    assert Dataset.from_arrays(**log).terminated.tolist() == [True, True]
    assert Dataset.from_arrays(**log, env="MountainCar-v0").terminated.tolist() == [True, False]


def test_a_log_without_timeouts_is_cut_at_the_limit():
    data = Dataset.from_arrays(**arrays(12, terminals=np.arange(12) == 2), time_limit=4)
    assert data.lengths.tolist() == [3, 4, 4, 1]


def test_one_step_episodes_stay_terminal():
    assert Dataset.from_arrays(**arrays(dones=np.ones(12))).terminated.tolist() == [True] * 12


def test_final_observations_in_the_row_after_the_flag():
    lengths = [20, 31, 26, 40, 22]
    states = walks(lengths)
    observations = np.concatenate([states[0], *(episode[1:] for episode in states[1:])])[:-1]
    log = arrays(sum(lengths), observations=observations, dones=last_rows(lengths))
    data = Dataset.from_arrays(**log)
    assert data.lengths.tolist() == [20, 30, 25, 39, 21]
    assert data.returns.tolist() == lengths
    assert data.has_final.tolist() == [True] * 4 + [False]
    np.testing.assert_allclose(
        data.final_observations[:4], [episode[-1] for episode in states[:4]], rtol=1e-6
    )
    assert stitchrl.inspect(data).rows == sum(lengths)
    as_logged = Dataset.from_arrays(**log, final_rows=False)
    assert as_logged.lengths.tolist() == lengths
    assert "error" not in [finding.severity for finding in stitchrl.inspect(as_logged).findings]


@pytest.mark.parametrize(
    "env_id", ["CartPole-v1", "MountainCar-v0", "Pendulum-v1", "Acrobot-v1", "FrozenLake-v1"]
)
def test_ordinary_logs_are_read_as_they_are_and_pass_the_audit(env_id):
    env = gymnasium.make(env_id, max_episode_steps=40)
    env.action_space.seed(0)
    state, steps = env.reset(seed=0)[0], []
    for _ in range(1000):
        action = env.action_space.sample()
        after, reward, terminal, timeout, _ = env.step(action)
        steps.append((state, action, reward, terminal, timeout))
        state = env.reset()[0] if terminal or timeout else after
    names = ("observations", "actions", "rewards", "terminals", "timeouts")
    data = Dataset.from_arrays(**dict(zip(names, zip(*steps, strict=True), strict=True)), env=env_id)
    assert data.steps == 1000
    assert not {"flags_out_of_step", "unflagged_jump", "repeated_row", "extreme_value"} & set(kinds(data))
    start = np.array([env.reset()[0]])
    assert data.task.observations.encode(start).shape == (1, *data.observations.shape[1:])


def test_shuffled_transitions_become_one_step_episodes():
    (states,) = walks([50])
    order = np.random.default_rng(0).permutation(50)
    data = Dataset.from_arrays(
        **arrays(50, observations=states[order]), next_observations=states[order + 1], terminals=order == 49
    )
    assert not data.sequential
    assert data.terminated.tolist() == (order == 49).tolist()
    np.testing.assert_allclose(data.final_observations, states[order + 1], rtol=1e-6)


@pytest.mark.parametrize(
    ("actions", "options", "kind"),
    [
        ([1, 2, 7] * 40, {}, "discrete"),
        ([-1, 0, 1] * 40, {}, "discrete"),
        ([True, False] * 60, {}, "discrete"),
        (["stop", "go"] * 60, {}, "discrete"),
        ([0.0, 1.0, 2.0] * 40, {}, "continuous"),
        ([-2, -1, 0, 1, 2] * 24, {}, "continuous"),
        (list(range(120)), {}, "continuous"),
        ([0.0] * 60 + [0.5] * 60, {}, "continuous"),
        ([0.0, 1.0, 2.0] * 40, {"env": "MountainCar-v0"}, "discrete"),
        ([0, 1] * 60, {"env": "MountainCarContinuous-v0"}, "continuous"),
        ([0.1, 0.5] * 60, {"discrete": True}, "discrete"),
        ([1, 2, 7] * 40, {"discrete": False}, "continuous"),
    ],
)
def test_the_kind_of_actions(actions, options, kind):
    data = Dataset.from_arrays(**arrays(120, actions=actions), **options)
    assert data.task.actions.kind == kind
    assert data.task.actions.decode(data.actions).ravel().tolist() == actions


def test_masks_follow_the_labels():
    by_number = np.ones((12, 8), dtype=bool)
    by_number[0, 7] = False
    log = arrays(actions=[1, 2, 7] * 4)
    data = Dataset.from_arrays(**log, action_masks=by_number)
    assert data.action_masks[:2].tolist() == [[True, True, False], [True, True, True]]
    assert Dataset.from_arrays(**log, action_masks=data.action_masks).fingerprint == data.fingerprint
    by_number[5, 7] = False
    with pytest.raises(StitchError, match="row 5: the action 7 was taken"):
        Dataset.from_arrays(**log, action_masks=by_number)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": np.ones(11)}, "actions 12, rewards 11"),
        ({"observations": np.ones((11, 2))}, "11 observations for 12"),
        ({"next_observations": np.ones((12, 3))}, "not shaped as"),
        ({"terminals": np.arange(12)}, "row 2: 'terminals' is 2"),
        ({"rewards": np.ones((12, 2))}, "one value for each step"),
        ({"rewards": ["a"] * 12}, "must be numbers"),
        ({"rewards": [1] * 11 + [None]}, "row 11: 'rewards' is empty"),
        ({"observations": np.where(np.eye(12, 2, -3), np.inf, 1)}, r"row 3: 'observations\[0\]'"),
        ({"observations": [[1, 2], [3]] * 6}, "one shape"),
        ({"observations": [], "actions": [], "rewards": []}, "no steps"),
        ({"env": "CartPole-v1"}, "do not all fit"),
        ({"env": "Nowhere-v0"}, "Nowhere"),
        ({"action_masks": np.ones((12, 2))}, "need one column of discrete actions"),
        ({"bad_rows": "dorp"}, "Did you mean 'drop'"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(StitchError, match=message):
        Dataset.from_arrays(**arrays(**changes))


def test_the_users_arrays_are_left_alone():
    log = arrays(terminals=last_rows([5, 7]), timeouts=np.zeros(12, dtype=bool))
    log["rewards"][2] = np.nan
    copies = {name: array.copy() for name, array in log.items()}
    assert Dataset.from_arrays(**log, bad_rows="split").lengths.tolist() == [2, 2, 7]
    np.testing.assert_equal(log, copies)


def test_images_stay_bytes_and_small_grids_are_flattened():
    frames = np.random.default_rng(0).integers(256, size=(12, 32, 32, 3), dtype=np.uint8)
    images = Dataset.from_arrays(**arrays(observations=frames))
    assert images.observations.dtype == np.uint8
    np.testing.assert_array_equal(images.task.observations.encode(frames), frames, strict=True)
    assert stitchrl.inspect(images).observation_shape == (32, 32, 3)
    grids = Dataset.from_arrays(**arrays(observations=frames[:, :7, :7]))
    np.testing.assert_array_equal(
        grids.task.observations.encode(frames[:, :7, :7]), grids.observations, strict=True
    )


def test_rounding_in_next_observations_is_no_boundary():
    (states,) = walks([50])
    data = Dataset.from_arrays(
        **arrays(50, observations=states[:-1]), next_observations=states[1:] * (1 + 1e-6)
    )
    assert (data.sequential, data.episodes) == (True, 1)


def test_pieces_of_a_split_episode_keep_their_final_observations():
    (states,) = walks([12])
    log = arrays(observations=states[:-1], next_observations=states[1:], terminals=last_rows([8, 4]))
    log["rewards"][3] = np.nan
    data = Dataset.from_arrays(**log, bad_rows="split")
    np.testing.assert_allclose(data.final_observations, states[[3, 8, 12]], rtol=1e-6)


def test_an_absurd_final_observation_is_found():
    (states,) = walks([12])
    states[-1, 1] = 1e30
    log = arrays(observations=states[:-1], next_observations=states[1:])
    assert "extreme_value" in kinds(log)
    assert Dataset.from_arrays(**log, bad_rows="split").steps == 11


def test_other_spellings_of_keys(tmp_path):
    log = arrays()
    keys = {"state": log["observations"], "action": log["actions"], "reward": log["rewards"]}
    np.savez(tmp_path / "log.npz", **keys, not_done=1.0 - last_rows([5, 7]), episodes=2)
    data = stitchrl.load(tmp_path / "log.npz")
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([5, 7], [True, True])
