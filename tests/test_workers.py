"""Environments in worker processes."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace

import gymnasium
import psutil
import pytest
from tasks import Valve, small, valve_id, valve_log

import stitchrl
from stitchrl.workers import Worker, WorkerDied, result


@pytest.fixture(scope="module")
def policy():
    return stitchrl.train(valve_log("discrete"), "bc", steps=20, **small("bc", "discrete"))


@pytest.fixture(autouse=True)
def no_worker_outlives_its_call():
    """Other tests, and the trackers of loky's semaphores, leave children of their own."""
    yield
    assert not [child for child in psutil.Process().children() if is_worker(child)]


def is_worker(process):
    return process.status() != psutil.STATUS_ZOMBIE and "loky.backend.popen" in " ".join(process.cmdline())


def failing(failure):
    def make():
        class Failing(gymnasium.Wrapper):
            def step(self, action):
                failure()

        return Failing(gymnasium.make("CartPole-v1"))

    return make


def test_workers_change_no_result(policy):
    here, there = (stitchrl.evaluate(policy, episodes=7, parallel=5, workers=count) for count in (0, 2))
    assert here == there and len(set(here.returns)) > 1


def test_what_a_simulator_prints_stays_out_of_the_results(policy, capfd):
    def make():
        print("Welcome")
        return Valve("discrete")

    assert (
        stitchrl.evaluate(policy, make, 2, workers=1).returns
        == stitchrl.evaluate(policy, valve_id("discrete"), 2).returns
    )
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("failure", "kind", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), stitchrl.StitchError, "died, with exit code -9"),
        (lambda: 1 / 0, ZeroDivisionError, "division by zero"),
    ],
)
def test_a_failed_worker_is_an_error(failure, kind, message):
    with pytest.raises(kind, match=message):
        stitchrl.collect(failing(failure), quality="random", steps=5, workers=1)


def test_one_environment_cannot_stand_for_several(policy):
    env = Valve("discrete")
    with pytest.raises(stitchrl.StitchError, match="a new environment on each call"):
        stitchrl.evaluate(policy, lambda: env, 2, workers=1)


def test_workers_follow_the_callers_registration(monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry, "CartPole-v1", replace(gymnasium.spec("CartPole-v1"), max_episode_steps=3)
    )
    assert stitchrl.collect("CartPole-v1", quality="random", steps=9, workers=1).lengths.tolist() == [3] * 3


def test_a_worker_outlasts_ctrl_c_and_growth_and_its_death_is_an_error(tmp_path, monkeypatch):
    def grow():
        sys.ballast = b"1" * 320_000_000  # loky replaces a worker that has grown by 300 MB
        time.sleep(1.1)

    (tmp_path / "random.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    with closing(Worker()) as worker:
        pid = result(worker.submit(os.getpid))
        result(worker.submit(signal.raise_signal, signal.SIGINT))  # on Windows, no process group shields it
        result(worker.submit(grow))
        assert result(worker.submit(os.getpid)) == pid and is_worker(psutil.Process(pid))
        psutil.Process(pid).kill()
        for _ in range(2):
            with pytest.raises(WorkerDied):
                result(worker.submit(os.getpid))


def test_a_busy_worker_ends_with_its_parent():
    script = (
        "import os, time; from stitchrl.workers import Worker, result; worker = Worker();"
        "result(worker.submit(int)); worker.submit(time.sleep, 600); time.sleep(0.2); os._exit(7)"
    )
    # The worker holds the same pipe, so this returns only once it is gone.
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60).returncode == 7
