"""What a release saved keeps opening. Run this file to make the archive of a new format version."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from tasks import METHODS, play_along, small, valve_log

import stitchrl
from stitchrl.storage import FORMAT_VERSION

STORED = Path(__file__).parent / "stored"


def actions(run, data):
    return play_along(stitchrl.load_policy(run), data.observations[:12].reshape(6, 2, 2)).tolist()


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_runs_open_act_and_extend(version, tmp_path):
    shutil.unpack_archive(STORED / f"v{version}.zip", tmp_path)
    runs = json.loads((tmp_path / "expected.json").read_text())
    assert len(runs) >= 20
    for name, (log, arguments, expected) in runs.items():
        data = stitchrl.load(tmp_path / log)
        np.testing.assert_allclose(actions(tmp_path / name, data), expected, atol=1e-3, err_msg=name)
        assert stitchrl.train(data, out=tmp_path / name, steps=6, **arguments).origin.steps == 6
        lines = (tmp_path / name / "metrics.jsonl").read_text().splitlines()
        assert [json.loads(line)["step"] for line in lines[-2:]] == [4, 6], name


def make_archive(folder):
    runs = {}
    for algo, kind in METHODS:
        name, data = f"{algo}-{kind}", valve_log(kind, steps=30)
        data.save(folder / kind, overwrite=True)
        arguments = {
            key: 4 if key == "width" or "hidden" in key else value for key, value in small(algo, kind).items()
        }
        stages = {"qdt": {"critic_steps": 2}, "tsbc": {"model_steps": 2, "value_steps": 2, "passes": 1}}
        arguments |= {"algo": algo, **stages.get(algo, {})}
        stitchrl.train(data, out=folder / name, steps=4, **arguments)
        runs[name] = kind, arguments, actions(folder / name, data)
    (folder / "expected.json").write_text(json.dumps(runs))
    assert not (STORED / f"v{FORMAT_VERSION}.zip").exists(), "an archive is never remade"
    shutil.make_archive(STORED / f"v{FORMAT_VERSION}", "zip", folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make_archive(Path(scratch))
