"""Whatever the episodes, every format gives them back."""

import base64
import json
import pickle
from dataclasses import dataclass

import gymnasium
import h5py
import lz4.frame
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from stitchrl import Dataset, load


@dataclass
class Trip:
    states: np.ndarray  # [T + 1, 3]
    actions: np.ndarray
    rewards: np.ndarray
    terminals: np.ndarray
    timeouts: np.ndarray

    @property
    def arrays(self):
        steps = {name: getattr(self, name) for name in ("actions", "rewards", "terminals", "timeouts")}
        return {"observations": self.states[:-1], "next_observations": self.states[1:], **steps}


@st.composite
def logs(draw):
    rng, trips = np.random.default_rng(draw(st.integers(0, 1000))), []
    for length, terminated in draw(
        st.lists(st.tuples(st.integers(1, 7), st.booleans()), min_size=1, max_size=12)
    ):
        last = np.arange(length) == length - 1
        states, actions, rewards = (
            rng.standard_normal(shape, dtype=np.float32) for shape in [(length + 1, 3), (length, 2), length]
        )
        trips.append(Trip(states, actions, rewards, last & terminated, last & (not terminated)))
    return trips


def flat(trips, without=()):
    return {
        name: np.concatenate([t.arrays[name] for t in trips])
        for name in trips[0].arrays
        if name not in without
    }


def table(trips):
    frames = [
        pl.DataFrame(t.arrays).with_row_index("t").with_columns(episode=index)
        for index, t in enumerate(trips)
    ]
    return pl.concat(frames)


def from_arrays(trips, _):
    return Dataset.from_arrays(**flat(trips, ["next_observations"]))


def one_more_observation(trips, _):
    states = np.concatenate([trip.states for trip in trips])
    return Dataset.from_arrays(observations=states, **flat(trips, ["observations", "next_observations"]))


def npz(trips, path):
    with path.open("wb") as file:
        np.savez(file, **flat(trips))
    return path


def d4rl(trips, path):
    with h5py.File(path, "w") as file:
        file.update(flat(trips, ["next_observations"]) | {"metadata/algorithm": "SAC"})
    return path


def d3rlpy_1(trips, path):
    arrays = flat(trips, ["next_observations"])
    with h5py.File(path, "w") as file:
        file.update(episode_terminals=1.0 * (arrays.pop("timeouts") | arrays["terminals"]), **arrays)
    return path


def d3rlpy_2(trips, path):
    with h5py.File(path, "w") as file:
        file.update(version="2.1", num_episodes=len(trips), columns=["observations", "actions", "rewards"])
        for i, trip in enumerate(trips):
            file[f"observations_{i}_0"], file[f"observations_{i}_1"] = np.split(trip.states[:-1], [1], axis=1)
            file[f"actions_{i}"], file[f"rewards_{i}"] = trip.actions, trip.rewards[:, None]
            file[f"terminated_{i}"] = trip.terminals[-1]
    return path


def decision_transformer(trips, path):
    episodes = [flat([trip], ["timeouts"]) for trip in trips]
    path.write_bytes(pickle.dumps(episodes, protocol=2 + len(trips) % 4))
    return path


def minari_writer(data_format):
    def write(trips, path):
        path.mkdir()
        spaces = [gymnasium.spaces.Box(-9, 9, (size,)) for size in (3, 2)]
        MinariStorage.new(path / "data", *spaces, data_format=data_format).update_episodes(
            EpisodeBuffer(
                observations=t.states,
                actions=t.actions,
                rewards=t.rewards,
                terminations=t.terminals,
                truncations=t.timeouts,
            )
            for t in trips
        )
        return path

    return pytest.param(write, True, id=f"minari-{data_format}")


def pack(array):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(array))).decode()


RLLIB = {
    "episode": "eps_id",
    "observations": "obs",
    "next_observations": "new_obs",
    "terminals": "terminateds",
    "timeouts": "truncateds",
}


def rllib_json(trips, path):
    with path.open("w") as file:
        for rows in table(trips).rename(RLLIB).iter_slices(5):  # a line is not an episode
            packed = {name: pack(rows[name].to_numpy()) for name in ("obs", "new_obs")}
            print(json.dumps({"type": "SampleBatch", **rows.to_dict(as_series=False), **packed}), file=file)
    return path


