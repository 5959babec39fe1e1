"""The studies in benchmarks/ still fit the methods. No log is opened and nothing is trained."""

from pathlib import Path
from typing import get_type_hints

import pytest

from stitchrl.data.readers import d4rl
from stitchrl.envs.atari import REFERENCE_SCORES
from stitchrl.spaces import ContinuousActions, DiscreteActions, Environment, Observations, Task
from stitchrl.studies.plan import _for_log, _row_labels, _trainings
from stitchrl.studies.spec import read_spec
from stitchrl.training.registry import find

FILES = sorted(Path(__file__).parents[1].glob("benchmarks/quality/studies/*/*.toml"))
ROBOT = Task(observations=Observations(shape=(3,)), actions=ContinuousActions(low=(-1,), high=(1,)))
GAME = Task(
    observations=Observations(shape=(84, 84), dtype="uint8"),
    actions=DiscreteActions(labels=tuple(range(18))),
    environment=Environment(id="Atari/Pong-v0"),
)


def stand_ins(log):
    """A task of the right kind for each of the log's."""
    sources = log.data if isinstance(log.data, dict) else {"": log.data}
    for source in map(str, sources.values()):
        assert not source.startswith("d4rl:") or source.removeprefix("d4rl:") in d4rl.NAMES
    if log.env in ("MountainCar-v0", "MetaDrive-v0", "highway-fast-v0"):
        return [ROBOT.model_copy(update={"actions": GAME.actions, "environment": Environment(id=log.env)})]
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
            algorithm = find(method.algo, tasks[0].actions.kind)
            given = _for_log(training.settings, name, spec)
            for acting in training.variants.values():  # an acting setting is also one of the method's
                algorithm.resolve(method.preset, given | _for_log(acting, name, spec), tasks)
                if acting:
                    assert acting.keys() <= set(get_type_hints(algorithm.method)["actor"].adjustable)
