"""A run's folder: kills, interrupts, extension, divergence and refusals."""

import json
import random
import signal
import subprocess
import sys
import time

import pytest
import torch
from filelock import FileLock
from tasks import same_weights, small, valve_log
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stitchrl
from stitchrl import StitchError
from stitchrl.algos.bc import BC
from stitchrl.catalogue import choose
from stitchrl.training import loop
from stitchrl.training.method import Phase, Settings
from stitchrl.training.update import Optimiser

# Saves all the time, so that kills often land inside a save.
HASTY = "from stitchrl.training import loop; from stitchrl.cli import main; loop.LOG_EVERY = 10\n"
HASTY += "loop.SaveTimer.when_due = lambda self, save, delay: delay or save(); main()"


def train(out, algo="bc", **settings):
    return stitchrl.train(valve_log("discrete"), algo, out=out, **small(algo, "discrete", **settings))


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("algo", "setting"), [("aem", "hidden=16"), ("edt", "dropout=0.1")])
def test_a_run_killed_at_any_moment_ends_as_an_unbroken_one(algo, setting, tmp_path):
    valve_log("discrete").save(tmp_path / "log")

    def start(name):
        command = [sys.executable, "-c", HASTY, "train", tmp_path / "log", "--out", tmp_path / name]
        command += ["--algo", algo, "--steps", "700", "--set", setting, "--set", "batch_size=4"]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)

    assert start("whole").wait() == 0
    moments, log = random.Random(0), tmp_path / "broken" / "metrics.jsonl"
    for number, blow in enumerate([signal.SIGKILL, signal.SIGKILL, signal.SIGKILL, signal.SIGINT], 1):
        process = start("broken")
        while process.poll() is None and not (log.exists() and log.read_bytes().count(b"\n") >= 8 * number):
            time.sleep(0.001)
        time.sleep(moments.uniform(0, 0.02))
        process.send_signal(blow)
        notes = process.communicate()[1]
        assert process.returncode == (130 if blow == signal.SIGINT else -blow)
        assert stitchrl.load_policy(tmp_path / "broken").origin.steps < 700
    assert "The same command carries on" in notes
    assert "Traceback" not in notes

    assert start("broken").wait() == 0
    assert same_weights(*(stitchrl.load_policy(tmp_path / name) for name in ("whole", "broken")))
    assert (tmp_path / "whole/policy.safetensors").read_bytes() == (
        log.parent / "policy.safetensors"
    ).read_bytes()
    assert not list(
        log.parent.glob("*.partial/*.safetensors")
    )  # an empty one may be a writer's, for a moment


@pytest.mark.parametrize("algo", ["aem", "edt", "qdt"])
def test_extending_on_a_constant_schedule_equals_one_longer_run(algo, tmp_path):
    train(tmp_path, algo, steps=31, schedule="constant")
    extended = train(tmp_path, algo, steps=120, schedule="constant")
    assert same_weights(extended, train(None, algo, steps=120, schedule="constant"))
    assert same_weights(extended, train(tmp_path, algo, schedule="constant"))  # without steps, the run's own


def test_a_run_keeps_its_settings_when_the_defaults_change(tmp_path):
    first = train(tmp_path, steps=10)
    record = json.loads((tmp_path / "run.json").read_text())
    record["settings"]["lr"] = 0.123  # as if that had been the default then
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert not same_weights(train(tmp_path, steps=20), first)
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["lr"] == 0.123


