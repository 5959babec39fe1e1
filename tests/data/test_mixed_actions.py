from dataclasses import replace

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces

from stitchrl import Dataset, StitchError, load
from stitchrl.data import frame_store
from stitchrl.data.options import Options
from stitchrl.data.readers.build import build
from stitchrl.data.readers.rows import Rows
from stitchrl.errors import DifferentTasks

STEPS = 40


def log(actions, **options):
    rng = np.random.default_rng(0)
    return Dataset.from_arrays(
        observations=rng.normal(size=(STEPS, 2)),
        actions=actions,
        rewards=rng.normal(size=STEPS),
        terminals=np.arange(STEPS) % 10 == 9,
        **options,
    )


def plant(seed=0, labels=("high", "low", "off")):
    rng = np.random.default_rng(seed)
    return {"flow (l/min)": rng.random(STEPS, np.float32), "cooler": rng.choice(labels, STEPS)}


def decoded(data):
    return data.task.actions.decode(data.actions)


def test_mixed_actions_come_back_by_name():
    data = log(plant())
    assert data.task.actions.label_counts == (0, 3)
    assert data.actions.dtype == np.float32
    np.testing.assert_equal(decoded(data), plant())
    np.testing.assert_equal(data.episode(1).actions, {name: part[10:20] for name, part in plant().items()})
    assert data.fingerprint != log(plant(labels=("a", "b", "c"))).fingerprint


AMOUNT, MODE = np.linspace(0, 1, STEPS), np.arange(STEPS) % 3


@pytest.mark.parametrize(
    ("actions", "options", "kind", "counts"),
    [
        ({"a": AMOUNT, "b": np.c_[AMOUNT, AMOUNT]}, {}, "continuous", (0, 0, 0)),
        ({"mode": MODE}, {}, "discrete", (3,)),
        ({"a": AMOUNT, "mode": MODE}, {}, "mixed", (0, 3)),
        ({"a": AMOUNT, "mode": MODE * 1.0}, {}, "mixed", (0, 3)),
        ({"a": AMOUNT, "mode": MODE}, {"discrete": False}, "continuous", (0, 0)),
        ({"a": AMOUNT, "rpm": np.arange(STEPS) * 50}, {}, "continuous", (0, 0)),
        ({"a": AMOUNT, "gear": MODE / 2}, {"categorical": "gear"}, "mixed", (0, 3)),
        (np.c_[MODE, MODE % 2], {}, "mixed", (3, 2)),
        (np.c_[MODE == 0, MODE == 1, MODE == 2], {}, "mixed", (2, 2, 2)),
        (np.c_[AMOUNT, MODE], {"categorical": "actions[1]"}, "mixed", (0, 3)),
    ],
)
def test_each_columns_kind(actions, options, kind, counts):
    space = log(actions, **options).task.actions
    assert (space.kind, space.label_counts) == (kind, counts)


def test_whole_numbers_in_a_vector_of_floats_are_pointed_out():
    data = log(np.c_[AMOUNT, MODE])
    assert data.task.actions.kind == "continuous"
    (finding,) = data.source.findings
    assert finding.severity == "warning"
    assert "--categorical 'actions[1]'" in finding.message


def test_a_bad_part_is_named():
    with pytest.raises(StitchError, match="row 7: 'valve' is empty"):
        log({"valve": np.where(np.arange(STEPS) == 7, np.nan, AMOUNT), "mode": MODE})
    with pytest.raises(StitchError, match="valve 39"):
        log({"valve": AMOUNT[1:], "mode": MODE})


def test_joining_unites_labels_whatever_the_order_of_the_parts():
    first, second = plant(1, ("low", "off")), plant(2, ("high", "off"))
    joined = Dataset.join([log(first), log(dict(reversed(second.items())))])
    np.testing.assert_equal(decoded(joined), {name: np.append(first[name], second[name]) for name in first})
    assert joined.filter([0, 1]).task.actions.parts[1].space.labels == ("low", "off")
    assert all(part.task == joined.task for part in joined.split(0.5))
    with pytest.raises(DifferentTasks, match="cooler"):
        Dataset.join([joined, log({"flow (l/min)": AMOUNT, "heater": MODE})])


