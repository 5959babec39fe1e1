"""Studies whose workers or driver are killed, on local processes and on a real Ray cluster."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import ray_cluster

import stitchrl
from stitchrl.runs.folder import snapshots
from stitchrl.storage import read_tensors
from stitchrl.studies.cluster import changed_files, write_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and /proc")

ENV = os.environ | ray_cluster.PRIVATE | {"OMP_NUM_THREADS": "1"}
STEPS = 4000  # some seconds of training, so that a kill lands in the middle
STUDY = f"""
seeds = [0]
episodes = 2
[logs.swing]
data = "log"
[[methods]]
algo = "iql"
settings = {{ steps = {STEPS}, hidden = [8], batch_size = 8 }}
[[methods]]
algo = "edt"
settings = {{ steps = 20, width = 16, layers = 1, context = 3, batch_size = 8 }}
variants = [{{ history = ["elastic", 1] }}]
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """With the undisturbed study's output in `calm`."""
    folder = tmp_path_factory.mktemp("study")
    stitchrl.collect("Pendulum-v1", folder / "log", quality="random", steps=600, quiet=True)
    (folder / "study.toml").write_text(STUDY)
    assert not stitchrl.study(folder / "study.toml", out=folder / "calm", workers=1).failures
    return folder


@contextmanager
def running(*arguments, **options):
    """A Python process that leaves no descendant behind."""
    with psutil.Popen([sys.executable, *map(str, arguments)], text=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()


def command(home, *arguments):
    script = "from stitchrl.cli import main; main()"
    return running("-P", "-c", script, "study", *arguments, cwd=home, env=ENV, stderr=subprocess.PIPE)


def workers(driver):
    return [child for child in driver.children() if "loky.backend.popen" in " ".join(child.cmdline())]


def until(condition):
    deadline = time.monotonic() + 180
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def under_way(out, step):
    """Wait for the long run's checkpoint to pass `step`. -> its first snapshot, and when that was written."""
    (path,) = until(lambda: list(out.glob("runs/swing/iql-*/seed-0/checkpoint.safetensors")))
    until(lambda: read_tensors(path, "checkpoint")[0]["step"] >= step)
    return (first := snapshots(path.parent)[0]), first.stat().st_mtime_ns


def assert_same(out, calm):
    def numbers(folder):
        lines = (folder / "results.jsonl").read_text().splitlines()
        return [json.loads(line) | {"train_seconds": None} for line in lines]

    assert numbers(out) == numbers(calm)
    for pattern in ("table.*", "policy*.safetensors", "metrics.jsonl", "score-*.json"):
        ours, theirs = (
            {path.relative_to(folder): path.read_bytes() for path in folder.rglob(pattern)}
            for folder in (out, calm)
        )
        assert ours and ours == theirs, pattern


def test_a_killed_worker_and_ctrl_c_lose_nothing(home):
    out = home / "rough"
    with command(home, "study.toml", "--out", out, "--workers", 1) as driver:
        snapshot, written = under_way(out, STEPS // 4)
        with pytest.raises(stitchrl.StitchError, match="Another process"):
            stitchrl.study(home / "study.toml", out=out)
        workers(driver)[0].kill()
        under_way(out, STEPS // 2)
        (worker,) = workers(driver)
        driver.send_signal(signal.SIGINT)
        said = driver.communicate(timeout=60)[1]
    assert driver.returncode == 130 and "A worker process died" in said and "Traceback" not in said
    assert not worker.is_running() and "1 of 1 pending" in (out / "table.md").read_text()

    assert not stitchrl.study(home / "study.toml", out=out, workers=1).failures
    assert_same(out, home / "calm")
    assert snapshot.stat().st_mtime_ns == written  # resumed, not repeated


def test_two_ray_nodes_give_the_same_numbers_though_a_worker_is_killed(home):
    pytest.importorskip("ray")
    out, pipes = home / "ray", dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with (
        tempfile.TemporaryDirectory() as scratch,  # a short path, for Ray's sockets
        running(ray_cluster.__file__, cwd=scratch, env=ENV | {"TMPDIR": scratch}, **pipes) as cluster,
    ):
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")

        def busy():
            found = []
            for process in cluster.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if "_work_remotely" in " ".join(process.cmdline()):
                        found.append((process, process.ppid()))
            return found

        # Every path that the driver knows leads through its own working directory, so none serves a worker.
        own = Path("/proc/self/cwd")
        with command(home, own / "study.toml", "--out", own / "ray", "--ray", address) as driver:
            nodes = set()
            until(lambda: nodes.update(node for _, node in busy()) or len(nodes) == 2)
            snapshot, written = under_way(out, STEPS // 4)
            for worker, _ in busy():
                assert worker.cwd() == scratch
                worker.kill()
            said = driver.communicate(timeout=180)[1]
        assert driver.returncode == 0 and "iql on swing, seed 0: A worker process died" in said, said
        assert not list(Path(scratch).rglob("runs"))
        cluster.communicate(timeout=60)
    assert_same(out, home / "calm")
    assert snapshot.stat().st_mtime_ns == written  # resumed from the checkpoint that the driver had received


def test_only_changed_files_travel(tmp_path):
    names = ["study/clock.json", "checkpoint.safetensors", "metrics.jsonl", "run.json"]
    write_files(tmp_path, dict.fromkeys([*sorted(names), ".lock", ".stitchrl-0.partial/run.json"], b"1"))
    sent = {}
    assert (
        list(changed_files(tmp_path, sent)) == names
    )  # a checkpoint is read before the metrics that it counts
    write_files(tmp_path, {"checkpoint.safetensors": b"2"})
    assert changed_files(tmp_path, sent) == {"checkpoint.safetensors": b"2"}
