"""A run's folder loses nothing: neither a user's files nor finished work."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from tasks import same_weights, small, valve_log

import stitchrl
from stitchrl import StitchError, files, storage
from stitchrl.runs.folder import snapshots
from stitchrl.training.update import Update


def train(out, algo="bc", log=300, **settings):
    data = valve_log("discrete", steps=log)
    return stitchrl.train(data, algo, out=out, **small(algo, "discrete", batch_size=4, **settings))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_finished_run_without_its_checkpoint_is_still_that_run(tmp_path, monkeypatch):
    first = train(tmp_path, steps=3)
    (tmp_path / "checkpoint.safetensors").unlink()
    shutil.copy(tmp_path / "policy.safetensors", tmp_path / "policy-2024-best.safetensors")
    before = contents(tmp_path)
    monkeypatch.delattr(Update, "run")
    for change, message in [
        ({"seed": 1}, "seed was"),
        ({"log": 90}, "data was"),
        ({"steps": 5}, "checkpoint is gone"),
    ]:
        with pytest.raises(StitchError, match=message):
            train(tmp_path, **{"steps": 3} | change)
    assert same_weights(train(tmp_path, steps=3), first)
    assert (contents(tmp_path), snapshots(tmp_path)) == (before, [])


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "policy.safetensors", "log.json"])
def test_a_users_file_under_one_of_our_names_is_kept(name, tmp_path):
    train(tmp_path, steps=1)
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(StitchError, match=name):
        train(tmp_path, steps=2)
    assert (tmp_path / name).read_text() == '{"mine": 1}'


@pytest.mark.parametrize("stored", [False, True])
def test_extending_a_staged_run_keeps_the_finished_policy_and_users_files(stored, tmp_path, monkeypatch):
    run, arguments = tmp_path / "qdt-discrete", small("qdt", "discrete", batch_size=4)
    data = valve_log("discrete", steps=300)
    stitchrl.train(data, "qdt", out=run, steps=2, **arguments)
    for path in run.glob("checkpoint*") if stored else ():  # as before format 3
        header, tensors = storage.read_tensors(path, "checkpoint")
        del header["stage"], header["run"]
        storage.write_tensors(path, "checkpoint", header, tensors)
    finished = (run / "policy.safetensors").read_bytes()
    shutil.copy(run / "checkpoint.safetensors", run / "checkpoint-backup.safetensors")
    for name in ("checkpoint-notes.safetensors", ".notes.partial", "policy-7.safetensors"):
        (run / name).write_text("mine")
    theirs = {name: kept for name, kept in contents(run).items() if kept == b"mine" or "backup" in name}

    monkeypatch.setattr("stitchrl.training.loop.SaveTimer.when_due", lambda self, save, delay: save())
    forward, seen = Update.forward, []

    def watched(self, step):
        seen.append((run / "policy.safetensors").read_bytes())
        return forward(self, step)

    monkeypatch.setattr(Update, "forward", watched)
    stitchrl.train(data, "qdt", out=run, steps=5, **arguments)
    assert seen == [finished] * (3 + 5)  # the critic goes on, and the main stage starts afresh
    assert stitchrl.load_policy(run).origin.steps == 5
    assert [path.read_bytes() for path in snapshots(run)] == [finished]
    assert theirs.items() <= contents(run).items()


@pytest.mark.parametrize("change", [{"log": 330}, {"lr": 0.5}])
def test_another_runs_checkpoint_of_the_same_shape_is_refused(change, tmp_path):
    train(ours := tmp_path / "ours", steps=2)
    train(tmp_path / "other", steps=2, **change)
    shutil.copy(tmp_path / "other/checkpoint.safetensors", ours)
    before = contents(ours)
    with pytest.raises(StitchError, match=r"checkpoint\.safetensors belongs to a run with another log"):
        train(ours, steps=4)
    assert contents(ours) == before


def test_a_changed_policy_does_not_open_and_the_same_command_restores_it(tmp_path):
    train(tmp_path, steps=2)
    whole = (path := tmp_path / "policy.safetensors").read_bytes()
    path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(StitchError, match="damaged"):
        stitchrl.load_policy(tmp_path)
    train(tmp_path, steps=2)
    assert path.read_bytes() == whole


def test_a_policy_that_is_open_elsewhere_does_not_stop_training(tmp_path, monkeypatch):
    replace = Path.replace

    def as_on_windows(source, target):
        if target.name == "policy.safetensors" and target.exists():
            raise PermissionError
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", as_on_windows)
        patch.setattr(files, "_PAUSES", [0])
        patch.setattr("stitchrl.training.loop.SaveTimer.when_due", lambda self, save, delay: save())
        with pytest.raises(StitchError, match="Close the program"):
            train(tmp_path, steps=5)
    unbroken = train(None, steps=5)
    monkeypatch.delattr(Update, "run")  # no update is made twice
    train(tmp_path, steps=5)
    assert same_weights(stitchrl.load_policy(tmp_path), unbroken)


def test_logs_of_equal_sizes_whose_actions_work_oppositely_are_two_tasks(capsys):
    def log(gain):
        random = np.random.default_rng(0)
        actions = random.normal(size=(400, 1))
        moved = (gain * actions).reshape(20, 20, 1).cumsum(1).reshape(400, 1)
        return stitchrl.Dataset.from_arrays(
            observations=moved - gain * actions,
            actions=actions,
            rewards=random.normal(size=400),
            terminals=np.arange(400) % 20 == 19,
        )

    assert list(stitchrl.train([log(1), log(-1)], "iql", steps=1, quiet=True)) == ["task0", "task1"]
    assert "look like two tasks" in capsys.readouterr().err


@pytest.mark.parametrize("pattern", ["", "**/*"])
def test_a_run_inside_its_logs_folder_resumes(pattern, tmp_path):
    rows = [f"{row // 5},{row % 7},{row % 2},{row % 3}" for row in range(100)]
    (tmp_path / "calls.csv").write_text("\n".join(["episode,load,action,reward", *rows]))
    for steps in (1, 2):
        assert (
            stitchrl.train(tmp_path / pattern, "bc", steps=steps, out=tmp_path / "run").origin.steps == steps
        )
