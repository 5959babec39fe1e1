"""Both driving simulators for real, and the metrics against worked numbers."""

import json
import re
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
from tasks import small

import stitchrl
from stitchrl.cli import main
from stitchrl.envs.make import open_envs
from stitchrl.envs.telemetry import Telemetry
from stitchrl.evaluation.driving import driving_metrics, summarise
from stitchrl.evaluation.statistics import share_interval


def drive(speeds, collision=False, off_road=False, arrived=False):
    steps = [
        Telemetry(step / 2, (0.6 * v, 0.8 * v), 0.1, False, False, False) for step, v in enumerate(speeds)
    ]
    return [
        *steps[:-1],
        steps[-1]._replace(progress=0.5, collision=collision, off_road=off_road, arrived=arrived),
    ]


def test_one_drive_by_worked_numbers():
    # Accelerations of 2 and 4, so one jerk of 4. The impact's own are left out.
    outcome = summarise(drive([10, 11, 13, 2], collision=True))
    expected = dict(success=0, crash=1, collision=1, off_road=0, route_completion=0.5, speed=9)
    assert outcome == pytest.approx(expected | dict(acceleration=10**0.5, jerk=4))


def test_outcomes_over_several_drives():
    drives = [drive([5, 5, 5], arrived=True), drive([5, 5], off_road=True), drive([5, 5], True, arrived=True)]
    metrics = driving_metrics([*drives, drive([0, 0])])
    assert [metrics[name].mean for name in ("success", "crash", "collision", "off_road")] == [
        0.25,
        0.5,
        0.25,
        0.25,
    ]
    assert metrics["jerk"] == (0, None)  # only one drive is long enough
    assert driving_metrics([]) == {}


def test_shares_have_wilsons_interval():
    assert share_interval([False] * 20) == pytest.approx((0, 1.96**2 / (20 + 1.96**2)), abs=1e-4)


@pytest.mark.parametrize(
    ("env", "settings", "clip", "shape"),
    [
        ("highway-fast-v0", ["duration=5", "vehicles_count=5"], "clip.gif", (25,)),
        ("MetaDrive-v0", ["max_episode_steps=30", "map=S"], "clip.mp4", (259,)),
    ],
)
def test_from_log_to_evaluated_driver(env, settings, clip, shape, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    options = [word for setting in settings for word in ("--env-set", setting)]
    main(["collect", env, "--out", "log", "--quality", "driver", "--noise", "0.2", "--steps", "60", *options])
    log = stitchrl.load("log")
    assert log.task.observations.shape == shape and log.lengths.max() == int(settings[0].partition("=")[2])

    main(["train", "log", "--out", "run", "--steps", "20", "--set", "hidden=8"])
    capfd.readouterr()
    main(["evaluate", "run", "--episodes", "3", "--video", clip, "--json"])
    result = json.loads(capfd.readouterr().out)
    assert max(result["lengths"]) <= log.lengths.max()  # the run remembers the simulator's settings
    assert {"success", "collision", "off_road", "route_completion", "speed", "jerk"} <= result[
        "driving"
    ].keys()
    low, high = result["driving"]["success"]["interval"]
    assert low <= result["driving"]["success"]["mean"] <= high
    with imageio.get_reader(clip) as frames:
        first, *later = frames
    assert len(later) == result["lengths"][0] and first.std() > 5


def test_metadrive_is_evaluated_on_scenarios_that_no_log_has():
    def scenarios(**options):
        with open_envs(
            "MetaDrive-v0", 1, settings={"start_seed": 5, "num_scenarios": 3, "map": 1}, **options
        ) as (_, envs):
            return [envs.call("reset", {0: {"seed": seed}})[0][1]["env_seed"] for seed in (0, 1, 4)]

    assert scenarios() == [5, 6, 6]
    assert scenarios(held_out=True) == [8, 9, 12]
    with stitchrl.make_env("MetaDrive-v0", start_seed=5, num_scenarios=3, map=1) as env:
        assert env.reset(seed=0)[1]["env_seed"] == 8


def test_a_metadrive_log_does_not_depend_on_the_workers():
    options = dict(quality="driver", noise=0.3, steps=160, env_settings={"max_episode_steps": 40}, quiet=True)
    one, two = (stitchrl.collect("MetaDrive-v0", workers=workers, **options) for workers in (1, 2))
    assert one.fingerprint == two.fingerprint


def test_highways_driver_is_safer_than_keeping_on():
    def survives(choose):
        with stitchrl.make_env(
            "highway-fast-v0", duration=12, vehicles_density=1.5, vehicles_count=10
        ) as env:
            for seed in range(3):
                env.reset(seed=seed)
                while not any((outcome := env.step(choose(env)))[2:4]):
                    pass
                yield outcome[4]["driving"].arrived

    assert sum(survives(lambda env: env.get_wrapper_attr("driver_action")())) == 3
    assert sum(survives(lambda env: 3)) < 2


def test_a_dqn_learns_online_on_the_highway():
    settings = {"duration": 4, "vehicles_count": 2}
    log = stitchrl.collect("highway-fast-v0", steps=40, random_steps=10, env_settings=settings, quiet=True)
    assert (log.steps, log.task.environment.kwargs) == (40, {"config": settings})
    policy = stitchrl.train(log, steps=2, env_settings={"duration": 2}, **small("aem", "discrete"))
    assert np.max(stitchrl.evaluate(policy, episodes=2, workers=0).lengths) == 2


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("highway-fast-v0", {"lane_count": 2}, "Did you mean 'lanes_count'"),
        ("highway-fast-v0", {"other_vehicles_type": "antigravity.Car"}, "highway-env's own"),
        ("highway-fast", {"other_vehicles_type": "antigravity.Car"}, "with its version"),
        ("highway-fast-v0", {"lanes_count": 0}, "cannot make"),
        ("highway-fast-v0", {"duration": object()}, "must be numbers, text"),
        ("MetaDrive-v0", {"trafic": 1}, "trafic"),
        ("MetaDrive-v0", {"use_render": True}, "3D view"),
        ("CartPole-v1", {}, "built-in driver"),
    ],
)
def test_bad_settings_are_named(env, settings, message):
    with pytest.raises(stitchrl.StitchError, match=message):
        stitchrl.collect(env, quality="driver", steps=5, env_settings=settings, workers=1)


def test_the_tutorials_handover(tmp_path, monkeypatch, capsys):
    [script] = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/driving.md").read_text(), re.S
    )
    monkeypatch.chdir(tmp_path)
    log = stitchrl.collect(
        "highway-fast-v0", quality="random", steps=80, env_settings={"vehicles_count": 4}, workers=0
    )
    stitchrl.train(log, "aem", preset="driving", steps=2, out="runs/highway")
    exec(script, names := {})
    assert capsys.readouterr().out.startswith("Telemetry(") and names["agent"].uncertainty.disagreement > 1


def test_the_driver_gets_past_a_ramp_that_does_not_point_east():
    """In MetaDrive 0.4.3 as released, this scenario's exit lays solid lines across the road."""
    with stitchrl.make_env("MetaDrive-v0", traffic_density=0, held_out=False) as env:
        env.reset(seed=29)
        ended = False
        while not ended:
            _, _, terminated, truncated, info = env.step(env.get_wrapper_attr("driver_action")())
            ended = terminated or truncated
    assert info["driving"].arrived
