"""Whatever the bytes, our binary parsers give a log or a StitchError, and quickly.

STITCHRL_FUZZ_SECONDS makes the seeded fuzz run for that long.
"""

import contextlib
import faulthandler
import gzip
import io
import itertools
import json
import os
import pickle
import random
import time
import zipfile
from collections import OrderedDict

import h5py
import numpy as np
import pytest
from atari_files import example, random_games, unplugged_features, write_dqn_replay, write_records

from stitchrl import StitchError, load
from stitchrl.data import frame_store
from stitchrl.data.readers import pickles

LOG = {
    "observations": np.arange(24.0).reshape(2, 4, 3).transpose(1, 0, 2),
    "actions": np.array([0, 1, 1, 0]),
    "rewards": [np.float32(1), 0.5, 2, 0],
    "terminals": np.array([False, False, False, True]),
    "infos": OrderedDict(seed=(1, b"x"), names=np.array(["a", "bc"]), day=np.zeros(2, "M8[D]")),
}
OPCODES = [bytes([code]) for code in b"()]}0123NKJrqjhtaesubRldoi.\x81\x85\x86\x87\x8f\x90\x91\x93\x94"]


@pytest.mark.parametrize("protocol", range(6))
def test_pickles_of_every_protocol_with_arrays_in_any_order(protocol):
    cube = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    arrays = [cube.transpose(order) for order in itertools.permutations(range(3))]
    arrays += [
        cube[:, ::2],
        cube.astype(">f8"),
        cube[:0],
        np.array(["ab", "c"]),
        np.array([[1, 2]], object),
    ]
    for array in arrays * 2:  # the second time, they are known by their outline
        np.testing.assert_array_equal(pickles.loads(pickle.dumps(array, protocol), "the cell"), array)


def test_a_known_outline_does_not_excuse_another_pickle():
    sound = pickle.dumps(b"x" * 600)
    pickles.loads(sound, "the cell")
    with pytest.raises(ValueError, match="more objects"):
        pickles.loads(b"\x80\x04Nr\xff\xff\xff\x7f.".ljust(len(sound)), "the cell")


def test_nesting_is_limited(write, tmp_path):
    circle, doubled, nested = [], [0], {}
    circle.append(circle)
    for _ in range(30):
        doubled = [doubled, doubled]
    for _ in range(5000):
        nested = {"a": nested}
    with h5py.File(tmp_path / "deep.h5", "w") as file:
        file["a/" * 200 + "x"] = [1]
    (tmp_path / "set/data").mkdir(parents=True)
    (tmp_path / "set/data/0").mkdir()
    write(json.dumps({"observation_space": "[" * 1_000_000}), "set/data/metadata.json")
    contents = [
        pickle.dumps(circle),
        pickle.dumps({"observations": doubled}),
        b"\x80\x04" + b"]" * 100_000 + b"a" * 99_999 + b".",
        b"\x80\x04})" + b"\x85" * 100_000 + b"Ns.",  # as a key, which would be hashed
        b"\x80\x04})" + b"q\x00h\x00\x86" * 60 + b"Ns.",
    ]
    files = [write(content, f"{index}.pkl") for index, content in enumerate(contents)]
    for source in (*files, nested, tmp_path / "deep.h5", tmp_path / "set"):
        with pytest.raises(StitchError, match="nested over 32 deep"):
            load(source)


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        place, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        new = [
            rng.randbytes(1),
            rng.choice(OPCODES),
            b"\xff\xff\xff\x7f",
            b"9" * 12,
            data[other : other + 20],
            b"",
        ]
        new = rng.choice(new)
        data[place : place + rng.choice([len(new), len(new), 0, 1, 9])] = new
    return bytes(data)


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def test_fuzz(tmp_path, monkeypatch):
    monkeypatch.setenv("STITCHRL_CACHE", str(tmp_path / "cache"))
    plain, (game,) = {name: np.array(LOG[name]) for name in list(LOG)[:4]}, random_games([3])
    dumps = [pickle.dumps(content, protocol) for content in (LOG, [LOG, LOG]) for protocol in (0, 2, 4, 5)]
    record = example(unplugged_features(game))
    framed = write_records(tmp_path / "framed", [record], gzipped=False).read_bytes()
    write_dqn_replay(shards := tmp_path / "Breakout/1/replay_logs", [game], 8)
    frame_store.write(store := tmp_path / "store", [load(shards)])

    def file(content, name="log.pkl"):
        (path := tmp_path / name).write_bytes(content)
        load(path, **{"env": "Atari/Breakout-v0"} if name == "records" else {})

    def archive(rng):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as members:
            for name, array in plain.items():
                members.writestr(f"{name}.npy", mutate(npy(array), rng) if rng.random() < 0.3 else npy(array))
        file(mutate(buffer.getvalue(), rng) if rng.random() < 0.3 else buffer.getvalue())

    def folder(path, rng, unpack=bytes, pack=bytes):
        before = (target := rng.choice(sorted(path.iterdir()))).read_bytes()
        target.write_bytes(pack(mutate(unpack(before), rng)))
        try:
            load(path)
        finally:
            target.write_bytes(before)

    cases = [
        *[lambda rng: file(mutate(rng.choice(dumps), rng))] * 8,
        *[lambda rng: file(mutate(npy(LOG), rng))] * 2,
        *[archive] * 2,
        lambda rng: file(mutate(framed, rng), "records"),
        lambda rng: file(write_records(tmp_path / "r", [mutate(record, rng)]).read_bytes(), "records"),
        lambda rng: folder(shards, rng, gzip.decompress, lambda data: gzip.compress(data, 1)),
        lambda rng: folder(store, rng),
    ]
    seconds, began = float(os.environ.get("STITCHRL_FUZZ_SECONDS", 0)), time.monotonic()
    for seed in itertools.takewhile(
        lambda seed: seed < 400 or time.monotonic() < began + seconds, itertools.count()
    ):
        faulthandler.dump_traceback_later(60, exit=True)  # a hang may be in C
        try:
            with contextlib.suppress(StitchError):
                cases[seed % len(cases)](random.Random(seed))
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        finally:
            faulthandler.cancel_dump_traceback_later()
    print(f"{seed + 1} cases")
    assert load(store).steps == 3 and pickles.loads(dumps[3], "the log")["rewards"] == [1, 0.5, 2, 0]
