"""The Atari environment."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from atari_files import PAPER_GAMES
from gymnasium.utils.env_checker import check_env

from stitchrl import StitchError
from stitchrl.envs import atari
from stitchrl.envs.atari import Atari

MINIMAL_ACTIONS = (7, 9, 18, 9, 4, 18, 18, 9, 18, 3, 18, 18, 6, 8, 6, 18, 10, 9, 10, 18)


def play(env, seed, steps=100):
    frames, actions = [env.reset(seed=seed)[0]], np.random.default_rng(0).choice([1, 3, 4], steps)
    return np.array(frames + [env.step(action)[0] for action in actions])


@pytest.mark.parametrize(("game", "legal"), [*zip(PAPER_GAMES, MINIMAL_ACTIONS, strict=True)])
def test_the_papers_games_reset_and_step(game, legal):
    atari.register()
    with gymnasium.make(atari.environment(game).id) as env:
        frame, info = env.reset(seed=0)
        assert frame.shape == (84, 84) and frame.dtype == np.uint8 and env.spec.max_episode_steps == 27_000
        assert info["action_mask"].shape == (18,) and info["action_mask"].sum() == legal
        assert all(env.step(action)[0] in env.observation_space for action in range(18))
    random, human = atari.environment(game).reference_returns
    assert random < human


def test_gymnasium_accepts_it():
    check_env(Atari("Pong"), skip_render_check=True, skip_close_check=True)


def test_a_seed_repeats_exactly_and_actions_stick():
    env = Atari("Breakout")
    first, other, again = play(env, 2**40), play(env, 1), play(env, 2**40)
    assert (first == again).all() and (first != other).any()
    plain = Atari("Breakout", sticky_actions=0)
    assert (play(plain, 0) == play(plain, 1)).all()


def test_a_whole_game_with_raw_rewards_and_the_screen_that_is_played():
    env, rng = Atari("SpaceInvaders", render_mode="rgb_array"), np.random.default_rng(0)
    frame, info = env.reset(seed=0)
    lives, rewards, terminated = [info["lives"]], [], False
    assert np.abs(atari.shrink(env.render()[None])[0].astype(int) - frame).max() <= 1
    while not terminated:
        frame, reward, terminated, _, info = env.step(rng.choice(atari.legal_actions("SpaceInvaders")))
        # A frame is the brighter of the last two screens, of which the second is rendered.
        assert terminated or (atari.shrink(env.render()[None])[0] <= frame.astype(int) + 1).all()
        lives.append(info["lives"])
        rewards.append(reward)
    assert set(lives) >= {1, 2, 3} and max(rewards) >= 5
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)


def test_the_time_limit_truncates(monkeypatch):
    monkeypatch.setattr(atari, "MAX_STEPS", 5)
    (env := Atari("Pong")).reset(seed=0)
    assert [env.step(0)[2:4] for _ in range(5)] == [(False, False)] * 4 + [(False, True)]


def test_mistakes_are_named():
    with pytest.raises(StitchError, match="Did you mean 'Pong'"):
        Atari("Pung")
    (env := Atari("Skiing")).reset(seed=0)
    env.step(17)  # which this game's console does not know
    with pytest.raises(StitchError, match="from 0 to 17"):
        env.step(18)


def test_registering_does_not_import_the_emulator():
    script = (
        "import sys, gymnasium; from stitchrl.envs import atari; atari.register(); atari.register();"
        "assert {'Atari/Pooyan-v0', 'Atari/UpNDown-v0'} < {*gymnasium.registry} and 'ale_py' not in sys.modules"
    )
    subprocess.run([sys.executable, "-W", "error", "-c", script], check=True)
