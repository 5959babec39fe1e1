"""Environments in worker processes."""

import os
import signal
from dataclasses import replace

import gymnasium
import psutil
import pytest
from tasks import Valve, small, valve_id, valve_log

import stitchrl


@pytest.fixture(scope="module")
def policy():
    return stitchrl.train(valve_log("discrete"), "bc", steps=20, **small("bc", "discrete"))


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
    assert not psutil.Process().children()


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
        (lambda: 1 / 0, RuntimeError, "ZeroDivisionError"),
    ],
)
def test_a_failed_worker_is_an_error(failure, kind, message):
    with pytest.raises(kind, match=message):
        stitchrl.collect(failing(failure), quality="random", steps=5, workers=1)
    assert not psutil.Process().children()


def test_one_environment_cannot_stand_for_several(policy):
    env = Valve("discrete")
    with pytest.raises(stitchrl.StitchError, match="a new environment on each call"):
        stitchrl.evaluate(policy, lambda: env, 2, workers=1)


def test_workers_follow_the_callers_registration(monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry, "CartPole-v1", replace(gymnasium.spec("CartPole-v1"), max_episode_steps=3)
    )
    assert stitchrl.collect("CartPole-v1", quality="random", steps=9, workers=1).lengths.tolist() == [3] * 3
