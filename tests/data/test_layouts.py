"""Logs as other tools lay them out."""

import gzip
import json
import pickle
import sys
import types
import zipfile
from collections import deque
from dataclasses import dataclass

import gymnasium
import h5py
import minari
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import stitchrl
from stitchrl import StitchError, load
from stitchrl.data.audit import audit
from stitchrl.data.readers.rows import last_rows

LENGTHS = [5, 7, 6]


def episodes(lengths=LENGTHS, seed=0):
    """Each has T + 1 observations, and they start far apart."""
    rng = np.random.default_rng(seed)
    return [
        {
            "observations": rng.normal(size=(steps + 1, 3)).cumsum(axis=0) + rng.normal(scale=50, size=3),
            "actions": rng.uniform(-1, 1, size=(steps, 2)),
            "rewards": rng.normal(size=steps),
        }
        for steps in lengths
    ]


def flat(lengths=LENGTHS, seed=0):
    trips = [trip | {"observations": trip["observations"][:-1]} for trip in episodes(lengths, seed)]
    return {name: np.concatenate([trip[name] for trip in trips]) for name in trips[0]}


def following(lengths=LENGTHS, seed=0):
    return np.concatenate([trip["observations"][1:] for trip in episodes(lengths, seed)])


def assert_holds(data, lengths=LENGTHS, terminated=None):
    assert data.lengths.tolist() == lengths and data.sequential
    for name, values in flat(lengths).items():
        np.testing.assert_allclose(getattr(data, name), values, atol=1e-5)
    assert terminated is None or data.terminated.tolist() == terminated


def said(data):
    return {finding.kind: finding for finding in stitchrl.inspect(data).findings}


@pytest.fixture
def npz(tmp_path):
    def npz(**arrays):
        np.savez(tmp_path / "log.npz", **arrays)
        return tmp_path / "log.npz"

    return npz


@pytest.fixture
def hdf5(tmp_path):
    def hdf5(arrays):
        with h5py.File(tmp_path / "log.h5", "w") as file:
            file.update(arrays)
        return tmp_path / "log.h5"

    return hdf5


@pytest.fixture
def pickled(write, monkeypatch):
    """Pickle what `make` builds from a class that is named as another package's. That package is then gone."""

    def pickled(path, make, base=object):
        module, _, name = path.rpartition(".")
        kind = type(name, (base,), {"__module__": module})
        with monkeypatch.context() as patch:
            for package in (module, module.partition(".")[0]):
                patch.setitem(sys.modules, package, types.SimpleNamespace(**{name: kind}))
            return write(pickle.dumps(make(kind), protocol=5), "log.pkl")

    return pickled


def test_start_flags(npz, write):
    starts = np.roll(last_rows(LENGTHS), 1)
    assert_holds(load(npz(**flat(), episode_starts=starts)), terminated=[False] * 3)
    table = pl.DataFrame({"x": flat()["rewards"], "action": 0.5, "reward": 1, "is_first": starts})
    assert load(write(table)).lengths.tolist() == LENGTHS
    for marks in ({"episode_ends": [5, 12, 18]}, {"episode_starts": [0, 5, 12]}, {"traj_lengths": LENGTHS}):
        assert_holds(load(npz(**flat(), **marks, terminals=[1, 0, 1])), terminated=[True, False, True])


def test_stable_baselines_expert_files(npz):
    lengths = [9, 4, 9, 9, 6]
    log = flat(lengths)
    log |= {"episode_starts": np.roll(last_rows(lengths), 1), "episode_returns": np.ones(5)}
    data = load(npz(obs=log.pop("observations"), **log))
    assert_holds(data, lengths, [False, True, False, False, True])
    assert data.source.columns["episode_returns"] == "not used"
    with pytest.raises(StitchError, match="names of image files"):
        load(npz(obs=[f"recorded_images/{i}.jpg" for i in range(37)], **log))


