"""Learning from images."""

import shutil
from dataclasses import replace
from functools import cache

import gymnasium
import numpy as np
import pytest
import torch
from atari_files import PAPER_GAMES
from gymnasium.spaces import Box, Discrete
from tasks import play_along, same_weights

import stitchrl
from stitchrl.catalogue import algorithms, find
from stitchrl.catalogue.defaults import IMAGES
from stitchrl.training.returns import returns_to_go
from stitchrl.training.trainer import Trainer

ALGOS = sorted(
    name for (name, kind), known in algorithms().items() if kind == "discrete" and known.method in IMAGES
)


class Flash(gymnasium.Env):
    """One half of the screen lights up. Name the half that lit up a step earlier, so one frame is not enough."""

    action_space = Discrete(2)

    def __init__(self, shape=(36, 36)):
        self.observation_space = Box(0, 255, shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sides = []
        return self.draw(), {}

    def draw(self):
        self.sides.append(self.np_random.integers(2))
        frame = np.zeros(self.observation_space.shape, np.uint8)
        frame[:, 18 * self.sides[-1] :][:, :18] = 255
        return frame

    def step(self, action):
        reward = float(len(self.sides) > 1 and action == self.sides[-2])
        return self.draw(), reward, len(self.sides) > 4, False, {}


gymnasium.register("Flash-v0", Flash)


@cache
def flash_log(steps=800, shape=(36, 36)):
    env = Flash(shape)
    return stitchrl.collect(
        lambda: env, policy=lambda _: env.sides[-2:][0], noise=0.2, steps=steps, quiet=True
    )


def small(algo, **settings):
    sizes = {"hidden": (16, 16), "width": 16, "layers": 1, "context": 2, "members": 1}
    fields = algorithms()[algo, "discrete"].settings.model_fields
    sizes = {key: value for key, value in sizes.items() if key in fields} | {"features": 16, "batch_size": 16}
    if "members" in fields and fields["members"].default > 1:
        sizes["members"] = 3
    return sizes | {"frame_stack": 2, "shift": 1, "quiet": True} | settings


def course(data, algo, **settings):
    algorithm = find(algo, "discrete")
    return Trainer(algorithm, algorithm.resolve(None, settings, [data]), {None: data}, torch.device("cpu"))


@pytest.mark.parametrize("algo", ["edt", "dt", "bc", "iql", "aem"])
def test_it_learns_what_only_a_stack_of_frames_shows(algo):
    policy = stitchrl.train(flash_log(), algo, steps=300, lr=2e-3, **small(algo))
    assert stitchrl.evaluate(policy, "Flash-v0", 20, quiet=True).mean_return > 2.7  # guessing gets 1.5 of 3


@pytest.mark.parametrize("algo", ALGOS)
def test_resuming_and_reloading(algo, tmp_path):
    data, settings = flash_log(40, (36, 36, 3)), small(algo, schedule="constant", warmup=0, rotation=3)
    whole = stitchrl.train(data, algo, steps=4, **settings)
    stitchrl.train(data, algo, steps=1 if algo == "iql" else 2, out=tmp_path, **settings)
    resumed = stitchrl.train(data, algo, steps=4, out=tmp_path, **settings)
    assert same_weights(whole, resumed)
    seen = data.observations[:12].reshape(6, 2, 36, 36, 3)
    assert (play_along(stitchrl.load_policy(tmp_path), seen) == play_along(whole, seen)).all()


@pytest.mark.parametrize("algo", ["dt", "dqn"])
def test_training_sees_the_features_that_acting_does(algo):
    random = np.random.default_rng(0)
    data = stitchrl.Dataset.from_arrays(
        observations=random.integers(256, size=(30, 36, 40), dtype=np.uint8),
        actions=random.integers(2, size=30),
        rewards=np.zeros(30),
        terminals=np.isin(np.arange(30), [0, 2, 11, 29]),
    )
    lessons = course(data, algo, shift=0, frame_stack=3, batch_size=64)
    learner, policy, seen = lessons.learner.eval(), lessons.policy(0), []
    hook = policy.scaling.vision.register_forward_hook(
        lambda _, __, features: seen.append(features[0].clone())
    )
    agent, expected = policy.start(), torch.zeros(34, 128)
    for step, row in enumerate(learner.replay.steps()):
        agent.act(data.observations[step][None], [0], reset=[step in data.offsets])
        expected[row] = seen[-1]
    assert len(seen) == 30  # each frame is encoded once
    hook.remove()

    batch = learner.sample()
    valid, followed = (batch.valid, batch.next_weights > 0) if algo == "dt" else (..., batch.continues > 0)
    torch.testing.assert_close(batch.observations[valid], expected[batch.rows][valid], atol=1e-4, rtol=0)
    torch.testing.assert_close(
        batch.next_observations[followed], expected[batch.rows + 1][followed], atol=1e-4, rtol=0
    )


def test_rewards_are_clipped_and_a_lost_life_ends_the_backup():
    data = replace(
        flash_log(4), rewards=np.float32([5, 1, -7, 0.5]), life_lost=np.array([False, True, False, False])
    )
    replay = course(data, "edt", reward_clip=1).learner.replay
    assert replay.continues[:4].tolist() == [1, 0, 1, 0]
    assert returns_to_go(replay, 0.5, by_life=True)[:4].tolist() == [1.5, 1, -0.75, 0.5]
    assert returns_to_go(replay)[:4].tolist() == [1.5, 0.5, -0.5, 0.5]


def test_methods_that_need_vectors_say_so():
    with pytest.raises(stitchrl.StitchError, match=r"qdt cannot learn from images. Use one of: aem, bc"):
        stitchrl.train(flash_log(40), "qdt")
    with pytest.raises(stitchrl.StitchError, match="these observations are images"):
        stitchrl.collect("Flash-v0", steps=10)


def game_log(game):
    return stitchrl.collect(f"Atari/{game}-v0", quality="random", steps=12, quiet=True)


def test_the_papers_twenty_games_under_one_policy():
    policy = stitchrl.train([game_log(game) for game in PAPER_GAMES], steps=1, **small("edt"))
    assert len({id(task.actor.action_head.weight) for task in policy.values()}) == 1
    assert len({id(task.scaling.vision.encoder.linear.weight) for task in policy.values()}) == 1
    assert {task.actor.config.bins for task in policy.values()} == {120}
    scores = stitchrl.evaluate(policy, episodes=1, max_steps=3, quiet=True)
    assert [task.lengths for task in scores.tasks.values()] == [[3]] * 20
    assert np.isfinite([scores.normalized_score, scores.normalized_iqm]).all()


def test_the_paper_preset_makes_real_updates(tmp_path):
    """With a GPT-2 of one small block in place of the real one, which test_gpt2.py loads."""
    from transformers import GPT2Config, GPT2Model

    gpt2 = GPT2Model(GPT2Config(n_embd=24, n_head=12, n_layer=1, vocab_size=2, n_positions=2))
    gpt2.save_pretrained(tmp_path / "gpt2")
    settings = dict(pretrained=str(tmp_path / "gpt2"), width=24, layers=1, features=8, batch_size=2, warmup=0)
    logs, arguments = (
        [game_log("Pong"), game_log("Qbert")],
        dict(preset="paper", out=tmp_path / "run", **settings),
    )
    weight = (
        stitchrl.train(logs, steps=1, **arguments)["Atari/Qbert-v0"].actor.transformer.blocks[0].expand.weight
    )
    moved = (weight - gpt2.h[0].mlp.c_fc.weight.T).abs().max().item()
    assert moved == pytest.approx(1e-4, rel=0.05)  # Adam's first step is its learning rate
    shutil.rmtree(tmp_path / "gpt2")
    assert stitchrl.train(logs, steps=2, **arguments)["Atari/Pong-v0"].origin.steps == 2
