import shutil
import signal
import subprocess
import sys

import gymnasium
import minari
import numpy as np
import pytest
from tasks import Valve, small, valve_id, valve_log

import stitchrl
from stitchrl import StitchError
from stitchrl.collection.recording import Recording

KINDS = pytest.mark.parametrize("kind", ["discrete", "continuous"])
LEARNER = {"hidden": (32, 32), "batch_size": 64, "lr": 3e-3, "random_steps": 100, "noise_steps": 500}


def test_a_log_replays_in_its_environment(tmp_path):
    data = stitchrl.collect("CartPole-v1", tmp_path / "log", quality="random", steps=200, seed=7)
    env = gymnasium.make("CartPole-v1")
    for index in range(data.episodes):
        episode, (seen, _) = data.episode(index), env.reset(seed=data.recipe["first_episode_seed"] + index)
        for logged, action in zip(episode.observations, episode.actions, strict=True):
            np.testing.assert_array_equal(logged, seen)
            seen, _, terminated, _, _ = env.step(action)
        np.testing.assert_array_equal(data.final_observations[index], seen)
        assert episode.terminated == terminated

    saved = stitchrl.load(tmp_path / "log")
    assert (saved.fingerprint, saved.steps, saved.task.environment.id) == (
        data.fingerprint,
        200,
        "CartPole-v1",
    )
    assert (saved.recipe["source"], saved.recipe["seed"]) == ("random", 7)
    assert minari.MinariDataset(tmp_path / "log" / "data").total_steps == 200
    assert [file.name for file in tmp_path.iterdir()] == ["log"]


@KINDS
def test_the_qualities_are_in_order(kind):
    means = {
        quality: stitchrl.collect(
            valve_id(kind),
            quality=quality,
            steps=2100,
            learner_steps=2100,
            **({} if quality == "random" else LEARNER),
        ).returns.mean()
        for quality in ("random", "medium-replay", "medium", "expert")
    }
    assert means["random"] < min(means["medium"], means["medium-replay"])
    assert max(means["medium"], means["medium-replay"]) < means["expert"]


def test_a_runs_log_holds_its_actions(tmp_path):
    stitchrl.train(valve_log("continuous"), "dt", steps=20, out=tmp_path, **small("dt", "continuous"))
    data = stitchrl.collect(valve_id("continuous"), policy=tmp_path, steps=60, target_return=-5)
    agent, rewards = stitchrl.load_policy(tmp_path, target_return=-5).start(20), None
    for time in range(3):
        actions, rewards = agent.act(data.observations[time::3], rewards), data.rewards[time::3]
        np.testing.assert_allclose(data.actions[time::3], actions, rtol=1e-4)


def test_logs_of_different_seeds_share_no_episodes():
    logs = [
        stitchrl.collect("CartPole-v1", quality="random", steps=200, seed=np.int64(seed)) for seed in (0, 1)
    ]
    assert not np.isin(logs[0].observations[:, 0], logs[1].observations[:, 0]).any()


def test_a_learner_whose_log_was_deleted_starts_afresh(tmp_path, monkeypatch):
    def collect(out):
        return stitchrl.collect(valve_id("discrete"), out, steps=300, **LEARNER)

    add = Recording.add
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(
            Recording, "add", lambda self, episode: exit() if self.steps > 250 else add(self, episode)
        )
        collect(tmp_path / "log")
    assert "unfinished_log" in [finding.kind for finding in stitchrl.inspect(tmp_path / "log").findings]
    shutil.rmtree(tmp_path / "log")
    assert collect(tmp_path / "log").fingerprint == collect(None).fingerprint


@KINDS
@pytest.mark.parametrize("quality", ["random", "medium-replay", "medium", "expert"])
@pytest.mark.parametrize(
    "blow", [lambda: signal.raise_signal(signal.SIGINT), lambda: exit()], ids=["ctrl-c", "exit"]
)
def test_an_interrupted_collection_resumes_exactly(kind, quality, blow, tmp_path, monkeypatch):
    settings = {"quality": quality, "steps": 500, "learner_steps": 500} | (
        {} if quality == "random" else LEARNER
    )
    whole, add, calls = stitchrl.collect(valve_id(kind), **settings), Recording.add, []

    def add_then_stop(self, episode):
        add(self, episode)
        calls.append(episode)
        if len(calls) % 80 == 0:
            blow()

    monkeypatch.setattr(Recording, "add", add_then_stop)
    for stops in range(20):  # noqa: B007
        try:
            resumed = stitchrl.collect(valve_id(kind), tmp_path / "log", **settings)
            break
        except KeyboardInterrupt, SystemExit:
            assert quality in ("medium", "expert") or stitchrl.load(tmp_path / "log").steps > 0
    assert stops >= 2
    assert resumed.fingerprint == stitchrl.load(tmp_path / "log").fingerprint == whole.fingerprint


