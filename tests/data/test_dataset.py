from dataclasses import replace

import h5py
import minari
import numpy as np
import polars as pl
import pytest

from stitchrl import Dataset, StitchError, load
from stitchrl.data.audit import audit
from stitchrl.data.storage import saved
from stitchrl.spaces import Environment


@pytest.fixture
def named(drives):
    """Named actions, a category, masks and probabilities."""
    extra = {
        "action": ["hold", "brake"] * 29,
        "road": ["wet", "dry"] * 29,
        "action_mask": [[0, 1], [1, 1]] * 29,
        "action_prob": [1.0, 0.5] * 29,
    }
    return load(drives.with_columns(pl.Series(name, values) for name, values in extra.items()))


def test_saving_keeps_everything(named, drives, tmp_path, assert_same):
    gapped = load(drives.with_columns(action=pl.Series([7, 2] * 29), action_mask=[1, 1]))
    frames = np.random.default_rng(0).integers(256, size=(6, 32, 32), dtype=np.uint8)
    images = Dataset.from_arrays(
        observations=frames[:5], next_observations=frames[:0:-1], actions=[-1] * 5, rewards=[1] * 5
    )
    recipe = replace(load(drives), recipe={"seed": 3}, earlier_rewards=np.full(6, 0.1, np.float32))
    for index, data in enumerate([named, gapped, images, recipe]):
        data.save(tmp_path / f"log {index}")
        again = load(tmp_path / f"log {index}")
        assert_same(again, data)
        assert (again.task, again.recipe) == (data.task, data.recipe)
        assert len(list(minari.MinariDataset(tmp_path / f"log {index}" / "data"))) == data.episodes


def test_minari_opens_what_was_saved(drives, tmp_path, monkeypatch):
    data = load(drives.with_columns(action=pl.Series([2, 0] * 29)), env="MountainCar-v0")
    data.save(tmp_path / "drives" / "first-v1")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    theirs = minari.load_dataset("drives/first-v1")
    assert (theirs.total_steps, theirs.recover_environment().spec.id) == (58, "MountainCar-v0")
    for index, episode in enumerate(theirs):
        ours = data.episode(index)
        np.testing.assert_array_equal(episode.observations[:-1], ours.observations)
        np.testing.assert_array_equal(episode.actions, ours.actions)
        np.testing.assert_array_equal(episode.rewards, ours.rewards)
        assert (episode.terminations[-1], episode.truncations[-1]) == (ours.terminated, not ours.terminated)


def test_saving_destroys_nothing(named, drives, write, tmp_path, assert_same, monkeypatch):
    precious = write("precious", "folder/notes.txt")
    for path in (precious, precious.parent):
        with pytest.raises(StitchError, match="not a dataset that stitchrl saved"):
            named.save(path, overwrite=True)
    assert precious.read_text() == "precious"

    named.save(tmp_path / "log")
    with pytest.raises(StitchError, match="overwrite=True"):
        load(drives).save(tmp_path / "log")
    with monkeypatch.context() as patch:
        patch.setattr(saved, "_metadata", lambda *_: 1 / 0)
        for name in ("log", "new"):
            with pytest.raises(ZeroDivisionError):
                load(drives).save(tmp_path / name, overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder", "log"]
    assert_same(load(tmp_path / "log"), named)

    # A kill between the two renames leaves the new episodes beside the old metadata.
    metadata = tmp_path / "log" / "data" / "metadata.json"
    old, fewer = metadata.read_bytes(), load(drives[:20])
    fewer.save(tmp_path / "log", overwrite=True)
    metadata.write_bytes(old)
    assert_same(load(tmp_path / "log"), fewer)


def test_a_saved_file_is_not_trusted(named, tmp_path):
    task = named.task.model_copy(update={"environment": Environment(id="planted:Road-v0")})
    replace(named, task=task).save(tmp_path)
    assert load(tmp_path).task.environment.id == "Road-v0"
    with h5py.File(tmp_path / "data" / "main_data.hdf5", "a") as file:
        file["episode_1/actions"][0] = 9
    with pytest.raises(StitchError, match="damaged"):
        load(tmp_path)
    with h5py.File(tmp_path / "data" / "main_data.hdf5", "a") as file:
        file.attrs["stitchrl"] = '{"format_version": 99}'
    with pytest.raises(StitchError, match="newer stitchrl"):
        load(tmp_path)


def test_faults_survive_saving_and_splitting(drives, tmp_path):
    drives[3, "terminal"] = 1
    load(drives).save(tmp_path)
    for data in (load(tmp_path), load(drives).split()[0]):
        with pytest.raises(StitchError, match="flags disagree"):
            audit.check(data)
    audit.check(load(tmp_path, allow="flag_mid_episode"))


def test_the_fingerprint_follows_the_content(drives):
    assert load(drives.rename({"gap": "distance"})).fingerprint == load(drives).fingerprint
    changed = [drives.with_columns(pl.col(name) * 0) for name in ("gap", "action", "reward", "terminal")]
    assert len({load(table).fingerprint for table in [drives, *changed]}) == 5


def test_filtering(drives, assert_same):
    data, expected = load(drives), load(drives.filter(pl.col("episode") % 2 == 0))
    for keep in (data.terminated, [0, 2, 4], lambda episode: episode.terminated):
        assert_same(data.filter(keep), expected)
        assert data.filter(keep).task == expected.task
    for keep, message in [(data.returns > 1e9, "no episodes"), ([True], "6 episodes")]:
        with pytest.raises(StitchError, match=message):
            data.filter(keep)


def test_splitting_is_seeded_and_keeps_the_task(named):
    train, held_out = named.split(0.7, seed=1)
    assert (train.episodes, held_out.episodes) == (4, 2)
    assert train.task == held_out.task == named.task
    assert (
        train.fingerprint
        == named.split(0.7, seed=1)[0].fingerprint
        != named.split(0.7, seed=2)[0].fingerprint
    )


def test_joining_unites_labels_and_categories(drives, assert_same):
    early = pl.col("episode") < 2
    table = drives.with_columns(
        action=pl.when(early).then(pl.lit("hold")).otherwise(pl.lit("brake")),
        road=pl.when(early).then(pl.lit("wet")).otherwise(pl.lit("dry")),
    )
    parts = [table.filter(early), table.filter(~early).select(reversed(table.columns)).rename({"gap": "Gap"})]
    joined = Dataset.join([load(part) for part in parts])
    assert_same(joined, load(table))
    assert joined.task == load(table).task


def test_logs_of_different_tasks_are_not_joined(drives, named):
    data = load(drives, env="MountainCarContinuous-v0")
    for other in (
        named,
        load(drives.drop("gap")),
        load(drives, discrete=True),
        load(drives, env="Pendulum-v1"),
    ):
        with pytest.raises(StitchError, match="cannot be joined"):
            load([data, other])
    assert load(data) is data
