import json
import re
import subprocess
import sys

import pytest
from tasks import METHODS

import stitchrl
from stitchrl.cli import main


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Run a command in an empty folder -> its exit code, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def command(line):
        try:
            main(line.split())
            code = 0
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return command


def test_from_nothing_to_a_score(run):
    assert run("collect Pendulum-v1 --out log --quality random --steps 400")[:2] == (0, "")
    assert run("train log --out run --steps 7 --set layers=1 --set history=local --set clip=None")[:2] == (
        0,
        "",
    )
    policy = stitchrl.load_policy("run")
    assert (policy.origin.algo, policy.origin.steps, policy.actor.config.layers) == ("qedt", 7, 1)

    code, out, _ = run("evaluate run --episodes 3 --seed 4 --set history=2 --json")
    result, expected = json.loads(out), stitchrl.evaluate(policy, "Pendulum-v1", 3, seed=4, history=2)
    assert (code, result["returns"], result["normalized_score"]) == (0, expected.returns, None)
    assert result["interval"][0] < result["mean_return"] < result["interval"][1]
    assert "95% interval" in run("evaluate run --episodes 2")[1]
    assert run("collect Pendulum-v1 --out more --policy run --steps 10 --noise 0.1")[0] == 0
    assert run("train log more --out both --algo iql --steps 2 --set hidden=8,8")[0] == 0
    assert stitchrl.load_policy("both").actor.config.hidden == (8, 8)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train nowhere.csv --out run", "nowhere.csv"),
        ("train log", "--out"),
        ("train log --out run --set lr", "KEY=VALUE"),
        ("train log --out run --set seed=1", "not a setting"),
        ("train log --out run --set lr=fast", "lr='fast'"),
        ("train log --out run --steps many", "--steps"),
        ("train log --out log", "not a run"),
        ("evaluate [red]run", "[red]run"),
        ("collect Nowhere-v0 --out other", "Nowhere"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(run, line, message):
    run("collect CartPole-v1 --out log --quality random --steps 50")
    code, out, err = run(line)
    assert (code, out) == (2, "")
    assert message in err


def test_help_needs_no_pytorch_and_names_every_method():
    check = "import sys; from stitchrl.cli import main; main(['train', '--help']); assert 'torch' not in sys.modules"
    text = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, check=True).stdout
    listed = set(re.findall(r"\w+", re.search(r"--algo(.*?)--env", text, re.S)[1]))
    assert {name for name, _ in METHODS} - listed == set()
