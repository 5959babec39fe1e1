"""Logs whose frames stay on disk, against the same logs in memory."""

import hashlib
import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from atari_files import BREAKOUT, random_games
from hypothesis import given, settings
from hypothesis import strategies as st

import stitchrl
from stitchrl import Dataset, StitchError
from stitchrl.data import frame_store
from stitchrl.data.atari import episode
from stitchrl.data.audit.audit import check
from stitchrl.data.readers import memory
from stitchrl.data.storage import frames


def games(lengths, seed=0):
    for index, game in enumerate(random_games([steps + 1 for steps in lengths], seed)):
        shown, lives = game.frames[: -1 if index % 2 else None], 9 - np.arange(len(game.frames)) // 3
        yield episode("Breakout", shown, BREAKOUT[game.actions[1:]], game.rewards[1:], index % 3 == 0, lives)


def stored(path, parts):
    frame_store.write(path, parts)
    return stitchrl.load(path)


def assert_holds(data, episodes):
    assert data.on_disk and data.task == episodes[0].task
    for name in ("observations", "actions", "rewards", "action_masks", "life_lost", "lengths", "terminated",
                 "final_observations", "has_final"):  # fmt: skip
        expected = np.concatenate([getattr(part, name) for part in episodes])
        np.testing.assert_array_equal(np.asarray(getattr(data, name)), expected, err_msg=name, strict=True)


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=4), min_size=1, max_size=3), st.data())
def test_joined_and_filtered_stores_hold_their_episodes(tmp_path_factory, lengths, draw):
    folder = tmp_path_factory.mktemp("stores")
    logs = [list(games(own, seed)) for seed, own in enumerate(lengths)]
    for index, log in enumerate(logs):
        data = stored(folder / str(index), log)
        assert isinstance(data.observations, np.memmap) and not data.observations.flags.writeable
        assert_holds(data, log)
    episodes, data = [part for log in logs for part in log], stitchrl.load(folder)
    for _ in range(2):
        keep = draw.draw(st.lists(st.integers(0, len(episodes) - 1), min_size=1, max_size=6))
        episodes, data = [episodes[index] for index in keep], data.filter(keep)
        assert_holds(data, episodes)
    assert data.action_masks.strides[0] == 0

    plain = np.concatenate([part.observations for part in episodes])
    rows = np.random.default_rng(0).integers(-data.steps, data.steps, (3, 4))
    for index in (rows, rows[0, 0], rows[:0], draw.draw(st.slices(data.steps))):
        np.testing.assert_array_equal(data.observations[index], plain[index], strict=True)
    with pytest.raises(IndexError):
        data.observations[[data.steps]]

    data.save(folder / "saved")
    assert_holds(again := stitchrl.load(folder / "saved"), episodes)
    assert again.fingerprint == data.fingerprint == stored(folder / "direct", episodes).fingerprint


def test_the_fingerprint_sees_one_pixel_and_one_life(tmp_path):
    (game,) = games([5])
    changed = game.observations.copy()
    changed[3, 40, 40] += 1
    versions = [game, replace(game, observations=changed), replace(game, life_lost=~game.life_lost)]
    assert len({stored(tmp_path / str(i), [part]).fingerprint for i, part in enumerate(versions)}) == 3


