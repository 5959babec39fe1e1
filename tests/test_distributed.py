"""Real `torchrun` processes, on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tasks import same_weights, small, valve_log

import stitchrl

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface is named as on Linux")

CASES = [("edt", "continuous"), ("dt", "discrete"), ("iql", "continuous"), ("aem", "discrete")]
SCRIPT = """
import os, signal, stitchrl
from stitchrl.training.update import Update
from test_distributed import CASES, frames, train

rank = os.environ["RANK"]  # each process has a folder of its own, as on separate machines
for algo, kind in CASES:
    train(algo, kind, f"{rank}/{algo}", steps=20).save(f"{algo}-{rank}.safetensors")

for _ in range(2):  # the second time, the leader hands the finished policy round
    pixels = dict(hidden=4, encoder="drq", features=2, batch_size=2, quiet=True)
    stitchrl.train(frames(), "bc", steps=2, out=f"{rank}/pixels", **pixels).save(f"pixels-{rank}.safetensors")

train("td3bc", "continuous", f"{rank}/whole", steps=150)
forward = Update.forward
def interrupted(self, step):
    if rank == "1" and step == 30:
        signal.raise_signal(signal.SIGINT)
    return forward(self, step)
Update.forward = interrupted
try:
    train("td3bc", "continuous", f"{rank}/broken", steps=150)
except KeyboardInterrupt:
    print("stopped", flush=True)
train("td3bc", "continuous", f"{rank}/broken", steps=150)

for out, seed in (f"{rank}/whole", 0), (None, int(rank)):
    try:
        train("bc", "discrete", out, steps=1, seed=seed)
    except stitchrl.StitchError as error:
        print(error, flush=True)
"""


def train(algo, kind, out, **options):
    exact = {"mixed_precision": False} if algo in ("dt", "edt") else {}
    return stitchrl.train(
        valve_log(kind), algo, out=out, device="cpu", **small(algo, kind, **exact, **options)
    )


def frames():
    images, steps = np.random.default_rng(0).integers(256, size=(12, 32, 32), dtype=np.uint8), np.arange(12)
    return stitchrl.Dataset.from_arrays(
        observations=images, actions=steps % 2, rewards=steps, terminals=steps % 6 == 5
    )


def torchrun(folder, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    )
    paths = os.pathsep.join(str(path) for path in (Path(__file__).parent, Path(stitchrl.__file__).parents[1]))
    variables = {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, *launch, *arguments],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_two_processes_match_one_at_twice_the_batch_and_resume(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    said = torchrun(tmp_path, "script.py")

    for algo, kind in CASES:
        first, second = (stitchrl.load_policy(tmp_path / f"{algo}-{rank}.safetensors") for rank in (0, 1))
        alone = train(algo, kind, tmp_path / algo, steps=20, batch_size=128)
        assert same_weights(first, second)
        weights = [dict(policy.actor.named_parameters()) for policy in (first, alone)]
        for own in weights if algo in ("dt", "edt") else ():  # the keys' bias has no gradient but rounding
            del own["transformer.blocks.0.keys_values.bias"]
        torch.testing.assert_close(*weights, rtol=0, atol=1e-4)
        assert metrics(tmp_path / "0" / algo)[0] == pytest.approx(metrics(tmp_path / algo)[0], abs=1e-4)
    assert not (tmp_path / "1").exists()
    assert same_weights(*(stitchrl.load_policy(tmp_path / f"pixels-{rank}.safetensors") for rank in (0, 1)))

    assert said.count("stopped") == 2
    assert same_weights(*(stitchrl.load_policy(tmp_path / "0" / run) for run in ("whole", "broken")))
    assert metrics(tmp_path / "0/whole") == metrics(tmp_path / "0/broken")
    assert said.count("holds another run") == said.count("differ in their seed") == 2


def test_one_process_extends_the_commands_run_at_the_same_batch(tmp_path):
    valve_log("discrete").save(tmp_path / "log")
    said = torchrun(
        tmp_path, "-m", "stitchrl", "train", "log", "--algo", "bc", "--steps", "5", "--out", "run"
    )
    assert said.count("Trained bc") == 1
    assert stitchrl.train(tmp_path / "log", "bc", steps=9, out=tmp_path / "run").origin.steps == 9
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["batch_size"] == 2 * 256
