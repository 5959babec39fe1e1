import hashlib
import io
import json
import os
import pickle
import re
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import h5py
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from stitchrl import StitchError, load
from stitchrl.data.readers import d4rl, hdf5

MINARI_FORMATS = ["hdf5", "arrow", "parquet"]


def flat_log(steps=20, width=3):
    rng = np.random.default_rng(0)
    return {
        "observations": rng.normal(size=(steps, width)),
        "actions": rng.normal(size=(steps, 2)),
        "rewards": rng.normal(size=steps),
        "terminals": np.arange(steps) == 7,
        "timeouts": np.arange(steps) == steps - 1,
    }


def hdf5_bytes(arrays):
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.update(arrays)
    return buffer.getvalue()


def write_minari(folder, space, observations, data_format="hdf5", infos=None, **metadata):
    """One episode of three steps, written by Minari itself."""
    folder.mkdir(parents=True, exist_ok=True)
    storage = MinariStorage.new(folder / "data", space, spaces.Discrete(3, start=1), data_format=data_format)
    flags = {"terminations": [False, False, True], "truncations": [False] * 3}
    episode = EpisodeBuffer(
        observations=observations, actions=np.array([1, 3, 3]), rewards=[1.0] * 3, infos=infos, **flags
    )
    storage.update_episodes([episode])
    path = folder / "data" / "metadata.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | metadata))
    return folder


@pytest.mark.parametrize("data_format", MINARI_FORMATS)
def test_minari_dicts_tuples_and_masks(data_format, tmp_path):
    space = spaces.Dict(
        grid=spaces.Box(0, 99, (2, 2)), more=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 9, (1,))])
    )
    grid = np.arange(16, dtype=np.float32).reshape(4, 2, 2)
    observations = {"grid": grid, "more": (np.array([0, 1, 0, 1]), np.full((4, 1), 9, np.float32))}
    infos = {"action_mask": np.array([[1, 1, 0], [0, 0, 1], [1, 0, 1], [0, 0, 0]], np.int8)}
    data = load(write_minari(tmp_path, space, observations, data_format, infos))
    assert data.observations[1].tolist() == [4, 5, 6, 7, 0, 1, 0, 9]
    everything = np.concatenate([data.observations, data.final_observations])
    np.testing.assert_array_equal(data.task.observations.encode(observations), everything)
    assert data.task.actions.labels == (1, 3)
    assert data.action_masks.tolist() == [[True, False], [False, True], [True, True]]
    assert load(tmp_path, action_masks="").action_masks is None
    assert load(tmp_path, observations="grid").task.observations.shape == (4,)


