"""The work that `speed.py` times. Each function runs in a process of its own, and imports only its own library."""

import time
from contextlib import contextmanager
from functools import partial

import numpy as np
from equal import d3rlpy_config, d3rlpy_scalers
from turns import Clock

EPISODE = 1000
HOPPER, NEVER_FALLS = "Hopper-v5", {"terminate_when_unhealthy": False}


def made_up(rows, discrete=False, observations=17, actions=6):
    """A log's arrays, by default at HalfCheetah's widths. Every other episode is cut off."""
    random, step = np.random.default_rng(0), np.arange(rows) % (2 * EPISODE)
    chosen = random.integers(actions, size=rows) if discrete else 2 * random.random((rows, actions), "f4") - 1
    return {
        "observations": random.standard_normal((rows, observations), np.float32),
        "actions": chosen,
        "rewards": random.standard_normal(rows, np.float32),
        "terminals": step == EPISODE - 1,
        "timeouts": step == 2 * EPISODE - 1,
    }


def milliseconds(call):
    began = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - began)


@contextmanager
def after_each_update(callback):
    """What d3rlpy's `callback` does, which `train` does not offer."""
    from stitchrl.training.update import Update

    original = Update.__call__

    def call(update, step):
        terms = original(update, step)
        callback(step + 1)
        return terms

    Update.__call__ = call
    try:
        yield
    finally:
        Update.__call__ = original


def our_policy(algo, log, settings, count=1, device="cpu", out=None):
    import stitchrl

    data = stitchrl.Dataset.from_arrays(**made_up(**log), discrete=log.get("discrete", False))
    return stitchrl.train(data, algo, steps=count, out=out, device=device, quiet=True, **settings), data


def d3rlpy_policy(algo, log, settings, count=1, device="cpu", clock=None):
    import d3rlpy

    d3rlpy.seed(0)
    arrays = made_up(**log)
    options = d3rlpy_scalers(algo, arrays, fitted=True) | {"compile_graph": device == "cuda"}
    config = d3rlpy_config(algo, log.get("discrete", False), settings, count, **options)
    learner, data = (
        config.create("cuda:0" if device == "cuda" else "cpu:0"),
        d3rlpy.dataset.MDPDataset(**arrays),
    )
    _fit(learner, data, count, clock)
    return learner, data


def _fit(learner, data, count, clock):
    """One epoch, with the default logger, which writes files."""
    callback = clock and (lambda _, epoch, done: clock.tick(done))
    learner.fit(data, count, count, show_progress=False, callback=callback)


def train_stitchrl(algo, log, settings, count, device):
    clock = Clock(count, device)
    with after_each_update(clock.tick):
        our_policy(algo, log, settings, count, device, out="run")
    return clock.result()


def train_d3rlpy(algo, log, settings, count, device):
    d3rlpy_policy(algo, log, settings, count, device, clock := Clock(count, device))
    return clock.result()


def train_plain(algo, log, settings, count, device):
    import plain_edt
    import plain_ensemble

    trainer = {"edt": plain_edt, "aem": plain_ensemble}[algo].trainer
    return _repeat(trainer(made_up(**log), EPISODE, settings, device), count, device)


def _repeat(call, count, device):
    clock = Clock(count, device)
    for step in range(count):
        call(step)
        clock.tick(step + 1)
    return clock.result()


def act_stitchrl(count, device):
    from search import paper_size_policy, streaming_action

    act = streaming_action(paper_size_policy().to(device), 1)
    return _repeat(lambda step: act(), count, device)


def evaluate_stitchrl(log, settings, count, length):
    import stitchrl

    policy, _ = our_policy("dt", log, settings)
    began = time.perf_counter()
    found = stitchrl.evaluate(policy, HOPPER, count, max_steps=length, env_settings=NEVER_FALLS, quiet=True)
    assert set(found.lengths) == {length}
    return {"ms": 1000 * (time.perf_counter() - began) / count}


def evaluate_d3rlpy(log, settings, count, length):
    import gymnasium
    from d3rlpy.metrics import evaluate_transformer_with_environment

    actor = d3rlpy_policy("dt", log, settings)[0].as_stateful_wrapper(target_return=100)
    # Made before the clock starts, or a few episodes would bear a cost that belongs to a hundred.
    env = gymnasium.make(HOPPER, max_episode_steps=length, **NEVER_FALLS)
    return {"ms": milliseconds(lambda: evaluate_transformer_with_environment(actor, env, count)) / count}


def export_stitchrl(algo, log, settings):
    import stitchrl

    policy, _ = our_policy(algo, log, settings)
    return {"ms": milliseconds(lambda: stitchrl.export(policy, "policy.onnx"))}


def export_d3rlpy(algo, log, settings):
    import torch

    policy, _ = d3rlpy_policy(algo, log, settings)
    # d3rlpy hands over a TorchScript trace, which PyTorch's present default exporter refuses.
    torch.onnx.export = partial(torch.onnx.export, dynamo=False)
    return {"ms": milliseconds(lambda: policy.save_policy("policy.onnx"))}
