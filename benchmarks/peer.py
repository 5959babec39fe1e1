"""Score and time methods beside d3rlpy's, with equal data, scaling, networks, settings and updates.

    python benchmarks/peer.py PYTHON LOG ENV ALGO... [--steps 6000] [--width 64] [--seeds 0 1 2] [--threads 1]

PYTHON is an interpreter that has d3rlpy. Prints one JSON line for each run. Times are those of the training
call alone. With `--episodes 0`, nothing is evaluated.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np

LR, BATCH, TARGET_RATE, TARGET_PERIOD, CQL_WEIGHT, CQL_SAMPLES = 1e-3, 256, 0.005, 100, 1.0, 3


def train_ours(arrays, algo, seed, steps, width):
    from stitchrl import Dataset, train

    data = Dataset.from_arrays(**arrays)
    critic = {"target_rate": TARGET_RATE, "actor_lr": LR}
    settings = {
        "bc": {},
        "dqn": {"target_period": TARGET_PERIOD, "penalty": "huber"},
        "iql": critic | {"expectile": 0.7, "beta": 3},
        "td3bc": critic | {"layer_norm": False, "alpha": 2.5},
        "cql": {"alpha": CQL_WEIGHT}
        | (
            {"target_period": TARGET_PERIOD, "penalty": "huber"}
            if arrays["actions"].ndim == 1
            else critic | {"samples": CQL_SAMPLES}
        ),
    }[algo] | {"hidden": (width, width), "batch_size": BATCH, "lr": LR, "schedule": "constant"}
    began = time.perf_counter()
    policy = train(data, algo, steps=steps, seed=seed, device="cpu", quiet=True, **settings)
    return time.perf_counter() - began, policy.start().act


def train_d3rlpy(arrays, algo, seed, steps, width):
    import d3rlpy
    import torch._dynamo  # noqa: F401  (its optimisers import this on first use, which is not training)
    from d3rlpy import algos, optimizers, preprocessing

    d3rlpy.seed(seed)
    discrete, net = arrays["actions"].ndim == 1, d3rlpy.models.VectorEncoderFactory([width, width])
    common = {"batch_size": BATCH, "observation_scaler": preprocessing.StandardObservationScaler()}
    if not discrete:
        common["action_scaler"] = preprocessing.MinMaxActionScaler()
    if algo != "bc":
        common["reward_scaler"] = preprocessing.MultiplyRewardScaler(
            float(np.mean(arrays["rewards"] ** 2) ** -0.5)
        )
    single = common | {"learning_rate": LR, "encoder_factory": net}
    twin = common | {"actor_learning_rate": LR, "critic_learning_rate": LR, "tau": TARGET_RATE}
    twin |= {"actor_encoder_factory": net, "critic_encoder_factory": net}

    if algo == "bc":
        config = algos.DiscreteBCConfig(beta=0, **single) if discrete else algos.BCConfig(**single)
    elif algo == "dqn":
        config = algos.DQNConfig(target_update_interval=TARGET_PERIOD, **single)
    elif algo == "iql":
        cosine = optimizers.AdamFactory(lr_scheduler_factory=optimizers.CosineAnnealingLRFactory(steps))
        config = algos.IQLConfig(value_encoder_factory=net, actor_optim_factory=cosine, **twin)
    elif algo == "td3bc":
        config = algos.TD3PlusBCConfig(**twin)
    elif discrete:
        config = algos.DiscreteCQLConfig(alpha=CQL_WEIGHT, target_update_interval=TARGET_PERIOD, **single)
    else:
        fixed = {"conservative_weight": CQL_WEIGHT, "alpha_learning_rate": 0, "n_action_samples": CQL_SAMPLES}
        config = algos.CQLConfig(temp_learning_rate=LR, **fixed, **twin)

    data, learner = d3rlpy.dataset.MDPDataset(**arrays), config.create()
    began = time.perf_counter()
    learner.fit(data, steps, steps, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
    return time.perf_counter() - began, learner.predict


def mean_return(act, env_id, episodes):
    env, total = gymnasium.make(env_id), 0.0
    for episode in range(episodes):
        (seen, _), ended = env.reset(seed=episode), False
        while not ended:
            seen, reward, terminated, truncated, _ = env.step(act(seen[None])[0])
            total, ended = total + float(reward), terminated or truncated
    return round(total / episodes, 1)


def work(library, file, env, algo, seed, steps, width, episodes):
    """One run, in a process of its own."""
    train = train_ours if library == "stitchrl" else train_d3rlpy
    seconds, act = train(dict(np.load(file)), algo, seed, steps, width)
    print(
        json.dumps(
            {"seconds": round(seconds, 2), "return": mean_return(act, env, episodes) if episodes else None}
        )
    )


def main():
    import stitchrl

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("python", "log", "env"):
        parser.add_argument(name)
    parser.add_argument("algos", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    for name, default in {"steps": 6000, "width": 64, "threads": 1, "episodes": 100}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()

    data = stitchrl.load(given.log, env=given.env)
    flags = np.zeros((2, data.steps), dtype=bool)
    flags[:, data.offsets[1:] - 1] = data.terminated, ~data.terminated
    arrays = {name: getattr(data, name) for name in ("observations", "actions", "rewards")}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := f"{folder}/log.npz", **arrays, terminals=flags[0], timeouts=flags[1])
        for algo in given.algos:
            for seed in given.seeds:
                row = {"log": Path(given.log).stem, "algo": algo, "seed": seed}
                row |= {name: getattr(given, name) for name in ("steps", "width", "threads")}
                for library, python in {"stitchrl": sys.executable, "d3rlpy": given.python}.items():
                    job = (library, file, given.env, algo, seed, given.steps, given.width, given.episodes)
                    done = subprocess.run(
                        [python, "-c", f"import peer; peer.work(*{job!r})"],
                        cwd=Path(__file__).parent,
                        env=os.environ | {"OMP_NUM_THREADS": str(given.threads)},
                        stdout=subprocess.PIPE,
                        check=True,
                    )
                    row[library] = json.loads(done.stdout.splitlines()[-1])
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
