"""ONNX files, played by the docs' own loop, against `agent.act`."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from tasks import METHODS, as_array, small, valve_log

import stitchrl
from stitchrl import StitchError
from stitchrl.cli import main
from stitchrl.exporting.check import Runner
from stitchrl.exporting.graph import normal_quantile
from stitchrl.policy.feedforward import DirectActor
from stitchrl.spaces import Environment

PAGE = (Path(__file__).parents[1] / "docs/export.md").read_text()
exec(re.findall(r"```python\n(.*?)```", PAGE, re.S)[1], DOCS := {})
STAGES = {"qdt": {"critic_steps": 2}, "tsbc": {"model_steps": 2, "value_steps": 2, "passes": 1}}


def trained(algo, kind, data=None, **settings):
    settings = small(algo, kind, steps=20, **STAGES.get(algo, {}), **settings)
    return stitchrl.train(data or valve_log(kind, steps=300), algo, **settings)


def assert_plays_alike(policy, file, observe, steps=30):
    """Each side follows its own memory, through episodes of uneven lengths."""
    random = np.random.default_rng(0)
    for batch in (1, 7):
        agent, controller = policy.start(batch, seed=3), DOCS["Controller"](file, batch, seed=3)
        ours, theirs = [], []
        for _ in range(steps):
            step = observe(random, batch), random.uniform(-500, 0, batch), random.random(batch) < 0.12
            ours.append(as_array(agent.act(*step)))
            theirs.append(as_array(controller.act(*step)))
        if policy.task.actions.kind == "discrete":
            np.testing.assert_array_equal(theirs, ours)
        else:
            np.testing.assert_allclose(theirs, ours, atol=2e-3)
    return np.array(ours)


def pressures(random, batch):
    return np.stack([random.uniform(700, 1300, batch), random.normal(0, 3e-3, batch)], 1).astype(np.float32)


# One for each kind of actor and of action.
ACTING = [
    ("bc", "continuous"),
    ("iql", "discrete"),
    ("aac", "mixed"),
    ("cql", "continuous"),
    ("bcq", "discrete"),
]
ACTING += [("dt", "discrete"), ("dt", "mixed"), ("edt", "discrete"), ("qedt", "mixed"), ("rem", "discrete")]
SAME_ACTORS = {"aem", "dqn", "ensemble", "qrdqn", "qdt", "rebrac", "s4rl", "td3bc", "tsbc"}


@pytest.mark.parametrize(
    ("algo", "kind"), ACTING + [names for names in METHODS if names[0] not in {*dict(ACTING), *SAME_ACTORS}]
)
def test_every_method_acts_the_same_from_its_file(algo, kind, tmp_path):
    policy = trained(algo, kind)
    result = stitchrl.export(policy, tmp_path / "policy.onnx")
    assert result.agreement.different == 0
    assert algo.endswith(("dt", "svg")) or set(result.inputs) <= {"observations", "noise"}
    assert_plays_alike(policy, result.path, pressures)
    assert [file.name for file in tmp_path.iterdir()] == ["policy.onnx"]


def test_the_search_and_its_draws_run_inside_the_graph(tmp_path):
    data = stitchrl.collect("Pendulum-v1", quality="random", steps=400, quiet=True)
    policy = trained("edt", "continuous", data, context=6, layers=2).adjust(
        condition="sample", history="local"
    )
    file = stitchrl.export(policy, tmp_path / "edt.onnx").path
    assert_plays_alike(policy, file, lambda random, batch: random.normal(size=(batch, 3)), steps=60)

    agent, runner, random, lengths = policy.start(7), Runner(file, 7), np.random.default_rng(0), set()
    for seen in data.observations[:140].reshape(20, 7, 3):
        executed, noise = np.ones((7, 1)), random.random((7, 1), np.float32)
        expected = agent.act(seen, executed=executed)
        outputs = runner.act(observations=seen, noise=noise, executed=executed, overridden=True)
        np.testing.assert_allclose(outputs["actions"], expected, atol=1e-4)
        np.testing.assert_array_equal(outputs["length"], agent.memory["length"])
        lengths |= set(outputs["length"])
    assert len(lengths) >= 4


def test_a_gaussian_actor_draws_alike(tmp_path):
    shares = torch.cat([torch.logspace(-7, -1, 50), torch.linspace(0.1, 1 - 1e-6, 50)])
    torch.testing.assert_close(normal_quantile(shares), torch.special.ndtri(shares), atol=1e-5, rtol=1e-5)
    policy = trained("cql", "continuous").adjust(stochastic=True)
    file = stitchrl.export(policy, tmp_path / "cql.onnx").path
    assert assert_plays_alike(policy, file, lambda _, batch: np.float32([[1000, 0]] * batch)).std() > 1


def test_names_labels_and_masks_come_from_the_run(tmp_path, capsys):
    random = np.random.default_rng(0)
    data = stitchrl.Dataset.from_arrays(
        observations={"gap": random.normal(size=60), "gear": random.choice(["high", "low"], 60)},
        actions=random.choice(["brake", "coast", "größer"], 60),
        rewards=random.normal(size=60),
        terminals=np.arange(60) % 6 == 5,
        action_masks=np.ones((60, 3), bool),
    )
    policy = trained("aem", "discrete", data, out=tmp_path / "run")
    main(["export", str(tmp_path / "run"), "--out", str(file := tmp_path / "new" / "aem.onnx")])
    assert "matched PyTorch" in capsys.readouterr().out
    facts = onnxruntime.InferenceSession(file).get_modelmeta().custom_metadata_map
    assert json.loads(facts["observations"]) == ["gap", "gear=high", "gear=low"]
    assert json.loads(facts["labels"]) == ["brake", "coast", "größer"]
    assert str(Path(stitchrl.__file__).parent).encode() not in file.read_bytes()

    assert "masks" in stitchrl.export(policy, file).inputs
    seen, masks = data.observations[:3].copy(), np.eye(3, dtype=bool)
    agent, outputs = policy.start(3), Runner(file, 3).act(observations=seen, masks=masks)
    assert (
        outputs["actions"].tolist() == agent.act(seen, masks=masks).tolist() == ["brake", "coast", "größer"]
    )
    for name, expected in agent.uncertainty._asdict().items():
        np.testing.assert_allclose(outputs[name], expected, atol=1e-5)
    seen[0, 0], masks[1] = np.nan, False
    assert Runner(file, 3).act(observations=seen, masks=masks)["valid"].tolist() == [False, False, True]


def test_several_discrete_columns_come_by_name_and_no_path_is_kept(tmp_path):
    random = np.random.default_rng(0)
    data = stitchrl.Dataset.from_arrays(
        observations=random.normal(size=(60, 2)),
        actions={"gear": random.choice([1, 2, 5], 60), "cooler": random.choice(["off", "on"], 60)},
        rewards=random.normal(size=60),
        terminals=np.arange(60) % 6 == 5,
        discrete=True,
    )
    plant = Environment(id="Plant-v0", kwargs={"xml_file": str(tmp_path / "plant.xml"), "tanks": 2})
    data = replace(data, task=data.task.model_copy(update={"environment": plant}))
    policy = trained("aem", "discrete", data)
    file = stitchrl.export(policy, tmp_path / "aem.onnx").path
    chosen = DOCS["Controller"](file, 60).act(data.observations)
    np.testing.assert_equal(chosen, policy.start(60).act(data.observations))
    facts = onnxruntime.InferenceSession(file).get_modelmeta().custom_metadata_map
    assert json.loads(facts["parts"]) == {"gear": {"labels": [1, 2, 5]}, "cooler": {"labels": ["off", "on"]}}
    assert json.loads(facts["task"])["environment"]["kwargs"] == {"tanks": 2}
    assert not any(
        str(folder).encode() in file.read_bytes() for folder in (tmp_path, Path(torch.__file__).parent)
    )


def test_a_users_file_is_not_replaced(tmp_path):
    policy = trained("bc", "continuous")
    for name, write in [("log.csv", policy.save), ("theirs.onnx", lambda out: stitchrl.export(policy, out))]:
        (tmp_path / name).write_text("theirs")
        with pytest.raises(StitchError, match="exists and is not"):
            write(tmp_path / name)
        assert (tmp_path / name).read_text() == "theirs"


def test_an_image_policy_stacks_its_frames_inside_the_graph(tmp_path):
    def frames(random, count):
        return random.integers(256, size=(count, 40, 40), dtype=np.uint8)

    random = np.random.default_rng(0)
    data = stitchrl.Dataset.from_arrays(
        observations=frames(random, 40),
        actions=random.normal(size=(40, 2)),
        rewards=random.normal(size=40),
        terminals=np.arange(40) % 10 == 9,
    )
    policy = stitchrl.train(data, "bc", steps=2, batch_size=4, hidden=8, quiet=True)
    assert_plays_alike(policy, stitchrl.export(policy, tmp_path / "images.onnx").path, frames, steps=10)


def test_a_graph_that_differs_is_not_written(tmp_path, monkeypatch):
    policy, forward = trained("bc", "continuous", modes=1), DirectActor.forward
    good = stitchrl.export(policy, file := tmp_path / "policy.onnx").path.read_bytes()
    monkeypatch.setattr(
        DirectActor, "forward", lambda *given: forward(*given) + torch.compiler.is_exporting()
    )
    with pytest.raises(StitchError, match="does not act as the policy does"):
        stitchrl.export(policy, file)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [good]


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("log.csv", {}, "ends in .onnx"),
        ("a.onnx", {"masks": True}, "discrete"),
        ("a.onnx", {"history": 2}, "acting"),
    ],
)
def test_mistakes_are_named(out, options, message, tmp_path):
    with pytest.raises(StitchError, match=message):
        stitchrl.export(trained("bc", "continuous"), tmp_path / out, **options)