def test_a_run_that_saved_nothing_does_not_hold_its_folder(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(StitchError, match="out of memory"):
        patch.setattr("stitchrl.training.update.Update.forward", lambda *_: torch.empty(10**15))
        train(tmp_path, batch_size=7)
    assert train(tmp_path, steps=2).origin.steps == 2


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"lr": 0.1}, "lr was"),
        ({"seed": 1}, "seed was"),
        ({"steps": 5}, "steps was"),
        ({"algo": "dqn"}, "algo"),
    ],
)
def test_another_run_is_refused_and_nothing_is_lost(change, named, tmp_path):
    train(tmp_path, steps=10)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(StitchError, match=named):
        train(tmp_path, **{"steps": 10} | change)
    with pytest.raises(StitchError, match="data was"):
        stitchrl.train(valve_log("discrete", steps=90), "bc", out=tmp_path, **small("bc", "discrete"))
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_folder_of_other_files_is_refused(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(StitchError, match="not a run"):
        train(tmp_path, steps=1)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_two_processes_cannot_share_a_run(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(StitchError, match="Another process"):
        train(tmp_path, steps=1)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, monkeypatch):
    loss, calls = BC.loss, iter(range(1000))
    monkeypatch.setattr(loop.SaveTimer, "when_due", lambda self, save, delay: delay or save())
    monkeypatch.setattr(
        BC,
        "loss",
        lambda *given: {"action": loss(*given)["action"] * (1 if next(calls) < 250 else torch.nan)},
    )
    with pytest.raises(StitchError, match=r"diverged by update 300.*last good checkpoint"):
        train(tmp_path, steps=500)
    assert stitchrl.load_policy(tmp_path).origin.steps == 200
    monkeypatch.setattr(BC, "loss", loss)
    assert same_weights(train(tmp_path, steps=500), train(None, steps=500))


def test_tensorboard_gets_the_same_figures(tmp_path):
    train(tmp_path, steps=250, tensorboard=True)
    scalars = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/action")
    assert (
        [event.step for event in scalars] == [line["step"] for line in metrics(tmp_path)] == [100, 200, 250]
    )
    assert [event.value for event in scalars] == pytest.approx([line["action"] for line in metrics(tmp_path)])


def test_the_optimiser_equals_pytorchs_adamw_with_clipping():
    torch.manual_seed(0)
    ours, theirs, inputs = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2), torch.randn(8, 3)
    theirs.load_state_dict(ours.state_dict())
    optimiser = Optimiser(
        Phase(None, [ours]), Settings(lr=0.1, weight_decay=0.1, clip=0.8, schedule="constant")
    )
    reference = torch.optim.AdamW(theirs.parameters(), lr=0.1, weight_decay=0.1)
    for step in range(10):
        optimiser.rate.fill_(optimiser.learning_rate(step))
        optimiser.minimise(ours(inputs).square().mean())
        reference.zero_grad()
        theirs(inputs).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.8)
        reference.step()
    torch.testing.assert_close(ours.weight, theirs.weight)


def test_the_learning_rate_warms_up_then_decays():
    optimiser = Optimiser(Phase(None, []), Settings(lr=1, warmup=3, steps=1000))
    rates = [optimiser.learning_rate(step) for step in (0, 1, 3, 500, 999)]
    assert rates == pytest.approx([0.25, 0.5, 1, 0.5, 0], abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"algo": "aemm"}, "Did you mean 'aem'"),
        ({"algo": "td3bc"}, "cannot learn this log's discrete actions"),
        ({"widht": 3, "algo": "edt"}, "Did you mean 'width'"),
        ({"algo": "edt", "heads": 3}, "multiple of heads"),
        ({"algo": "edt", "history": "long"}, "history='long' should be 'elastic' or 'local', or"),
        ({"lr": float("nan")}, "lr=nan"),
        ({"steps": 0}, "steps=0"),
        ({"seed": -1}, "seed"),
        ({"preset": "best"}, "it has 'paper', 'driving', 'steering'"),
        ({"device": "tpu"}, "no device 'tpu'"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(arguments, message, tmp_path):
    with pytest.raises(StitchError, match=message):
        stitchrl.train(valve_log("discrete"), out=tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("kinds", "preset", "algo"),
    [
        (["discrete"], None, "aem"),
        (["continuous"], None, "qedt"),
        (["continuous"], "paper", "edt"),
        (["discrete", "continuous"], None, "edt"),
    ],
)
def test_the_default_method_suits_the_logs(kinds, preset, algo):
    assert choose(None, [valve_log(kind) for kind in kinds], preset).name == algo
