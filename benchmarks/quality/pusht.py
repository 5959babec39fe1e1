"""BC on the Push-T demonstrations (Chi et al. 2023), scored in gym-pusht.

    python benchmarks/quality/pusht.py pusht_cchi_v7.npz modes=1 modes=5 modes=5,chunk=8

It needs `pip install --no-deps gym-pusht pymunk shapely pygame-ce cffi`. The file holds `state`, `action` and
`episode_ends`. An episode's score is its best coverage of the goal, as a share of the 95% that counts as success.
"""

import sys
import time
from types import ModuleType, SimpleNamespace

import numpy as np

import stitchrl

EPISODES, STEPS = 50, 300


def features(states, before):
    """The pusher, its last move, the block, and the pusher's place as the block sees it."""
    pusher, block, (cos, sin) = states[:, :2], states[:, 2:4], (np.cos(states[:, 4]), np.sin(states[:, 4]))
    x, y = (pusher - block).T
    return np.column_stack(
        [pusher, pusher - before[:, :2], block, cos, sin, cos * x + sin * y, cos * y - sin * x]
    )


def demonstrations(path):
    file = np.load(path)
    states, last = file["state"], np.isin(np.arange(len(file["state"])) + 1, file["episode_ends"])
    before = np.where(np.roll(last, 1)[:, None], states, np.roll(states, 1, 0))
    return stitchrl.Dataset.from_arrays(
        observations=features(states, before), actions=file["action"], rewards=1.0 * last, terminals=last
    )


def scores(act):
    import pymunk

    sys.modules.setdefault("cv2", ModuleType("cv2"))  # it only draws
    pymunk.Space.add_collision_handler = lambda *_: (
        SimpleNamespace()
    )  # it only counts, and pymunk 7 dropped it
    from gym_pusht.envs.pusht import PushTEnv

    envs, best = [PushTEnv() for _ in range(EPISODES)], np.zeros(EPISODES)
    before = states = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(envs)])
    for _ in range(STEPS):
        actions, before = act(features(states, before)), states.copy()
        for row in np.flatnonzero(best < 1):
            states[row], reward, *_ = envs[row].step(actions[row].astype(float))
            best[row] = max(best[row], reward)
    return best


if __name__ == "__main__":
    data = demonstrations(sys.argv[1])
    for text in sys.argv[2:]:
        began, settings = time.process_time(), dict(pair.split("=") for pair in text.split(","))
        policy = stitchrl.train(data, "bc", holdout=0, quiet=True, **settings)
        seconds, best = time.process_time() - began, scores(policy.start(EPISODES).act)
        print(
            f"{text}: {best.mean():.2f} ± {best.std(ddof=1) / EPISODES**0.5:.2f}, {seconds:.0f} s", flush=True
        )