@pytest.mark.parametrize(("capacity", "lean"), [(40, False), (12, False), (12, True)])
def test_stable_baselines3_buffers(capacity, lean, pickled):
    lengths = [5, 7, 6, 10, 8]  # two environments of 18 steps
    log = flat(lengths) | {"next_observations": following(lengths), "dones": last_rows(lengths)}
    log["timeouts"] = np.arange(36) == 27

    def buffer(kind):
        ring = kind()
        for name, values in log.items():
            setattr(ring, name, array := np.zeros((capacity, 2, *values.shape[1:]), np.float32))
            for step in range(18):
                array[step % capacity] = values[[step, 18 + step]]
        if lean:
            ring.observations[18 % capacity] = ring.next_observations[17 % capacity]
            del ring.next_observations
        space = gymnasium.spaces.Box(0, 10, (2,), seed=0)
        vars(ring).update(pos=18 % capacity, full=capacity < 18, n_envs=2, optimize_memory_usage=lean)
        vars(ring).update(
            action_space=space, observation_space=space, obs_shape=(3,), device=torch.device("cpu")
        )
        return ring

    data = load(pickled("stable_baselines3.common.buffers.ReplayBuffer", buffer))
    rows = np.flatnonzero(np.arange(36) % 18 >= 18 - capacity + lean)
    assert data.lengths.tolist() == (lengths if capacity > 18 else [6 - lean, 6, 4 - lean, 8])
    assert data.terminated.tolist()[-3:] == [True, False, True]
    np.testing.assert_allclose(data.observations, log["observations"][rows], atol=1e-5)
    np.testing.assert_allclose(data.actions, 5 + 5 * log["actions"][rows], atol=1e-5)
    assert stitchrl.inspect(data).rows == 2 * capacity


def test_a_stable_baselines3_buffer_declares_its_choices(pickled):
    def buffer(kind):
        ring, grid = kind(), gymnasium.spaces.Discrete(4)
        cells = np.array([0, 1, 3, 0.0]).reshape(4, 1, 1)
        vars(ring).update(observations=cells, actions=cells, rewards=cells[..., 0], dones=cells[..., 0] == 3)
        vars(ring).update(pos=3, full=False, action_space=grid, observation_space=grid)
        return ring

    data = load(pickled("stable_baselines3.common.buffers.ReplayBuffer", buffer))
    assert data.observations.tolist() == np.eye(4)[[0, 1, 3]].tolist() and data.task.actions.labels == (
        0,
        1,
        3,
    )


@pytest.mark.parametrize("time_first", [False, True])
def test_the_axis_of_time_is_told_by_the_states(time_first):
    lengths = [8] * 4
    log = {name: values.reshape(4, 8, *values.shape[1:]) for name, values in flat(lengths).items()}
    assert_holds(load({name: values.swapaxes(0, int(time_first)) for name, values in log.items()}), lengths)
    with pytest.raises(StitchError, match="which of the two is time"):
        load(log | {"observations": np.random.default_rng(0).normal(size=(4, 8, 3))})


@pytest.mark.parametrize("filler", [0, np.nan])
@pytest.mark.parametrize("flag", ["dones", "not_done"])
def test_unfilled_buffers(filler, flag, npz):
    log = flat() | {"next_observations": following(), flag: last_rows(LENGTHS) ^ (flag == "not_done")}
    padded = {
        name: np.concatenate([a, np.full((60, *a.shape[1:]), filler)])[:, None] for name, a in log.items()
    }
    data = load(npz(**padded))
    assert_holds(data)
    assert data.source.other_rows == {"unfilled": 60}


def test_padded_episodes_lose_their_padding_but_a_grids_zeros_stay():
    log = flat() | {"terminals": last_rows(LENGTHS)}
    padded = {name: np.zeros((3, 8, *values.shape[1:])) for name, values in log.items()}
    for name, values in log.items():
        padded[name][np.arange(8) < np.c_[LENGTHS]] = values
    assert_holds(load(padded), terminated=[True] * 3)
    grid = {
        "observations": [0, 0, 1, 2, 0, 0, 0],
        "actions": [0, 0, 1, 1, 0, 0, 0],
        "rewards": [0, 0, 0, 1, 0, 0, 0],
    }
    assert load(grid | {"terminals": grid["rewards"]}).steps == 7


