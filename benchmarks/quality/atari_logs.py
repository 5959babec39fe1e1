"""Make Atari logs of mixed skill, and measure random play in the same games.

    python benchmarks/quality/atari_logs.py WEIGHTS OUT [--steps 40000]

WEIGHTS is a folder with greydanus/baby-a3c's networks as {pong,breakout,spaceinvaders}_80M.npz.
"""

import argparse
from itertools import count
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import stitchrl
from stitchrl.data import frame_store
from stitchrl.data.atari import episode
from stitchrl.envs.atari import Atari, legal_actions
from stitchrl.evaluation.statistics import mean_interval

GAMES = ("Pong", "Breakout", "SpaceInvaders")
RANDOM_SHARES = (0.0, 0.05, 0.0, 0.15, 0.02, 0.4)  # of each game's actions, in turn


class A3C(nn.Module):
    def __init__(self, path):
        super().__init__()
        with np.load(path) as file:
            weights = {name: torch.from_numpy(file[name]) for name in file if "critic" not in name}
        for layer in range(1, 5):
            self.add_module(f"conv{layer}", nn.Conv2d(32 if layer > 1 else 1, 32, 3, stride=2, padding=1))
        self.gru = nn.GRUCell(32 * 5 * 5, 256)
        self.actor_linear = nn.Linear(256, len(weights["actor_linear.bias"]))
        self.load_state_dict(weights)

    @torch.inference_mode()
    def forward(self, screen, memory):
        """A screen [210, 160, 3] -> the probabilities of the game's minimal actions, and the new memory."""
        grey = screen[35:195] @ np.full(3, 1 / 3, dtype=np.float32)
        grey = (grey - grey.min()) / (np.ptp(grey) or 1)
        x = torch.tensor(np.asarray(Image.fromarray(grey).resize((80, 80), Image.BILINEAR)))[None, None]
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            x = F.elu(conv(x))
        memory = self.gru(x.flatten(1), memory)
        return self.actor_linear(memory)[0].double().softmax(0).numpy(), memory


def play(env, game, net, random_share, seed):
    """One whole game, in which a share of the actions is drawn evenly from the legal ones."""
    rng, legal, memory = np.random.default_rng(seed), legal_actions(game), None
    frame, info = env.reset(seed=seed)
    frames, lives, actions, rewards = [frame], [info["lives"]], [], []
    terminated = truncated = False
    while not (terminated or truncated):
        chances = None
        if random_share < 1:
            chances, memory = net(env.render(), memory)
            chances = (1 - random_share) * chances + random_share / len(legal)
        actions.append(rng.choice(legal, p=chances))
        frame, reward, terminated, truncated, info = env.step(actions[-1])
        frames.append(frame)
        lives.append(info["lives"])
        rewards.append(reward)
    return episode(game, np.stack(frames), actions, rewards, terminated, lives)


def games_of_mixed_skill(game, net, steps, first_seed):
    with Atari(game, render_mode="rgb_array") as env:
        for index in count():
            played = play(env, game, net, RANDOM_SHARES[index % len(RANDOM_SHARES)], first_seed + index)
            yield played
            if (steps := steps - played.steps) <= 0:
                return


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--games", nargs="+", choices=GAMES, default=GAMES)
    parser.add_argument("--steps", type=int, default=40_000, help="at least, for each game")
    parser.add_argument("--seed", type=int, default=1_000_000, help="far from those of evaluation")
    parser.add_argument("--random-episodes", type=int, default=20)
    args = parser.parse_args()
    torch.set_num_threads(1)

    for game in args.games:
        net, out = A3C(args.weights / f"{game.lower()}_80M.npz"), args.out / game.lower()
        frame_store.write(out, games_of_mixed_skill(game, net, args.steps, args.seed))
        data = stitchrl.load(out)
        print(
            f"{game}: {data.steps:,} steps in {data.episodes} games, mean score {data.returns.mean():.1f} "
            f"(from {data.returns.min():g} to {data.returns.max():g})"
        )
        with Atari(game) as env:
            scores = [play(env, game, None, 1, seed).returns[0] for seed in range(args.random_episodes)]
        if interval := mean_interval(scores):
            print(
                f"  random play: {np.mean(scores):.2f}, 95% interval {interval[0]:.2f} to {interval[1]:.2f}"
            )


if __name__ == "__main__":
    main()
