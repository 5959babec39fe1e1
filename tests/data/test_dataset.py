import os
import subprocess
import sys
from dataclasses import replace

import h5py
import minari
import numpy as np
import polars as pl
import pytest

from stitchrl import Dataset, StitchError, load
from stitchrl.data.audit import audit
from stitchrl.data.storage import saved
from stitchrl.errors import DifferentTasks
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
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    minari.namespace.create_namespace("fleet", "Our cars")
    data.save(tmp_path / "fleet" / "drives" / "first-v1")
    assert list(minari.list_local_datasets()) == ["fleet/drives/first-v1"]
    assert minari.namespace.list_local_namespaces() == ["fleet", "fleet/drives"]
    assert minari.namespace.get_namespace_metadata("fleet") == {"description": "Our cars"}
    theirs = minari.load_dataset("fleet/drives/first-v1")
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


def test_overwriting_spares_what_others_put_into_a_dataset(named, tmp_path):
    named.save(tmp_path)
    (metadata := tmp_path / "data" / "metadata.json").write_text('{"sensor": "calibrated in May"}')
    with pytest.raises(StitchError, match=r"metadata\.json exists and is not"):
        named.save(tmp_path, overwrite=True)
    assert "May" in metadata.read_text()


SAVES = """
import os, resource, sys, numpy as np, stitchrl
from pathlib import Path
from stitchrl.data import frame_store
from stitchrl.data.storage import frame_files, saved
data = stitchrl.Dataset.from_arrays(
    observations=np.ones((900, 16, 16), "u1"), actions=[0] * 900, rewards=[0] * 900, terminals=[0, 0, 1] * 300
)
saves = {"log": lambda path: data.save(path, overwrite=True), "frames": lambda path: frame_store.write(path, [data])}
data.filter([0]).save("old")
for limit in (100, 5000, 100_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
    for name, save in [*saves.items(), ("old", saves["log"])]:
        try:
            save(Path(name))
        except stitchrl.StitchError as error:
            print(error)
resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
print(os.listdir(), stitchrl.load("old").steps, flush=True)
for name, save in saves.items():
    if not os.fork():
        saved._metadata = frame_files.FrameStoreHeader = lambda *_, **__: os.kill(os.getpid(), 9)
        save(Path(name))
    os.wait()
    print(len(list(Path().glob(".*.partial"))), flush=True)
    save(Path(name))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files, and forks")
def test_a_full_disk_or_a_kill_leaves_nothing_behind(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, "-c", SAVES],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    lines = result.stdout.splitlines()
    assert result.returncode == 0, result.stderr
    assert ["Free some space" in line for line in lines[:9]] == [True] * 9
    assert lines[9:] == ["['old'] 3", "1", "1"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["frames", "log", "old"]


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


def cart(seed, push=1.0, height=0.0, greed=0.0):
    """A damped point that the actions push, and that rests at `height`."""
    rng, state, rows = np.random.default_rng(seed), np.full(2, height), []
    for _ in range(400):
        action = rng.normal(size=2) + greed
        rows.append((state, action))
        state = state + 0.1 * (push * action - state + height + 0.2 * rng.normal(size=2))
    return dict(
        zip(("observations", "actions"), map(np.array, zip(*rows, strict=True)), strict=True),
        rewards=[0] * 400,
    )


def test_equal_sizes_do_not_make_one_task():
    first = load(cart(0))
    for other_policy in (cart(1), cart(2, greed=9)):
        assert not [f for f in load([first, other_policy]).source.findings if f.severity != "note"]
    for other_task in (cart(1, push=-1), cart(1, push=0.1, height=5) | {"actions": cart(2)["actions"]}):
        with pytest.raises(DifferentTasks, match="look like two tasks"):
            Dataset.join([first, load(other_task)])
    joined = load([first, other_task], allow="different_tasks")
    assert joined.steps == 800 and joined.source.findings[-1].kind == "different_tasks"