def rllib_parquet(trips, path):
    path.mkdir()
    for index, rows in enumerate(table(trips).rename(RLLIB).drop("t").iter_slices(9)):
        packed = [pl.Series(name, map(pack, rows[name].to_numpy())) for name in ("obs", "new_obs")]
        rows.with_columns(*packed, agent_id=None, module_id=None).write_parquet(path / f"run-{index}.parquet")
    return path


def interleaved_csv(trips, path):
    rows = table(trips).sort("t", "episode")
    for name, dtype in rows.schema.items():
        if dtype == pl.Array:
            numbered = {f"{name}_{i}": pl.col(name).arr.get(i) for i in range(dtype.size)}
            rows = rows.with_columns(**numbered).drop(name)
    rows.write_csv(path)
    return path


def json_lines(trips, path):
    table(trips).drop("episode", "t", "next_observations").write_ndjson(path)
    return path


def saved(trips, path):
    Dataset.from_arrays(**flat(trips)).save(path)
    return path


def joined(trips, _):
    return [Dataset.from_arrays(**trip.arrays) for trip in trips]


WITHOUT_FINALS = [from_arrays, d4rl, d3rlpy_1, d3rlpy_2, json_lines]
WITH_FINALS = [
    one_more_observation,
    npz,
    decision_transformer,
    rllib_json,
    rllib_parquet,
    interleaved_csv,
    saved,
    joined,
]


@pytest.mark.parametrize(
    ("write", "has_finals"),
    [
        *((write, write in WITH_FINALS) for write in WITHOUT_FINALS + WITH_FINALS),
        *map(minari_writer, ["hdf5", "arrow", "parquet"]),
    ],
)
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(trips=logs())
def test_episodes_come_back(write, has_finals, trips, tmp_path_factory):
    data = load(write(trips, tmp_path_factory.mktemp("boundaries") / "log"))
    assert data.sequential
    assert data.lengths.tolist() == [len(trip.rewards) for trip in trips]
    assert data.terminated.tolist() == [trip.terminals[-1] for trip in trips]
    assert data.has_final.tolist() == [has_finals] * len(trips)
    np.testing.assert_array_equal(data.final_observations, [trip.states[-1] * has_finals for trip in trips])
    for name in ("observations", "actions", "rewards"):
        np.testing.assert_array_equal(getattr(data, name), flat(trips)[name], strict=True)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(trips=logs(), seed=st.integers(0, 1000), bad_rows=st.sampled_from(["drop", "split"]))
def test_no_episode_spans_a_bad_row(trips, seed, bad_rows):
    arrays = flat(trips + trips[:1], ["next_observations"])
    steps = len(arrays["rewards"])
    arrays["rewards"] = np.arange(steps, dtype=float)  # each row's own number
    bad = (np.random.default_rng(seed).random(steps) < 0.2) & (np.arange(steps) >= len(trips[0].rewards))
    arrays["observations"][bad, 1] = np.nan
    data, ends = Dataset.from_arrays(**arrays, bad_rows=bad_rows), arrays["terminals"] | arrays["timeouts"]
    assert data.steps + sum(data.source.other_rows.values()) == steps
    for episode in map(data.episode, range(data.episodes)):
        rows = episode.rewards.astype(int)
        assert (np.diff(rows) == 1).all()
        assert not bad[rows].any() and not ends[rows[:-1]].any()
        assert episode.terminated == arrays["terminals"][rows[-1]]
    assert bad_rows == "drop" or data.steps == (~bad).sum()


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(trips=logs().filter(lambda trips: len(trips) > 1), fraction=st.floats(0.01, 0.99))
def test_a_split_keeps_episodes_whole(trips, fraction):
    parts = Dataset.from_arrays(**flat(trips)).split(fraction)
    found = [
        (part.episode(i).rewards.tolist(), part.final_observations[i].tolist(), part.terminated[i])
        for part in parts
        for i in range(part.episodes)
    ]
    assert sorted(found) == sorted(
        (t.rewards.tolist(), t.states[-1].tolist(), t.terminals[-1]) for t in trips
    )