def test_a_save_opens_here_and_in_minari(tmp_path, assert_same):
    data = log(plant() | {"arm": np.c_[AMOUNT, -AMOUNT], "gear": MODE * 2})
    data.save(tmp_path / "plant-v0")
    again = load(tmp_path / "plant-v0")
    assert_same(data, again)
    assert again.task == data.task
    theirs = minari.MinariDataset(tmp_path / "plant-v0" / "data")
    np.testing.assert_array_equal(theirs[1].actions["gear"], MODE[10:20] * 2)
    assert theirs.action_space.contains(
        {name: np.asarray(part[0]) for name, part in theirs[0].actions.items()}
    )


def test_a_records_continuity_and_reward_are_kept_but_not_hashed(tmp_path):
    plain = log(AMOUNT)
    data = replace(plain, continuing=True, reward_expression="-abs(temp - 70)")
    data.save(tmp_path / "log")
    frames = np.zeros((STEPS, 16, 16), np.uint8)
    rows = Rows(places=data.source.places, observations=frames, actions=AMOUNT, rewards=AMOUNT)
    built = build(replace(rows, continuing=True, reward_expression="-abs(temp - 70)"), Options())
    frame_store.write(tmp_path / "frames", [built])
    stored = map(load, tmp_path.iterdir())
    for kept in (built, *data.split(0.5), data.filter([1]), Dataset.join([data, data]), *stored):
        assert (kept.continuing, kept.reward_expression) == (True, "-abs(temp - 70)")
    assert data.fingerprint == plain.fingerprint
    both = Dataset.join([data, plain])
    assert (both.continuing, both.reward_expression) == (False, None)


class Anything(gymnasium.Env):
    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, actions):
        self.action_space = SPACES[actions][0]


SPACES = [
    (spaces.MultiDiscrete([3, 2], start=[1, 0]), {"0": 3, "1": 2}),
    (spaces.MultiBinary(2), {"0": 2, "1": 2}),
    (spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]), {"0": 3, "1": 0}),
    (
        spaces.Dict(arm=spaces.Dict(grip=spaces.MultiBinary(2), reach=spaces.Box(0, 1, (1,)))),
        {"arm/grip/0": 2, "arm/grip/1": 2, "arm/reach": 0},
    ),
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", ["hdf5", "arrow"])
@pytest.mark.parametrize("index", range(len(SPACES)))
def test_minaris_and_gymnasiums_spaces(index, layout, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setitem(
        gymnasium.registry,
        "Anything-v0",
        gymnasium.envs.registration.EnvSpec("Anything-v0", Anything, kwargs={"actions": index}),
    )
    space, counts = SPACES[index]
    batched = gymnasium.vector.utils.batch_space(space, STEPS)
    batched.seed(0)
    actions = batched.sample()
    episode = minari.data_collector.EpisodeBuffer(
        observations=np.zeros((STEPS + 1, 2), np.float32),
        actions=actions,
        rewards=[0.0] * STEPS,
        terminations=[False] * (STEPS - 1) + [True],
        truncations=[False] * STEPS,
    )
    minari.create_dataset_from_buffers(
        "any-v0",
        [episode],
        observation_space=Anything.observation_space,
        action_space=space,
        data_format=layout,
    )
    data = load("any-v0")
    assert {part.name: part.space.label_counts[0] for part in data.task.actions.parts} == counts
    declared = log(actions, env="Anything-v0")
    assert declared.task.actions == data.task.actions
    np.testing.assert_array_equal(declared.actions, data.actions)
    data.save(tmp_path / "back-v0")
    theirs = minari.load_dataset("back-v0")
    np.testing.assert_equal(theirs[0].actions, actions)
    assert theirs.action_space.contains(next(gymnasium.vector.utils.iterate(batched, actions)))
    assert load("back-v0").fingerprint == data.fingerprint
    with pytest.raises(StitchError, match="do not all fit"):
        log(np.full((STEPS, 2), 7), env="Anything-v0")
