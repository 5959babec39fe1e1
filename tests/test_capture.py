"""Replayed updates and actions. On a GPU these use CUDA graphs, and elsewhere a recording of the same calls."""

import numpy as np
import pytest
import torch
from tasks import METHODS, play_along, small, valve_log
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import stitchrl
from stitchrl import capture
from stitchrl.catalogue import find
from stitchrl.training import loop
from stitchrl.training.trainer import build
from stitchrl.training.update import Update

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def storages(tree):
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(tree) if torch.is_tensor(leaf)}


class Tape(TorchDispatchMode):
    """Every operator that is called, with its very tensors and numbers, as a CUDA graph keeps them."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is torch.ops.aten.index.Tensor:
            assert all(index is None or index.dtype != torch.bool for index in args[1]), "a mask picks rows"
        else:
            assert not WAITS & set(operator.tags), f"{operator} waits for the device"
        assert operator is not torch.ops.aten.lift_fresh.default, "a tensor is made from the host's numbers"
        for argument, given in zip(operator._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(given)]
        results = operator(*args, **kwargs)
        if operator._schema.is_mutable or not storages(results) <= storages(args):  # a view needs no replay
            self.calls.append((operator, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs, results))))
        return results

    @torch.no_grad()
    def undo(self):
        for tensor, before in reversed(self.overwritten):
            tensor.detach().copy_(before)

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, results in self.calls:
            for kept, new in zip(tree_leaves(results), tree_leaves(operator(*args, **kwargs)), strict=True):
                if kept is not None and kept is not new:
                    kept.copy_(new)


class TapeRecorder:
    def run(self, work):
        return work()

    def record(self, work):
        # A tensor that is made without naming its device lands on `meta`, and fails when it is used.
        with torch.random.fork_rng(), torch.device("meta"), Tape() as tape:
            result = work()
        tape.undo()
        return lambda: tape.replay() or result


@pytest.fixture
def both_ways(monkeypatch):
    """Call a function with replays, and then without."""

    def one_hot(indices, count):  # the CPU's reads the indices' range, which a GPU's does not
        return (indices[..., None] == torch.arange(count, device=indices.device)).long()

    def call(function):
        recorder, recordings = capture.recorder(torch.device(DEVICE)) or TapeRecorder(), []
        record = recorder.record
        recorder.record = lambda work: recordings.append(work) or record(work)
        monkeypatch.setattr(capture, "recorder", lambda device: recorder if device.type == DEVICE else None)
        replayed = function()
        assert recordings
        monkeypatch.setattr(capture, "recorder", lambda device: None)
        return replayed, function()

    monkeypatch.setattr(torch.nn.functional, "one_hot", one_hot)
    return call


def assert_agree(replayed, plain):
    torch.testing.assert_close(replayed, plain, **({"rtol": 1e-2, "atol": 1e-3} if DEVICE == "cuda" else {}))


@pytest.mark.parametrize(
    ("algo", "kind", "settings"),
    [
        *((algo, kind, {}) for algo, kind in METHODS if algo != "svg"),  # which is not replayed
        ("edt", "continuous", {"dropout": 0.1}),
        ("aem", "discrete", {"preset": "driving", "independent": True}),
        ("s4rl", "continuous", {"augmentation": "adversarial"}),
        ("tsbc", "continuous", {"reward_model": "wgan", "model_steps": 30}),
    ],
)
def test_replayed_updates_agree_with_plain_ones(algo, kind, settings, both_ways, monkeypatch):
    logged = []
    monkeypatch.setattr(loop.Loop, "_log", lambda self, stage, step, means: logged.append(means))
    if "target_period" in find(algo, kind).settings.model_fields:
        settings = settings | {"target_period": 3}

    def train():
        logged.clear()
        policy = stitchrl.train(
            valve_log(kind), algo, steps=30, device=DEVICE, **small(algo, kind, **settings)
        )
        return policy.weights().state_dict(), logged.copy()

    assert_agree(*both_ways(train))


def test_several_tasks_are_replayed_together(both_ways):
    logs = {kind: valve_log(kind) for kind in ("discrete", "continuous")}

    def train():
        policy = stitchrl.train(logs, "edt", steps=10, device=DEVICE, **small("edt", "discrete"))
        return [task.weights().state_dict() for task in policy.values()]

    assert_agree(*both_ways(train))


def test_replays_draw_fresh_batches(both_ways):
    def batches():
        torch.manual_seed(0)
        algorithm = find("bc", "discrete")
        method = build(algorithm, algorithm.resolve(None, {}), valve_log("discrete"), torch.device(DEVICE))
        loss = method.loss
        method.loss = lambda batch: loss(batch) | {"rows": batch.rows.float().mean()}
        update = Update(method)
        return torch.stack([update(step)["rows"] for step in range(20)]).tolist()

    replayed, plain = both_ways(batches)
    assert len(set(replayed)) == 20
    assert replayed == plain


@pytest.mark.parametrize("kind", ["discrete", "continuous"])
@pytest.mark.parametrize(
    ("algo", "acting"), [("edt", {}), ("edt", {"history": "local", "condition": "sample"}), ("dt", {})]
)
def test_replayed_actions_agree_with_plain_ones(algo, acting, kind, both_ways):
    data = valve_log(kind)
    policy = (
        stitchrl.train(data, algo, steps=100, device="cpu", **small(algo, kind)).adjust(**acting).to(DEVICE)
    )
    observations = data.observations[:96].reshape(24, 4, 2)

    def act():
        agent, actions = policy.start(4), [play_along(policy, observations)]
        for time, seen in enumerate(observations):
            if time == 8:
                agent.keep([0, 2, 3])
            masks = [[False, True, True]] * agent.batch if kind == "discrete" and time > 15 else None
            actions.append(agent.act(seen[: agent.batch], np.zeros(agent.batch), masks=masks))
        return actions

    assert_agree(*both_ways(act))


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed capture can leave the GPU unusable")
@pytest.mark.parametrize(
    "work",
    [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x * torch.randn(3), lambda x: x.nonzero()],
)
def test_the_tape_refuses_what_a_graph_would(work):
    ones = torch.ones(3)
    with pytest.raises((AssertionError, RuntimeError)):
        TapeRecorder().record(lambda: work(ones))
