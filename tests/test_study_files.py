"""The studies in benchmarks/ still fit the methods. No log is opened and nothing is trained."""

from pathlib import Path
from typing import get_type_hints

import numpy as np
import pytest

from stitchrl import Dataset
from stitchrl.catalogue import find
from stitchrl.data.readers import d4rl
from stitchrl.envs.atari import REFERENCE_SCORES
from stitchrl.studies.plan import _for_log, _row_labels, _trainings
from stitchrl.studies.spec import read_spec

FILES = sorted(Path(__file__).parents[1].glob("benchmarks/quality/studies/*/*.toml"))
STEPS = dict(rewards=np.ones(4), terminals=np.ones(4, bool))
ROBOT = Dataset.from_arrays(observations=np.eye(4), actions=np.linspace(-1, 1, 4), **STEPS)
CAR = Dataset.from_arrays(observations=np.eye(4), actions=np.arange(4), **STEPS)
GAME = Dataset.from_arrays(observations=np.zeros((4, 84, 84), np.uint8), actions=np.arange(4), **STEPS)


def stand_ins(log):
    """A log of the right kind for each of the log's."""
    sources = log.data if isinstance(log.data, dict) else {"": log.data}
    for source in map(str, sources.values()):
        assert not source.startswith("d4rl:") or source.removeprefix("d4rl:") in d4rl.NAMES
    if log.env in ("MountainCar-v0", "MetaDrive-v0", "highway-fast-v0"):
        return [CAR]
    return [GAME if name in REFERENCE_SCORES else ROBOT for name in sources]


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_study_resolves(path):
    spec = read_spec(path)
    trainings = list(_trainings(spec))
    assert _row_labels(spec, trainings)
    for training in trainings:
        method = training.method
        for name in method.logs or spec.logs:
            tasks = stand_ins(spec.logs[name])
            algorithm = find(method.algo, tasks[0].task.actions.kind)
            given = _for_log(training.settings, name, spec)
            for acting in training.variants.values():  # an acting setting is also one of the method's
                algorithm.resolve(method.preset, given | _for_log(acting, name, spec), tasks)
                if acting:
                    assert acting.keys() <= set(get_type_hints(algorithm.method)["actor"].adjustable)