def test_no_operation_reads_the_frames_into_memory(tmp_path, monkeypatch):
    frame_store.write(tmp_path / "log", games([200] * 50))
    tracemalloc.start()
    with monkeypatch.context() as patch:
        patch.setattr(frames, "digests", None)  # nor hashes them again
        data = stitchrl.load(tmp_path / "log")
        check(data)
        both = Dataset.join(data.split(0.5)).filter(lambda played: len(played.observations))
        assert data.fingerprint != both.fingerprint and not stitchrl.inspect(both).findings
        both.save(tmp_path / "copy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.observations.nbytes / 4
    assert stitchrl.inspect([data, both]).findings[0].kind == "repeated_episodes"

    monkeypatch.setattr(frames, "LARGE", 0)
    monkeypatch.setattr(memory, "available", lambda: 1 << 20)
    with pytest.raises(StitchError, match="memory is free"):
        np.asarray(both.observations)


def test_a_store_joins_a_log_in_memory(tmp_path):
    first, second = games([6, 4])
    other = Dataset.join([replace(second, life_lost=None, action_masks=None)])
    both = Dataset.join([stored(tmp_path / "log", [first]), other])
    both.save(tmp_path / "both")
    both = stitchrl.load(tmp_path / "both")
    np.testing.assert_array_equal(both.episode(1).observations, second.observations)
    np.testing.assert_array_equal(both.episode(1).actions, second.actions)
    assert both.action_masks.sum(1).tolist() == [4] * 6 + [18] * 4
    assert both.life_lost.tolist() == [*first.life_lost, *[False] * 4]


def test_lives_survive_a_save_in_memory(tmp_path, assert_same):
    (data := Dataset.join(list(games([7, 5])))).save(tmp_path / "log")
    assert_same(stitchrl.load(tmp_path / "log"), data)
    assert data.life_lost.sum() == 3


def test_a_failed_write_leaves_nothing_and_replaces_nothing(tmp_path):
    def interrupted():
        yield from games([3])
        assert not (tmp_path / "log").exists()
        raise KeyboardInterrupt

    (game,) = games([3])
    with pytest.raises(KeyboardInterrupt):
        frame_store.write(tmp_path / "log", interrupted())
    for parts in ([], [game, replace(game, life_lost=None)], [replace(game, life_lost=game.life_lost[1:])]):
        with pytest.raises(StitchError):
            frame_store.write(tmp_path / "log", parts)
    assert not any(tmp_path.iterdir())
    with pytest.raises(StitchError, match="replaces nothing"):
        stored(tmp_path / "log", [game]).save(tmp_path / "log", overwrite=True)


def test_damage_and_another_game_are_refused(tmp_path):
    frame_store.write(tmp_path, games([3, 4]))
    with pytest.raises(StitchError, match="a log of Breakout, not of Pong"):
        stitchrl.load(tmp_path, env="Atari/Pong-v0")
    for name, damage, message in [
        ("observations.bin", lambda data: data[:-1], "observations.bin has 49,391 bytes"),
        ("actions.bin", lambda data: b"\x12" + data[1:], "actions do not fit"),
        ("lengths.bin", lambda data: b"\x05" + data[1:], "episodes do not fit"),
        ("frames.json", lambda data: data.replace(b'version": ', b'version": 9'), "newer stitchrl"),
    ]:
        (tmp_path / name).write_bytes(damage(content := (tmp_path / name).read_bytes()))
        with pytest.raises(StitchError, match=message):
            stitchrl.load(tmp_path)
        (tmp_path / name).write_bytes(content)


def test_format_version_1(tmp_path):
    """Written out byte by byte. A later format must still read this, and give the same fingerprint."""
    pixels = bytes(range(256)) * 3
    files = {
        "observations": pixels,
        "actions": bytes.fromhex("0100000000000000 0000000000000000 0100000000000000"),
        "rewards": bytes.fromhex("0000803f 00000000 000000c0"),
        "action_masks": b"\xc0\x80\x40",
        "life_lost": b"\0\1\0",
        "lengths": bytes.fromhex("0200000000000000 0100000000000000"),
        "terminated": b"\1\0",
        "final_observations": b"\7" * 256 + bytes(256),
        "has_final": b"\1\0",
        "frame_digests": hashlib.sha256(pixels[:512]).digest() + hashlib.sha256(pixels[512:]).digest(),
    }
    header = """{"format_version": 1, "steps": 3, "episodes": 2, "optional": ["action_masks", "life_lost"],
        "task": {"observations": {"shape": [16, 16], "dtype": "uint8"}, "actions": {"kind": "discrete",
        "labels": [2, 5]}}, "sequential": true, "recipe": {}, "converted_from": null, "other_rows": {},
        "findings": []}"""
    (tmp_path / "frames.json").write_text(header)
    for name, content in files.items():
        (tmp_path / f"{name}.bin").write_bytes(content)
    data = stitchrl.load(tmp_path)
    assert data.returns.tolist() == [1, -2] and data.episode(0).actions.tolist() == [5, 2]
    assert data.action_masks.tolist() == [[True, True], [True, False], [False, True]]
    assert data.observations[2, 1, 3] == 19 and data.life_lost.tolist() == [False, True, False]
    assert data.fingerprint == "b2504dc81bef53fd45a46469bb1c7a36802c139d34f4b7434a734b868b723b19"

    frame_store.write(tmp_path / "again", [replace(data, frame_digests=None)])
    assert {path.stem: path.read_bytes() for path in (tmp_path / "again").glob("*.bin")} == files
    assert json.loads((tmp_path / "again/frames.json").read_text()).keys() >= json.loads(header).keys()
