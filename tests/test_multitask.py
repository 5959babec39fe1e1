"""One policy for tasks of different sizes."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors import safe_open
from tasks import play_along, same_weights, small, valve_id, valve_log

import stitchrl
from stitchrl.cli import main
from stitchrl.policy.multitask import MultiTaskPolicy
from stitchrl.runs.logs import LogRecord

KINDS = ("discrete", "continuous")
ALGOS = ("edt", "dt", "iql")


def train(algo, logs=None, **settings):
    logs = logs or [valve_log(kind, skilled=True) for kind in KINDS]
    return stitchrl.train(logs, algo, **small(algo, "discrete") | settings)


def other_log(width, steps=40):
    random = np.random.default_rng(width)
    return stitchrl.Dataset.from_arrays(
        observations=random.normal(size=(steps, width)),
        actions=random.normal(size=(steps, 2)),
        rewards=random.normal(size=steps),
        terminals=np.arange(steps) % 10 == 9,
    )


@pytest.mark.parametrize("algo", ALGOS)
def test_one_body_learns_both_tasks(algo):
    policy = train(algo, steps=500, lr=3e-3)
    scores = stitchrl.evaluate(policy, episodes=30, quiet=True)
    assert list(scores.tasks) == [valve_id(kind) for kind in KINDS] and scores.normalized_score is None
    assert all(task.mean_return > -200 for task in scores.tasks.values())  # random play loses about 1,000
    first, second = (set(task.actor.parameters()) for task in policy.values())
    assert first & second and first - second


@pytest.mark.parametrize("algo", ALGOS)
def test_resuming_and_reloading(algo, tmp_path):
    logs, settings = {"long": other_log(3, 400), "short": other_log(5)}, dict(schedule="constant", warmup=0)
    whole = train(algo, logs, steps=6, **settings)
    train(algo, logs, steps=1, out=tmp_path, **settings)
    train(algo, logs, steps=6, out=tmp_path, **settings)
    loaded = MultiTaskPolicy.load(tmp_path)
    for task, data in logs.items():
        seen, one = data.observations[:12].reshape(6, 2, -1), stitchrl.load_policy(tmp_path, task=task)
        assert same_weights(loaded[task], one)
        assert (
            same_weights(one, whole[task]) and (play_along(one, seen) == play_along(whole[task], seen)).all()
        )


def test_the_body_is_stored_once(tmp_path):
    train("edt", steps=1).save(tmp_path / "policy")
    with safe_open(tmp_path / "policy", "pt") as file:
        assert {name[0] for name in file.keys() if ".blocks." in name} == {"0"}  # noqa: SIM118


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    envs = {"hopper": "Hopper-v4", "walker": "Walker2d-v4", "cheetah": "HalfCheetah-v4"}
    for name, env in envs.items():
        log = stitchrl.collect(env, quality="random", steps=30, quiet=True)
        replace(log, task=log.task.model_copy(update={"environment": None})).save(name)
    command = ["train", *envs, "--steps", "2", "--set", "width=8"]

    main([*command, "--out", "unnamed"])
    assert list(MultiTaskPolicy.load("unnamed")) == list(envs)  # though two of them have equal sizes
    main([*command, "--out", "run", *(word for env in envs.values() for word in ("--env", env))])
    main(["evaluate", "run", "--episodes", "2", "--max-steps", "5", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert list(result["tasks"]) == list(envs.values())
    scores = [task["normalized_score"] for task in result["tasks"].values()]
    assert result["normalized_score"] == pytest.approx(np.mean(scores))
    main(["evaluate", "run", "--task", "Hopper-v4", "--episodes", "2", "--max-steps", "5", "--json"])
    assert json.loads(capsys.readouterr().out) == result["tasks"]["Hopper-v4"]


def test_logs_of_one_task_are_still_joined():
    assert isinstance(train("dt", [other_log(3), other_log(3, 60)], steps=1), stitchrl.Policy)


def test_each_task_remembers_its_log(tmp_path):
    logs = {
        "masked": replace(valve_log("discrete"), action_masks=np.ones((3000, 3), bool)),
        "a/b": other_log(3),
    }
    train("dt", logs, steps=1, out=tmp_path)
    records = [LogRecord.beside(tmp_path, task) for task in logs]
    assert [(record.masked, record.fingerprint) for record in records] == [
        (True, logs["masked"].fingerprint),
        (False, logs["a/b"].fingerprint),
    ]
    assert list(train("dt", {"only": other_log(3)}, steps=1)) == ["only"]


def test_mistakes_are_named(tmp_path):
    logs = [other_log(3), other_log(5)]
    policy = train("dt", logs, steps=1, out=tmp_path)
    for message, mistake in {
        "td3bc cannot learn from several tasks at once. Use one of: dt, edt, iql": lambda: stitchrl.train(
            logs, "td3bc"
        ),
        "one for each log": lambda: train("dt", logs, env=["Hopper-v4"] * 3),
        "hidden needs two widths": lambda: train("iql", logs, hidden=8),
        "holds another run": lambda: train("dt", logs[::-1], steps=1, out=tmp_path),
        "has several tasks": lambda: stitchrl.load_policy(tmp_path),
        "Did you mean 'task0'": lambda: stitchrl.load_policy(tmp_path, task="task00"),
        "There is no task": lambda: policy["walker"],
        "is for one task": lambda: stitchrl.evaluate(policy, "Hopper-v4"),
    }.items():
        with pytest.raises(stitchrl.StitchError, match=message):
            mistake()
