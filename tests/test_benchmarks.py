"""The speed benchmark compares like with like. Nothing here judges a time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import speed
import torch
from peak import update_flops
from plain_edt import plain_loss
from speed_cases import METHODS
from speed_jobs import made_up
from torch.testing import assert_close

import stitchrl
from stitchrl.catalogue import algorithms, find
from stitchrl.training.trainer import build


def test_every_method_has_a_case():
    # An update of svg depends on the world model that a log gives it, so it has no case on made-up rows.
    assert {"svg", *(method.algo for method in METHODS.values())} == {
        name for (name, _), known in algorithms().items() if known.method.__module__.startswith("stitchrl.")
    }


def test_the_plain_edt_has_our_loss():
    algorithm, data = find("edt", "continuous"), stitchrl.Dataset.from_arrays(**made_up(2000))
    settings = algorithm.resolve(None, {"width": 16, "modes": 1, "context": 5, "mixed_precision": False})
    edt = build(algorithm, settings, data, torch.device("cpu"))
    window = edt.windows.gather(torch.tensor([0, 40, 1500]), torch.full((3,), 5))
    parts = window.observations, edt.actor.returns.scale(window.to_go), window.actions, window.timesteps
    plain = plain_loss(edt.actor, edt.observation_head, settings, *parts, window.next_observations)
    assert_close(plain, sum(edt.loss(window).values()))


def test_flops_are_those_worked_out_on_paper():
    # Each layer has a forward product and two backward ones, but the observations need no gradient.
    weights = 2 * 17 * 256 + 3 * 256 * 256 + 3 * 256 * 6
    assert update_flops("bc", {}, METHODS["bc"].settings) == 2 * 256 * weights


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="memory is read from Linux's /proc")
def test_the_command_prints_what_it_stores(tmp_path):
    options = "--only", "flat", "--seconds", "0", "--threads", "1", "--out", tmp_path / "rows.jsonl"
    done = subprocess.run([sys.executable, speed.__file__, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert [row["side"] for row in rows] == ["1,000,000 steps", "100,000 steps"]
    assert done.stdout == speed.table(rows) + "\n"