def test_taxis_masks_and_numbered_states_reach_the_policy():
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    data = stitchrl.collect(taxi, quality="medium-replay", steps=600, **LEARNER)
    assert data.observations.shape == (600, 500)
    assert not data.action_masks.all()
    policy = stitchrl.train(data, "dqn", steps=5)
    assert min(stitchrl.evaluate(policy, episodes=5).returns) >= -200  # a forbidden pick-up costs 10


def test_tuple_observations():
    data = stitchrl.collect("Blackjack-v1", policy=lambda seen: int(seen[0] < 17), steps=2000)
    policy = stitchrl.train(data, "bc", steps=300, hidden=32)
    assert policy.start(2).act([(16, 10, 0), (17, 10, 0)]).tolist() == [1, 0]
    assert stitchrl.evaluate(policy, episodes=1000).mean_return == pytest.approx(
        data.returns.mean(), abs=0.15
    )


def test_a_functions_environment_keeps_its_settings_unless_it_is_wrapped():
    def heavy():
        return gymnasium.make("Pendulum-v1", g=12.0, max_episode_steps=7)

    data = stitchrl.collect(heavy, quality="random", steps=20)
    assert data.task.environment.kwargs == {"g": 12.0, "max_episode_steps": 7}
    assert stitchrl.evaluate(stitchrl.train(data, "bc", steps=1), episodes=1).lengths == [7]
    wrapped = stitchrl.collect(
        lambda: gymnasium.wrappers.ClipReward(heavy(), -1, 0), quality="random", steps=9
    )
    assert wrapped.task.environment is None


def test_an_existing_log_is_never_replaced_by_another(tmp_path):
    env, log = valve_id("discrete"), tmp_path / "log"
    first = stitchrl.collect(env, log, policy=lambda _: 4, steps=9)
    for other in ({"policy": lambda _: 5}, {"quality": "random"}):
        with pytest.raises(StitchError, match="holds a log"):
            stitchrl.collect(env, log, steps=9, **other)
    with pytest.raises(StitchError, match="did not make"):
        stitchrl.collect(env, tmp_path, quality="random")
    assert stitchrl.load(log).fingerprint == first.fingerprint


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quality": "expret"}, "Did you mean 'expert'"),
        ({"quality": "random", "policy": abs}, "not both"),
        ({"quality": "random", "lr": 1}, "setting 'lr'"),
        ({"policy": lambda _: 4.5}, "answered 4.5"),
        ({"policy": lambda _: None}, "answered None"),
        ({"quality": "random", "noise": 2}, "from 0 to 1"),
        ({"policy": object()}, "not a object"),
        ({"steps": 0}, "steps must be"),
    ],
)
def test_mistakes_are_named_and_leave_nothing_behind(arguments, message, tmp_path):
    with pytest.raises(StitchError, match=message):
        stitchrl.collect(lambda: Valve("discrete"), tmp_path / "log", **arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("checkpoint", [True, False])
def test_a_run_with_the_staging_folders_name_is_left_alone(checkpoint, tmp_path):
    run = tmp_path / "z.unfinished"
    stitchrl.train(valve_log("discrete"), "bc", steps=2, out=run, hidden=8)
    if not checkpoint:
        (run / "checkpoint.safetensors").unlink()
    before = {file: file.read_bytes() for file in run.iterdir()}
    with pytest.raises(StitchError, match=r"z\.unfinished holds something that `collect` did not make"):
        stitchrl.collect(valve_id("discrete"), tmp_path / "z", quality="random", steps=9)
    assert {file: file.read_bytes() for file in run.iterdir()} == before


def test_a_file_put_into_the_staging_folder_stays(tmp_path):
    notes = tmp_path / "z.unfinished/notes.txt"
    stitchrl.collect(valve_id("discrete"), tmp_path / "z", policy=lambda _: notes.write_text("mine"), steps=3)
    assert list(notes.parent.iterdir()) == [notes]


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and resource limits")
def test_a_full_disk_and_a_kill_leave_nothing_behind(tmp_path):
    """Each blow falls in a fork, so that PyTorch is imported once."""
    script = """
import os, resource, signal, stitchrl
from stitchrl.cli import main
stitchrl.collect
def collect(blow):
    if not (child := os.fork()):
        blow()
        main("collect Pendulum-v1 --out log --quality random --steps 3000".split())
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
def kill():
    sync = os.fsync
    os.fsync = lambda file: os.kill(os.getpid(), 9) if os.fstat(file).st_size > 5000 else sync(file)
collect(kill)
collect(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)))
collect(kill)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["-9", "2", "-9"], done.stderr
    assert "Free some space" in done.stderr and "Traceback" not in done.stderr
    resumed = stitchrl.collect("Pendulum-v1", tmp_path / "log", quality="random", steps=3000)
    assert resumed.fingerprint == stitchrl.collect("Pendulum-v1", quality="random", steps=3000).fingerprint
    assert sorted(path.name for path in tmp_path.rglob("*")) == [
        "data",
        "log",
        "main_data.hdf5",
        "metadata.json",
    ]