@pytest.mark.parametrize("marks", ["timeouts", "episode", None])
def test_a_goal_that_is_held_ends_its_episode_once(marks, hdf5):
    lengths, steps = [60] * 12, np.arange(720)
    held = (steps // 60 % 2 == 0) & (steps % 60 >= 40) & ((steps < 600) | (steps % 60 < 50) | (marks is None))
    log = flat(lengths) | {"rewards": 1.0 * held, "terminals": held}
    log |= {"timeouts": {"timeouts": last_rows(lengths)}, "episode": {"episode": steps // 60}, None: {}}[
        marks
    ]
    data = load(hdf5(log))
    assert data.lengths.tolist() == ([41, 60] * 6 if marks else [41, *[101] * 5, 60])
    assert data.returns[data.terminated].tolist() == [1] * 6
    assert stitchrl.inspect(data).rows == 720
    audit.check(data)


def test_many_episodes_of_one_step_are_no_held_goal():
    lengths = [30, *[1] * 12] * 5
    assert_holds(load(flat(lengths) | {"terminals": last_rows(lengths)}), lengths)


def test_scope_rls_terminal_is_the_time_limit():
    ends = last_rows([10] * 6)
    log = flat([10] * 6) | {"done": ends, "terminal": ends, "pscore": np.full((60, 2), 0.5)}
    assert not load(log).terminated.any() and load(log).action_probs.tolist() == [0.25] * 60
    assert load(log, terminal="terminal").terminated.all()
    assert load(log | {"rewards": ends * 1.0}).terminated.all()


def test_an_outcome_in_the_last_row_is_never_taken_for_a_time_limit():
    lengths = [20, 7, 20, 12, 20, 20]
    log, ends = flat(lengths), last_rows(lengths)
    assert "possible_time_limits" in said(load(log | {"terminals": ends}))
    log["rewards"] = ends * (np.arange(99) != 46) - 0.01
    assert "possible_time_limits" not in said(load(log | {"terminals": ends}))
    assert load(log | {"dones": ends}).terminated.all()


@pytest.mark.parametrize(
    "shorten",
    [
        lambda x: x.round(1),
        lambda x: np.trunc(100 * x) / 100,
        np.float16,
        np.vectorize(lambda x: float(f"{x:.4g}")),
    ],
)
def test_next_observations_may_be_rounded_differently(shorten):
    lengths = [50, 70]
    log, after = flat(lengths), following(lengths)
    assert_holds(load(log | {"next_observations": shorten(after)}), lengths)
    log["observations"] = shorten(log["observations"])
    assert load(log | {"next_observations": after}).lengths.tolist() == lengths
    assert not load(
        {name: values[::2] for name, values in (log | {"next_observations": after}).items()}
    ).sequential


def test_robomimic(hdf5):
    lengths, arrays = [5, 7, 6] * 4, {"mask/train": np.array([b"demo_0"])}
    for index, trip in enumerate(episodes(lengths)):
        seen, steps = trip.pop("observations"), lengths[index]
        for side, values in (("obs", seen[:-1]), ("next_obs", seen[1:])):
            trip |= {f"{side}/eef": values[:, :2], f"{side}/object": values[:, 2:]}
        trip |= {"states": np.ones((steps, 9)), "dones": np.arange(steps) >= steps - 1}
        arrays |= {f"data/demo_{index}/{name}": values for name, values in trip.items()}
    data = load(hdf5(arrays))
    assert_holds(data, lengths)
    assert data.source.format == "robomimic" and data.has_final.all()
    assert "states, mask/train" in said(data)["unused_columns"].message
    held = {name: np.arange(len(a)) >= len(a) - 3 for name, a in arrays.items() if name.endswith("dones")}
    data = load(hdf5(arrays | held), observations="obs/object")
    assert data.observations.shape == (72 - 24, 1) and data.terminated.all()


def test_an_image_beside_a_vector(hdf5):
    log = flat()
    parts = {
        "observations/camera": np.zeros((18, 40, 40, 3), np.uint8),
        "observations/speed": log.pop("observations"),
    }
    path = hdf5(log | parts)
    for source in (path, log | parts):
        with pytest.raises(
            StitchError, match="--observations 'observations/speed' or --observations 'observations/camera'"
        ):
            load(source)
    assert load(path, observations="observations/camera").task.has_images
    assert "flattened_image" in said(load(path, observations=list(parts)))


def imitation_fields():
    return [
        {
            "obs": trip["observations"],
            "acts": trip["actions"],
            "terminal": index != 1,
            "rews": trip["rewards"],
        }
        for index, trip in enumerate(episodes())
    ]


def test_imitations_three_formats(npz, pickled, tmp_path):
    @dataclass(frozen=True)
    class Trajectory:
        obs: object
        acts: object
        infos: object
        terminal: bool
        rews: object

    trips = imitation_fields()
    joined = {name: np.concatenate([trip[name] for trip in trips]) for name in ("obs", "acts", "rews")}
    archive = npz(**joined, infos=np.array([{}] * 18), terminal=[True, False, True], indices=[5, 12])
    objects = pickled(
        "imitation.data.types.TrajectoryWithRew",
        lambda kind: [kind(**trip, infos=np.array([{"x": 1}] * len(trip["acts"]))) for trip in trips],
        Trajectory,
    )
    (folder := tmp_path / "rollouts").mkdir()
    table = pa.Table.from_pylist(
        [{k: np.asarray(v).tolist() for k, v in t.items()} | {"infos": ["{}"]} for t in trips]
    )
    with pa.ipc.new_stream(str(folder / "data-00000-of-00001.arrow"), table.schema) as stream:
        stream.write_table(table)
    for name in ("state.json", "dataset_info.json"):
        (folder / name).write_text('{"_fingerprint": "0"}')
    for path in (archive, objects, folder):
        assert_holds(data := load(path), terminated=[True, False, True])
        assert data.source.format == "imitation" and data.has_final.all()
    pq.write_table(table.drop_columns("rews"), tmp_path / "demos.parquet")
    with pytest.raises(StitchError, match="--reward 0"):
        load(tmp_path / "demos.parquet")
    assert load(tmp_path / "demos.parquet", reward="0").lengths.tolist() == LENGTHS


def test_episodes_in_any_wrapping(npz, hdf5, write, tmp_path):
    trips, log = episodes(), flat() | {"terminals": last_rows(LENGTHS)}
    columns = {name: [trip[name] for trip in trips] for name in trips[0]}
    steps = [dict(zip(log, row, strict=True)) for row in zip(*log.values(), strict=True)]
    np.save(tmp_path / "dict.npy", log)
    np.save(tmp_path / "list.npy", np.array(trips))
    kinds = [(name, values.dtype, values.shape[1:]) for name, values in log.items()]
    np.save(tmp_path / "records.npy", np.array([tuple(step.values()) for step in steps], kinds))
    pq.write_table(
        pa.table({k: [a.tolist() for a in v] for k, v in columns.items()}), tmp_path / "rows.parquet"
    )
    (tmp_path / "buffer").mkdir()
    for name, values in log.items():
        np.save(tmp_path / "buffer" / name, values)
    for source in (
        *tmp_path.iterdir(),
        write(b"".join(map(pickle.dumps, trips)), "appended.pkl"),
        write(gzip.compress(pickle.dumps({"seed": 3, "paths": trips})), "log.pkl.gz"),
        write(pickle.dumps(deque(steps), protocol=0), "steps.pkl"),
        hdf5({f"episode_{9 + i}/{name}": a for i, trip in enumerate(trips) for name, a in trip.items()}),
        write(pickle.dumps([steps[:5], steps[5:12], steps[12:]]), "nested.pkl"),
        columns,
        {"data": log},
    ):
        assert_holds(load(source))
    assert_holds(load(npz(episodes=np.array(trips))))
    assert_holds(load(npz(data=log)))
    assert_holds(load(npz(**{name: np.array(cells, object) for name, cells in columns.items()})))


def test_some_episodes_lack_their_final_observation(tmp_path):
    trips = episodes()
    trips[1]["observations"] = trips[1]["observations"][:-1]
    spaces = [gymnasium.spaces.Box(-999, 999, (size,)) for size in (3, 2)]
    minari.dataset.minari_storage.MinariStorage.new(tmp_path / "data", *spaces).update_episodes(
        minari.data_collector.EpisodeBuffer(
            **trip,
            terminations=[False] * steps,
            truncations=last_rows([steps]),
            infos={"cost": np.ones(steps)},
        )
        for trip, steps in zip(trips, LENGTHS, strict=True)
    )
    for data in (load(trips), load(tmp_path)):
        assert_holds(data)
        assert data.has_final.tolist() == [True, False, True]
        np.testing.assert_allclose(data.final_observations[2], trips[2]["observations"][-1], atol=1e-5)
    assert data.source.columns["infos/cost"] == "not used"
    (tmp_path / "data/metadata.json").write_text('{"action_space": "{"}')
    with pytest.raises(StitchError, match=r"metadata\.json is damaged"):
        load(tmp_path)


def test_booleans_are_switches(npz):
    space = load(npz(**flat() | {"actions": np.eye(3, dtype=bool)[np.arange(18) % 3]})).task.actions
    assert space.label_counts == (2, 2, 2)


def test_a_hdf5_file_that_is_being_written_is_not_called_damaged(hdf5):
    fcntl, path = pytest.importorskip("fcntl"), hdf5(flat())
    with path.open() as file, pytest.raises(StitchError, match="open for writing"):
        fcntl.flock(file, fcntl.LOCK_EX)
        load(path)


def test_rewards_of_arrays_can_be_computed(npz):
    log = flat() | {"terminals": last_rows(LENGTHS)}
    path = npz(cost=-log.pop("rewards"), **log)
    assert_holds(data := load(path, reward="-cost"))
    assert data.reward_expression == "-cost"
    assert load(path, reward="0").returns.tolist() == [0, 0, 0]


@pytest.mark.parametrize("metadata", [b"[3]", pickle.dumps((3,))], ids=["json", "pickle"])
def test_rays_tensor_columns(metadata, tmp_path):
    log = flat()
    marks = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": metadata}
    table = pa.table({name: values.tolist() for name, values in log.items()} | {"dones": last_rows(LENGTHS)})
    tensor = pa.field("observations", pa.large_list(pa.float64()), metadata=marks)
    pq.write_table(table.cast(table.schema.set(0, tensor)), tmp_path / "log.parquet")
    assert_holds(load(tmp_path / "log.parquet"))


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot(version, tmp_path):
    log, ends = flat(), last_rows(LENGTHS)
    table = pl.DataFrame(
        {
            "observation.state": log["observations"],
            "observation.images.wrist": [{"bytes": b"\x89PNG", "path": "frame.png"}] * 18,
            "action": log["actions"],
            "next.reward": log["rewards"],
            "next.done": ends,
            "next.success": ends,
            "frame_index": np.concatenate([np.arange(steps) for steps in LENGTHS]),
            "episode_index": np.repeat(range(3), LENGTHS),
            "index": range(18),
            "task_index": 0,
        }
    ).with_columns(timestamp=pl.col("frame_index") / 30)
    for folder in ("data/chunk-000", "meta/episodes/chunk-000", "videos/observation.images.top"):
        (tmp_path / folder).mkdir(parents=True)
    pl.DataFrame({"length": LENGTHS}).write_parquet(tmp_path / "meta/episodes/chunk-000/file-000.parquet")
    files = table.partition_by("episode_index") if version < "v3" else [table[:12], table[12:]]
    for index, part in enumerate(files):
        name = f"episode_{index:06}" if version < "v3" else f"file-{index:03}"
        part.write_parquet(last := tmp_path / f"data/chunk-000/{name}.parquet")
    features = {"observation.images.top": {"dtype": "video"}, "observation.images.wrist": {"dtype": "image"}}
    info = {"codebase_version": version, "total_frames": 18, "total_tasks": 1, "features": features}
    (tmp_path / "meta/info.json").write_text(json.dumps(info))
    assert_holds(data := load(tmp_path), terminated=[True] * 3)
    assert [column.name for column in data.task.observations.columns] == ["observation.state"]
    assert "images.top, observation.images.wrist" in said(data)["unused_cameras"].message
    assert load(tmp_path, reward="next.success").returns.tolist() == [1, 1, 1]
    last.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(StitchError, match="git lfs pull"):
        load(tmp_path)
    last.unlink()
    assert "12 of the 18 steps" in said(load(tmp_path))["unfinished_log"].message


def test_actions_against_the_simulators_range(tmp_path):
    log = flat([200]) | {"action_probs": np.full(200, 0.5)}
    unit = log.pop("actions")[:, 0]

    def pendulum(actions, **options):
        return load(log | {"actions": actions}, env="Pendulum-v1", **options)

    assert not {"unit_actions", "actions_out_of_range"} & set(said(pendulum(2 * unit)))
    assert "--rescale-actions" in said(pendulum(unit))["unit_actions"].message
    load(log | {"actions": unit}).save(tmp_path)
    for data in (
        pendulum(unit, rescale_actions=True),
        load(tmp_path, env="Pendulum-v1", rescale_actions=True),
    ):
        np.testing.assert_allclose(data.actions[:, 0], 2 * unit, atol=1e-6)
        assert (
            data.task.actions.high[0] > 1.9
            and data.action_probs[0] == 0.25
            and "unit_actions" not in said(data)
        )
    assert said(pendulum(2.3 * unit))["actions_out_of_range"].severity == "warning"
    with pytest.raises(StitchError, match="leave the simulator's range"):
        audit.check(pendulum(90 * unit))
    audit.check(pendulum(90 * unit, allow="actions_out_of_range"))
    with pytest.raises(StitchError, match="Only actions within"):
        pendulum(2 * unit, rescale_actions=True)
    with pytest.raises(StitchError, match="needs an --env"):
        load(log | {"actions": unit}, rescale_actions=True)


@pytest.mark.parametrize("name", ["observations", "actions"])
def test_one_far_cell_sets_no_scale_in_any_reader(name, npz, hdf5, write):
    lengths = [40] * 5
    log = flat(lengths) | {"terminals": last_rows(lengths)}
    log["observations"] /= 50
    log[name][[50, 130], 0] = 1e30, 255
    trips = [{key: values[start : start + 40] for key, values in log.items()} for start in range(0, 200, 40)]
    groups = {f"data/demo_{i}/{key}": values for i, trip in enumerate(trips) for key, values in trip.items()}
    for source in (log, npz(**log), hdf5(groups), write(pickle.dumps(trips), "log.pkl")):
        with pytest.raises(StitchError, match="row 130"):
            audit.check(load(source).filter([0, 2, 3, 4]))
        audit.check(data := load(source, bad_rows="drop"))
        assert data.episodes == 3 and max(data.task.actions.high) <= 1


def test_every_file_in_a_folder_is_read_or_named(drives, write, tmp_path, assert_same):
    write(drives[:20], "jan.csv")
    write(drives[20:], "later.txt")
    write("Serviced in May.", "notes.txt")
    write(drives.rename({"gap": "height"}), "other.txt")
    write("# Drives", "README.md")
    write(drives, "_old.csv")
    with zipfile.ZipFile(tmp_path / "backup.zip", "w") as archive:
        archive.write(tmp_path / "jan.csv", "jan.csv")
    (tmp_path / "again").symlink_to(tmp_path)
    assert_same(data := load(tmp_path), load(drives))
    warning, note = (finding.message for finding in data.source.findings if finding.kind == "skipped_files")
    assert "_old.csv, backup.zip, notes.txt, other.txt." in warning and "README.md" in note


def test_a_run_inside_its_logs_folder_resumes(drives, write, tmp_path):
    write(drives)
    before = load(tmp_path)
    for steps in (2, 4):
        stitchrl.train(tmp_path, algo="bc", steps=steps, out=tmp_path / "runs" / "first")
    matched = load(tmp_path / "**/*.[cj]s*")
    write('{"format_version":2}', "study/results.jsonl")
    write("method,score\nbc,1", "study/table.csv")
    for after in (load(tmp_path), matched):
        assert (after.fingerprint, after.source.findings) == (before.fingerprint, before.source.findings)


def test_sound_files_of_other_kinds_are_not_called_damaged(write, hdf5, tmp_path):
    np.save(tmp_path / "one.npy", np.ones(3))
    torch.save({"rewards": torch.ones(3)}, tmp_path / "log.pt")
    with h5py.File(path := hdf5(flat()), "a") as file:
        del file["rewards"]
        packed = file.create_dataset("rewards", (18,), "f4", compression=32001, allow_unknown_filter=True)
        packed.id.write_direct_chunk((0,), bytes(30))
    for source, cause in [
        (tmp_path / "one.npy", "one array"),
        (tmp_path / "log.pt", "PyTorch"),
        (path, "plug-in 32001"),
        (write(b"MATLAB 5.0 MAT-file" + bytes(200), "log.mat"), "MATLAB"),
        (write(pickle.dumps([(0, 1, 0.5)]), "tuples.pkl"), "no names"),
        (write(pickle.dumps(pl.DataFrame({"x": [1]})), "frame.pkl"), "as Parquet"),
    ]:
        with pytest.raises(StitchError, match=cause) as caught:
            load(source)
        assert "damaged" not in str(caught.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("name", "options", "figures", "finding"),
    [
        ("arm", {"reward": "next.reward"}, (6, 60, 0.5), None),
        ("lingering-goal.hdf5", {}, (12, 606, 0.5), "terminal_runs"),
        ("start-flags.npz", {}, (30, 6000, -139.52), None),
        ("part-filled.npz", {}, (4, 40, -10), "unfilled_rows"),
        ("limit-called-terminal.npz", {}, (6, 60), "time_limits"),
        ("short-episode", {}, (4, 32), None),
        ("tensor-column.parquet", {}, (3, 30), None),
        ("no-rewards.npz", {"reward": "0"}, (6, 60, 0), None),
        ("group-per-episode.hdf5", {}, (6, 60), None),
        ("row-per-episode.parquet", {}, (3,), None),
        ("split-points.npz", {}, (3, 18, 6), None),
        ("dict.npy", {}, (6, 60), None),
        ("object-episodes.npz", {}, (6, 60), None),
        ("../exports/mixed", {}, (), "skipped_files"),
        ("two-rounds.csv", {"bad_rows": "drop"}, (13,), "non_finite"),
        ("switches.npz", {}, (6, 60), None),
        ("unit-actions.json", {"env": "Pendulum-v1"}, (), "unit_actions"),
        ("out-of-range.csv", {"env": "Pendulum-v1"}, (), "actions_out_of_range"),
    ],
)
def test_the_awkward_layouts(name, options, figures, finding, shared):
    found = stitchrl.inspect(shared / "awkward-logs/layouts" / name, **options)
    assert (found.episodes, found.steps, round(found.mean_return, 2))[: len(figures)] == figures
    assert finding is None or finding in [finding.kind for finding in found.findings]
