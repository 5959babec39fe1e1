"""What a release saved keeps opening.

Run this file to make the archive of a new format version, or with methods' names, an archive of those new ones.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from tasks import METHODS, play_along, small, valve_log

import stitchrl
from stitchrl.storage import FORMAT_VERSION

STORED = Path(__file__).parent / "stored"


def load(folder, log):
    """One task's log, or several tasks' by name."""
    return stitchrl.load(folder / log) if isinstance(log, str) else {name: load(folder, name) for name in log}


def actions(run, data, task=None):
    if isinstance(data, dict):
        return [np.ravel(actions(run, own, task)).tolist() for task, own in data.items()]
    seen = data.observations[:12]
    return play_along(stitchrl.load_policy(run, task), seen.reshape(6, 2, *seen.shape[1:])).tolist()


def test_every_version_and_every_method_has_an_archive():
    assert all((STORED / f"v{version}.zip").exists() for version in range(1, FORMAT_VERSION + 1))
    archives = STORED.glob(f"v{FORMAT_VERSION}*.zip")
    stored = {name for archive in archives for name in json.loads(ZipFile(archive).read("expected.json"))}
    assert {f"{algo}-{kind}" for algo, kind in METHODS} <= stored


@pytest.mark.parametrize("archive", sorted(path.stem for path in STORED.glob("*.zip")))
def test_stored_runs_open_act_and_extend(archive, tmp_path):
    shutil.unpack_archive(STORED / f"{archive}.zip", tmp_path)
    runs = json.loads((tmp_path / "expected.json").read_text())
    assert runs
    for name, (log, arguments, expected) in runs.items():
        data = load(tmp_path, log)
        np.testing.assert_allclose(actions(tmp_path / name, data), expected, atol=1e-3, err_msg=name)
        stitchrl.train(data, out=tmp_path / name, steps=6, **arguments)
        policy = stitchrl.load_policy(tmp_path / name, None if isinstance(log, str) else log[0])
        assert policy.origin.steps == 6
        if archive == "v1":  # it goes on with the loss that it began with
            assert (
                json.loads((tmp_path / name / "run.json").read_text())["settings"].get("penalty") != "squared"
            )
        lines = (tmp_path / name / "metrics.jsonl").read_text().splitlines()
        assert [json.loads(line)["step"] for line in lines[-2:]] == [4, 6], name


def test_an_ensemble_from_version_1_is_not_taken_to_be_sure(tmp_path):
    shutil.unpack_archive(STORED / "v1.zip", tmp_path)
    agent = stitchrl.load_policy(tmp_path / "aem-discrete", disagreement_limit=2).start()
    agent.act([[1e4, 0]])
    with pytest.raises(stitchrl.StitchError, match="not been calibrated"):
        agent.uncertainty  # noqa: B018


def make_archive(folder, only):
    runs = {}
    for algo, kind in [names for names in METHODS if not only or names[0] in only]:
        name, data = f"{algo}-{kind}", valve_log(kind, steps=30)
        data.save(folder / kind, overwrite=True)
        arguments = {
            key: 4 if key == "width" or "hidden" in key else value for key, value in small(algo, kind).items()
        }
        stages = {"qdt": {"critic_steps": 2}, "tsbc": {"model_steps": 2, "value_steps": 2, "passes": 1}}
        stages["qedt"] = stages["qdt"]
        arguments |= {"algo": algo, **stages.get(algo, {})}
        stitchrl.train(data, out=folder / name, steps=4, **arguments)
        runs[name] = kind, arguments, actions(folder / name, data)
    frames = np.random.default_rng(0).integers(2, size=(12, 32, 32), dtype=np.uint8) * 255
    steps = np.arange(12)
    stitchrl.Dataset.from_arrays(
        observations=frames, actions=steps % 2, rewards=steps, terminals=steps % 6 == 5
    ).save(folder / "frames")
    others = [
        ("multitask", ["discrete", "continuous"], dict(algo="edt", width=4, layers=1)),
        ("chunks", "mixed", dict(algo="bc", hidden=4, chunk=2)),
        ("pixels", "frames", dict(algo="bc", hidden=4, encoder="drq", features=2, batch_size=2)),
    ]
    for name, log, arguments in [] if only else others:
        stitchrl.train(load(folder, log), out=folder / name, steps=4, **arguments)
        runs[name] = log, arguments, actions(folder / name, load(folder, log))
    for snapshot in folder.glob("*/policy-*"):  # they have the last policy's form
        snapshot.unlink()
    for record in folder.glob("*/log*.json"):
        record.write_text(record.read_text().replace(str(folder), "."))
    (folder / "expected.json").write_text(json.dumps(runs))
    archive = "-".join([f"v{FORMAT_VERSION}", *only])
    assert not (STORED / f"{archive}.zip").exists(), "an archive is never remade"
    shutil.make_archive(STORED / archive, "zip", folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make_archive(Path(scratch), sys.argv[1:])
