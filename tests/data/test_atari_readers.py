"""The readers of published Atari logs, on files written to their layouts."""

import gzip
import json
import os
import tracemalloc
import warnings

import gymnasium
import minari
import numpy as np
import pytest
from atari_files import BREAKOUT, example, random_games, unplugged_features, write_dqn_replay, write_records
from hypothesis import given, settings
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer

import stitchrl
from stitchrl import StitchError
from stitchrl.data.readers import dqn_replay
from stitchrl.envs import atari

SHARD = "run_1-00000-of-00050"


@pytest.fixture(autouse=True, scope="module")
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STITCHRL_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder / "frames"


def kinds(data):
    return {finding.kind for finding in stitchrl.inspect(data).findings}


def assert_holds(data, games):
    """In any order."""
    found = sorted(map(data.episode, range(data.episodes)), key=lambda episode: episode.rewards[0])
    assert len(found) == len(games)
    for episode, game in zip(found, sorted(games, key=lambda game: game.rewards[0]), strict=True):
        np.testing.assert_array_equal(episode.observations, game.frames)
        np.testing.assert_array_equal(episode.actions, BREAKOUT[game.actions])
        np.testing.assert_array_equal(episode.rewards, game.rewards)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=7), st.integers(12, 50), st.data())
def test_dqn_replay_never_invents_or_loses_a_step(tmp_path_factory, lengths, capacity, draw):
    folder, games = tmp_path_factory.mktemp("dqn") / "Breakout/1/replay_logs", random_games(lengths)
    written = write_dqn_replay(folder, games, capacity)
    frames, actions, rewards = map(np.concatenate, zip(*games, strict=True))
    game_of, rows = np.repeat(np.arange(len(games)), lengths), np.arange(sum(lengths))
    rows += 3 * (game_of + 1)  # each step's place among all that entered the ring
    laps = [rows[played - 1] // capacity for played in written]
    if laps == list(range(len(laps))) and (rows[-1] + 1) % capacity:  # no shard was skipped
        data = stitchrl.load(folder.parents[1])
        assert_holds(data, games)
        assert data.terminated.all() and data.source.other_rows == {"padding": 3 * len(games)}

    chosen = draw.draw(st.sets(st.sampled_from(range(len(written))), min_size=1))
    held = np.isin(rows // capacity, [laps[k] for k in chosen]) & ((rows + 1) % capacity > 0)
    if not (rows[-1] + 1) % capacity:  # the last shard's cursor is back at 0
        held &= (
            rows // capacity != laps[-1]
            if laps.count(laps[-1]) == 1
            else ((rows // capacity != laps[-1]) | (len(written) - 2 in chosen))
        )
    if not held.any():
        return
    data = stitchrl.load([folder / f"$store$_action_ckpt.{k}.gz" for k in chosen])
    steps = np.array([np.flatnonzero(rewards == reward).item() for reward in data.rewards])
    assert len(set(steps)) == len(steps) and set(steps) >= set(np.flatnonzero(held))
    np.testing.assert_array_equal(data.observations, frames[steps])
    np.testing.assert_array_equal(data.actions, BREAKOUT[actions[steps]])
    for piece, terminated in zip(np.split(steps, data.offsets[1:-1]), data.terminated, strict=True):
        assert (np.diff(piece) == 1).all() and game_of[piece[0]] == game_of[piece[-1]]
        assert terminated == (piece[-1] + 1 in np.cumsum(lengths))


@pytest.fixture
def replay(tmp_path):
    write_dqn_replay(folder := tmp_path / "Breakout/1/replay_logs", random_games([9, 20, 8]), 24)
    return folder


def test_dqn_replay_as_a_task(replay, monkeypatch):
    monkeypatch.setattr(dqn_replay, "MAX_STEPS", 20)
    data = stitchrl.load(replay)
    assert dict(zip(data.lengths, data.terminated, strict=True)) == {9: True, 20: False, 8: True}
    assert isinstance(data.observations, np.memmap) and data.life_lost is None
    assert data.task.environment == atari.environment("Breakout") and data.task.actions.size == 18
    assert np.flatnonzero(data.action_masks[5]).tolist() == BREAKOUT.tolist()
    assert kinds(data) == {"clipped_rewards"}
    assert "partial_games" in kinds(stitchrl.load(replay / "*_ckpt.0.gz"))


def test_conversion_is_reused_but_never_stale(replay, cache, capsys):
    first = stitchrl.load(replay)
    assert "Converting" in capsys.readouterr().err
    assert stitchrl.load(replay).observations.filename == first.observations.filename
    assert not capsys.readouterr().err

    store = first.observations.filename.parent
    (notes := cache / f"{store.name}-notes").mkdir()
    times = {file: file.stat() for file in replay.iterdir()}
    write_dqn_replay(replay, games := random_games([9, 20, 8], seed=1), 24)
    for file, stat in times.items():
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert_holds(second := stitchrl.load(replay), games)
    assert not store.exists() and notes.exists()

    (second.observations.filename.parent / "rewards.bin").unlink()
    with pytest.raises(StitchError, match="Delete that folder"):
        stitchrl.load(replay)


def test_the_game_comes_from_the_folder_or_env(replay, tmp_path):
    with pytest.raises(StitchError, match="of Atari/Breakout-v0, not of Atari/Pong-v0"):
        stitchrl.load(replay, env="Atari/Pong-v0")
    with pytest.raises(StitchError, match="--reward does not apply"):
        stitchrl.load(replay, reward="score")
    moved = replay.rename(tmp_path / "shards")
    with pytest.raises(StitchError, match="does not tell its game"):
        stitchrl.load(moved)
    assert stitchrl.load(moved, env="Atari/Breakout-v0").steps == 37
    with pytest.raises(StitchError, match="action 3, but those of Freeway are 0 to 2"):
        stitchrl.load(moved, env="Atari/Freeway-v0")


@pytest.mark.parametrize("damage", ["missing", "cut", "short", "crc", "pickle", "length"])
def test_a_damaged_shard_leaves_nothing_in_the_cache(replay, cache, damage):
    frames, actions = (replay / f"$store$_{name}_ckpt.1.gz" for name in ("observation", "action"))
    content = frames.read_bytes()
    if damage == "missing":
        actions.unlink()
    elif damage in ("pickle", "length"):
        with gzip.open(actions, "wb") as file:
            np.save(file, np.array([{}] * 24) if damage == "pickle" else np.zeros(23, np.int32))
    else:
        short = gzip.compress(gzip.decompress(content)[:-9])
        frames.write_bytes({"cut": content[:-30], "short": short, "crc": content[:-8] + bytes(8)}[damage])
    before = {*cache.glob("*/")}
    with pytest.raises(StitchError, match=r"ckpt\.1\.gz is (missing|damaged)"):
        stitchrl.load(replay)
    assert {*cache.glob("*/")} == before


def test_an_unusable_cache_is_named(replay, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STITCHRL_CACHE", str(tmp_path / "file"))
    with pytest.raises(StitchError, match="Set STITCHRL_CACHE"):
        stitchrl.load(replay)


def test_conversion_holds_a_few_games_at_a_time(tmp_path):
    write_dqn_replay(tmp_path / "Breakout", random_games([40] * 100), 3000)
    atari.legal_actions("Breakout")
    tracemalloc.start()
    data = stitchrl.load(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert data.steps == 4000 and peak < data.observations.nbytes / 6


@pytest.mark.parametrize(("gzipped", "packed"), [(True, True), (False, False)])
def test_unplugged(tmp_path, gzipped, packed):
    games = random_games([6, 1, 9, 5])
    games[2].rewards[-1] = 0  # so its last row is only the final frame
    records = [example(unplugged_features(game, index < 3), packed) for index, game in enumerate(games)]
    write_records(tmp_path / "Breakout" / SHARD, records[:2], gzipped)
    write_records(tmp_path / "Breakout/run_1-00001-of-00050", records[2:], gzipped)
    data = stitchrl.load(tmp_path)
    assert_holds(data, [*games[:2], type(games[2])(*(column[:-1] for column in games[2])), games[3]])
    assert data.terminated.tolist() == [True, True, True, False]
    assert data.has_final.tolist() == [False, False, True, False]
    np.testing.assert_array_equal(data.final_observations[2], games[2].frames[-1])
    assert isinstance(data.observations, np.memmap) and not kinds(data)

    write_records(tmp_path / "Breakout/run_2-00000-of-00050", records[:1], gzipped)
    assert stitchrl.load(tmp_path).steps == data.steps + 6


def test_unplugged_is_told_by_content_and_checked(tmp_path):
    features = unplugged_features(random_games([6])[0])

    def load(gzipped=True, **changes):
        record = example({name: values for name, values in (features | changes).items() if len(values)})
        return stitchrl.load(write_records(tmp_path / "log", [record], gzipped), env="Atari/Breakout-v0")

    assert kinds(load(episode_return=[99.0])) == {"other_returns"}
    for changes, message in [
        ({"discounts": []}, "has no discounts"),
        ({"actions": [0] * 5}, "6 observations, 5 actions"),
        ({"actions": [-1] * 6}, "the action -1"),
        ({"unclipped_rewards": [np.nan] * 6}, "NaN"),
        ({"observations": [b"not a picture"] * 6}, "damaged"),
    ]:
        with pytest.raises(StitchError, match=message):
            load(**changes)
    for gzipped in (False, True):
        assert load(gzipped).steps == 6
        content = (tmp_path / "log").read_bytes()
        for broken in (content[:-9], content[:-20] + bytes([content[-20] ^ 1]) + content[-19:]):
            (tmp_path / "log").write_bytes(broken)
            with pytest.raises(StitchError, match="damaged"):
                stitchrl.load(tmp_path / "log", env="Atari/Breakout-v0")


@pytest.fixture(scope="module")
def breakout():
    """A real game's first steps, as Minari's generator plays it."""
    import ale_py  # noqa: F401 (it registers its ids)

    env, rng = gymnasium.make("ALE/Breakout-v5", repeat_action_probability=0), np.random.default_rng(0)
    seen, actions = [env.reset(seed=0)], rng.integers(4, size=70)
    seen += [env.step(action)[::4] for action in actions]
    lives = np.array([info["lives"] for _, info in seen])
    assert lives[-1] < lives[0]
    return env, np.array([screen for screen, _ in seen]), actions, lives


@pytest.mark.parametrize("jpeg", [False, True])
@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_minari(tmp_path, monkeypatch, breakout, data_format, jpeg):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, screens, actions, lives = breakout
    buffers = [
        EpisodeBuffer(
            observations=screens[: steps + 1],
            actions=actions[:steps],
            rewards=[7.0] * steps,
            terminations=[False] * (steps - 1) + [steps == 70],
            truncations=[False] * (steps - 1) + [steps != 70],
            infos={"lives": lives[: steps + 1]} if jpeg else {},
        )
        for steps in (70, 2)
    ]
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(
            "atari/breakout/expert-v0", buffers, env, data_format=data_format, jpeg_encoding=jpeg
        )
    data = stitchrl.load("atari/breakout/expert-v0")
    assert data.on_disk and data.task.environment.id == "Atari/Breakout-v0" and "shrunk_frames" in kinds(data)
    assert data.returns.tolist() == [490, 14] and data.terminated.tolist() == [True, False]
    np.testing.assert_array_equal(data.actions[:70], BREAKOUT[actions])
    frames = np.concatenate([data.observations[:70], data.final_observations[:1]])
    assert np.abs(frames.astype(int) - atari.shrink(screens)).mean() <= jpeg
    assert (
        data.life_lost[:70].tolist() == (lives[1:] < lives[:-1]).tolist() if jpeg else data.life_lost is None
    )

    if data_format == "hdf5":
        raw = stitchrl.load("atari/breakout/expert-v0", env="ALE/Breakout-v5")
        assert raw.observations.shape == (72, 210, 160, 3)
        path = tmp_path / "atari/breakout/expert-v0/data/metadata.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"total_episodes": 3}))
        with pytest.raises(StitchError, match="2 of its 3 episodes"):
            stitchrl.load(path)