@pytest.mark.parametrize("data_format", MINARI_FORMATS)
@pytest.mark.parametrize(
    "ramp", [0, 1]
)  # flat frames encode to one length, which HDF5 then stores as a matrix
def test_minari_jpeg_frames(data_format, ramp, tmp_path):
    frames = np.zeros((4, 32, 40, 3), np.uint8) + 100
    frames += (ramp * np.arange(4)[:, None] * np.arange(40) // 2).astype(np.uint8)[:, None, :, None]
    data = load(write_minari(tmp_path, spaces.Box(0, 255, (32, 40, 3), np.uint8), frames, data_format))
    assert data.observations.dtype == np.uint8
    np.testing.assert_allclose(data.observations.astype(int), frames[:3], atol=3)


def test_minari_by_id_imports_nothing_that_it_names(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    spec = json.dumps({"id": "planted:Maze-v0", "entry_point": "planted:Maze", "kwargs": {"size": 3}})
    folder = tmp_path / "mazes" / "small-v0"
    write_minari(folder, spaces.Discrete(4), np.arange(4), env_spec=spec, ref_min_score=0, ref_max_score=9)
    data = load("mazes/small-v0")
    assert data.task.environment.model_dump() == {
        "id": "Maze-v0",
        "kwargs": {"size": 3},
        "reference_returns": (0, 9),
    }
    assert data.observations.tolist() == np.eye(4)[:3].tolist()
    with pytest.raises(StitchError, match="minari download mazes/large-v0"):
        load("mazes/large-v0")
    with pytest.raises(StitchError, match="--reward does not apply"):
        load(folder, reward="x")


def test_a_pickle_never_runs_code(write, tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content in (Planted(), np.array([Planted()])):
        with pytest.raises(StitchError, match=r"mkdir.*could run code"):
            load(write(pickle.dumps([{"observations": content}])))
    np.savez(tmp_path / "log.npz", **flat_log() | {"rewards": np.array([Planted()])})
    with pytest.raises(StitchError, match="could run code"):
        load(tmp_path / "log.npz")
    assert not (tmp_path / "ran").exists()


def test_pickled_layouts(write, assert_same):
    log = flat_log()
    odd = log | {
        "observations": np.asfortranarray(log["observations"]),
        "actions": log["actions"].astype(">f8"),
    }
    assert_same(load(write(pickle.dumps(odd | {"rewards": list(log["rewards"])}))), load(log))
    with pytest.raises(StitchError, match="episode 1: 'rewards' has length 20 for 19 actions"):
        load([log, log | {"actions": log["actions"][1:]}])


@pytest.mark.parametrize("shuffle", [False, True])
def test_compressed_hdf5(shuffle, tmp_path, assert_same, monkeypatch):
    monkeypatch.setattr(hdf5, "LARGE", 0)
    log = flat_log(1001)
    with h5py.File(tmp_path / "log", "w") as file:
        for name, array in log.items():
            file.create_dataset(
                name, data=array, compression="gzip", shuffle=shuffle, chunks=(64, 2)[: array.ndim]
            )
    assert_same(load(tmp_path / "log"), load(log))


def test_cut_and_wrong_files_are_errors(drives, write):
    npz, parquet = io.BytesIO(), io.BytesIO()
    np.savez(npz, **flat_log())
    drives.write_parquet(parquet)
    whole = [npz.getvalue(), parquet.getvalue(), hdf5_bytes(flat_log()), pickle.dumps([flat_log()])]
    wrong = [
        np.random.default_rng(0).bytes(999),
        b"<html>\n<p>Not found</p>",
        hdf5_bytes({"weights": [1]}),
        pickle.dumps(3),
    ]
    for content in [data[: int(len(data) * share)] for data in whole for share in (0.1, 0.5, 0.99)] + wrong:
        with pytest.raises(StitchError, match=r"broken\.bin"):
            load(write(content, "broken.bin"))


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_huge_declared_arrays_are_refused_under_a_memory_cap(tmp_path):
    rows = 500_000_000
    with h5py.File(tmp_path / "flat.h5", "w") as flat, h5py.File(tmp_path / "minari.h5", "w") as minari:
        for name in ("observations", "actions", "rewards"):
            flat.create_dataset(name, (rows, 4), "f4", chunks=True)
            minari.create_dataset(f"episode_0/{name}", (rows, 4), "f4", chunks=True)
    with zipfile.ZipFile(tmp_path / "log.npz", "w") as archive:
        for name in ("observations", "actions", "rewards"):
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array_header_1_0(
                    member, {"descr": "<f4", "fortran_order": False, "shape": (rows, 4)}
                )
    (tmp_path / "log.pkl").write_bytes(b"\x80\x04\x8e" + (16 * rows).to_bytes(8, "little"))
    script = """
import resource, sys, stitchrl
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
for path in sys.argv[1:]:
    try:
        stitchrl.load(path)
    except stitchrl.StitchError as error:
        print(error)
"""
    command, threads = [sys.executable, "-c", script, *tmp_path.iterdir()], {"OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(
        command, capture_output=True, text=True, check=True, timeout=60, env=os.environ | threads
    )
    assert ["memory" in line for line in result.stdout.splitlines()] == [True] * 4


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A local server that gives its replies in turn: (status, body, declared length)."""
    replies, paths = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, length = replies.pop(0)
            paths.append(self.path)
            self.send_response(status)
            if length:
                self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("STITCHRL_D4RL_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield replies, paths
        server.shutdown()


@pytest.mark.parametrize("declares_length", [True, False])
def test_d4rl_downloads_once_and_whole(declares_length, mirror, tmp_path):
    (replies, paths), body = mirror, hdf5_bytes(flat_log(width=111))
    for failure in [(404, b"", 0), (200, body[:-100], len(body)), (200, body[:-100], 0), (200, b"<html>", 6)]:
        replies.append(failure)
        with pytest.raises(StitchError, match="Could not download"):
            load("d4rl:ant-medium-replay-v2")
        assert list(tmp_path.iterdir()) == []
    replies.append((200, body, len(body) * declares_length))
    for _ in range(2):
        task = load("d4rl:ant-medium-replay-v2").task
        assert task.observations.shape == (111,)
        assert (task.environment.id, task.environment.reference_returns) == ("Ant-v4", (-325.6, 3879.7))
    assert paths == ["/ant_medium_replay-v2.hdf5"] * 5
    with pytest.raises(StitchError, match="Did you mean 'hopper-medium-v2'"):
        load("d4rl:hoper-medium-v2")


def test_d4rl_downloads_must_match_their_checksums(mirror, tmp_path, tmp_path_factory, monkeypatch):
    body = hdf5_bytes(flat_log())
    mirror[0].extend([(200, body, len(body))] * 2)
    with pytest.raises(StitchError, match=r"SHA256.*does not match"):
        load("d4rl:hopper-medium-v2")
    assert list(tmp_path.iterdir()) == []
    listed = re.findall(r"^(\S+) [0-9a-f]{64}$", d4rl.CHECKSUMS.read_text(), re.M)
    assert len(set(listed)) == len([name for name in d4rl.NAMES if not name.startswith("ant")])
    assert d4rl.URL.startswith("https://")
    monkeypatch.setattr(d4rl, "CHECKSUMS", tmp_path_factory.mktemp("sums") / "sums")
    d4rl.CHECKSUMS.write_text(f"hopper_medium-v2.hdf5 {hashlib.sha256(body).hexdigest()}")
    assert load("d4rl:hopper-medium-v2").steps == 20


def test_d4rls_own_cache_is_used_as_it_is(mirror, tmp_path, monkeypatch):
    monkeypatch.delenv("D4RL_DATASET_DIR")
    monkeypatch.setenv("STITCHRL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("pathlib.Path.home", lambda: tmp_path)
    (tmp_path / ".d4rl/datasets").mkdir(parents=True)
    (tmp_path / ".d4rl/datasets/hopper_medium-v2.hdf5").write_bytes(body := hdf5_bytes(flat_log()))
    assert load("d4rl:hopper-medium-v2").steps == 20 and not mirror[1]
    mirror[0].append((200, body, len(body)))
    assert d4rl.fetch("ant-medium-v2")[0] == tmp_path / "cache/d4rl/ant_medium-v2.hdf5"
