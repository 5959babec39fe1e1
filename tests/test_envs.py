"""Finding simulators, and the ways in which an environment can be given."""

import sys
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from tasks import valve_log

import stitchrl
from stitchrl import StitchError
from stitchrl.envs import simulators
from stitchrl.envs.actions import ActionMap, flatten, unflatten
from stitchrl.envs.catalog import describe
from stitchrl.spaces import ActionPart, ContinuousActions, DiscreteActions, MixedActions

SPACES = [
    MultiDiscrete([3, 2], start=[4, -1]),
    MultiDiscrete([[2, 3], [3, 2]]),
    MultiDiscrete([3]),
    MultiBinary(12),
    Tuple([Discrete(3, start=1), Box(-2, 2, (2,))]),
    Dict(valve=Box(20, 80, ()), cooler=Discrete(2)),
    Dict(arm=Box(-1, 1, (2,)), grip=Box(0, 5, (1,))),
    Dict(arm=Tuple([Box(-1, 1, (2, 2)), MultiBinary(2)]), gear=Discrete(4)),
]


class Strict(gymnasium.Env):
    """Takes nothing but its space's own actions, and pays a different weight for each of their numbers."""

    observation_space = Box(0, 1, (1,))

    def __init__(self, space):
        self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, 4)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.left -= 1
        return (
            self.np_random.random(1, np.float32),
            pay(flatten(self.action_space, action)),
            not self.left,
            False,
            {},
        )


def pay(numbers):
    return numbers @ np.arange(1, numbers.shape[-1] + 1)


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_any_action_space_is_collected_saved_and_resumed(space, tmp_path, monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry,
        "Strict-v0",
        gymnasium.envs.registration.EnvSpec("Strict-v0", lambda: Strict(space)),
    )
    data = stitchrl.collect("Strict-v0", tmp_path / "log", quality="random", steps=40, quiet=True)
    saved = stitchrl.load(tmp_path / "log")
    logged = ActionMap(saved.task.actions, space).to_env(saved.task.actions.decode(saved.actions))
    np.testing.assert_allclose(pay(logged), saved.rewards, rtol=1e-5, atol=1e-5)
    again = stitchrl.collect("Strict-v0", tmp_path / "log", quality="random", steps=40, quiet=True)
    assert again.fingerprint == saved.fingerprint == data.fingerprint


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_a_clone_plays_the_action_that_was_logged(space):
    space.seed(0)
    favourite, other = space.sample(), space.sample()
    data = stitchrl.collect(
        Strict(space), policy=lambda seen: favourite if seen[0] < 0.5 else other, steps=200
    )
    policy = stitchrl.train(data, "bc", steps=150, hidden=16, lr=0.02, batch_size=64, quiet=True)
    played = stitchrl.evaluate(policy, lambda: Strict(space), 20)
    gaps = np.subtract.outer(
        np.concatenate(played.rewards), [pay(flatten(space, each)) for each in (favourite, other)]
    )
    assert np.median(np.abs(gaps).min(1)) < 0.05 * np.ptp(data.rewards) + 1e-3
    # The noise takes labels that the policy has never seen.
    noisy = stitchrl.collect(lambda: Strict(space), policy=policy, noise=0.5, steps=60)
    assert len(set(noisy.rewards)) > 2


def test_named_actions_are_matched_by_name_and_never_by_position():
    valve = ActionPart(name="Valve", space=ContinuousActions(low=(0,), high=(1,)))
    mode = ActionPart(name="mode", space=DiscreteActions(labels=(0, 2)))
    actions, answer = MixedActions(parts=(valve, mode)), {"Valve": np.array([0.5]), "mode": np.array([2])}

    def sent(space):
        return unflatten(space, ActionMap(actions, space).to_env(answer))[0]

    assert sent(Dict({"mode": Discrete(3), "valve": Box(0, 1, ())})) == {"mode": 2, "valve": 0.5}
    assert sent(Tuple([Box(0, 1, ()), Discrete(3)])) == (0.5, 2)
    assert sent(Box(0, 2, (2,))).tolist() == [0.5, 2]
    with pytest.raises(StitchError, match="are Valve, mode, but the environment's are a, b"):
        sent(Dict(a=Box(0, 1, ()), b=Discrete(3)))
    for unfit in (Tuple([Box(0, 1, ()), Discrete(2)]), MultiDiscrete([3, 3]), Box(0, 2, (3,))):
        with pytest.raises(StitchError, match=r"answers with 1 continuous value\(s\) and one of \[0, 2\]"):
            sent(unfit)


@pytest.mark.parametrize(
    "answer", [{"cooler": 1}, {"cooler": 0.5, "valve": 30}, {"cooler": 2, "valve": 30}, 1]
)
def test_a_functions_mixed_answer_is_checked(answer):
    with pytest.raises(StitchError, match="is not an action of"):
        stitchrl.collect(Strict(SPACES[5]), policy=lambda _: answer, steps=3)


@pytest.fixture(scope="module")
def balancer():
    return stitchrl.train(
        stitchrl.collect("CartPole-v1", quality="random", steps=100), "bc", steps=5, hidden=8
    )


@pytest.mark.parametrize("mode", AutoresetMode)
def test_an_object_or_a_vector_plays_the_ids_episodes(balancer, mode):
    def vector():
        return SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 3, autoreset_mode=mode)

    expected, given = stitchrl.evaluate(balancer, episodes=7, seed=1).returns, vector()
    assert len(set(expected)) > 1
    for env in (gymnasium.make("CartPole-v1"), given, vector):
        assert stitchrl.evaluate(balancer, env, 7, seed=1).returns == expected
    assert not given.closed
    one, many = (stitchrl.collect(env, quality="random", steps=150) for env in ("CartPole-v1", given))
    assert one.fingerprint == many.fingerprint
    np.testing.assert_array_equal(one.final_observations, many.final_observations)


def test_a_vectors_masks_reach_the_policy():
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    one, many = (
        stitchrl.collect(env, quality="random", steps=300) for env in (taxi, gymnasium.make_vec(taxi, 2))
    )
    np.testing.assert_array_equal(one.action_masks, many.action_masks)


def test_what_cannot_be_played_is_named(balancer):
    for env, options, message in [
        (7, {}, "not a int"),
        (lambda: None, {}, "not a NoneType"),
        (gymnasium.make("CartPole-v1"), {"workers": 1}, "an id or a function"),
        (gymnasium.make("CartPole-v1"), {"env_settings": {"g": 1}}, "go with an id"),
    ]:
        with pytest.raises(StitchError, match=message):
            stitchrl.evaluate(balancer, env, **options)


@pytest.mark.parametrize(("env", "shape"), [("ALE/Pong-v5", (210, 160, 3)), ("AdroitHandDoor-v1", (39,))])
def test_a_known_simulators_package_is_imported(env, shape):
    assert stitchrl.collect(env, quality="random", steps=2).task.observations.shape == shape


def test_a_missing_simulator_names_its_extra(monkeypatch):
    monkeypatch.setattr(simulators, "find_spec", lambda _: None)
    monkeypatch.delitem(gymnasium.registry, "PointMaze_UMaze-v3", raising=False)
    with pytest.raises(StitchError, match=r"\[robotics\]"):
        stitchrl.make_env("PointMaze_UMaze-v3")
    log = stitchrl.load(valve_log("continuous", steps=30), env="PointMaze_UMaze-v3")  # which still opens
    assert log.task.environment.id == "PointMaze_UMaze-v3"


def test_only_the_users_own_prefix_is_imported_and_it_keeps_the_logs_settings(tmp_path, monkeypatch):
    for module in ("the_users", "the_logs"):
        (tmp_path / f"{module}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    data = stitchrl.collect("Pendulum-v1", quality="random", steps=9, env_settings={"max_episode_steps": 3})
    named = data.task.environment.model_copy(
        update={"id": "the_logs:Pendulum-v1", "reference_returns": (-9, 0)}
    )
    data = replace(data, task=data.task.model_copy(update={"environment": named}))
    data.save(tmp_path / "log")

    policy = stitchrl.train(stitchrl.load(tmp_path / "log"), "bc", steps=1, hidden=8)
    played = stitchrl.evaluate(policy, "the_users:Pendulum-v1", 1)
    assert played.lengths == [3] and played.normalized_score is not None
    kept = stitchrl.load(tmp_path / "log", env="the_users:Pendulum-v1").task.environment
    assert (kept.kwargs, kept.reference_returns) == (named.kwargs, (-9, 0))
    assert describe("the_users:Hopper-v4").reference_returns == describe("Hopper-v4").reference_returns

    remembering = stitchrl.train(data, "bc", steps=1, hidden=8)
    assert stitchrl.evaluate(remembering, "Pendulum-v1", 1).lengths == [3]
    with pytest.raises(StitchError, match="imports a module"):
        stitchrl.evaluate(remembering)
    assert "the_users" in sys.modules and "the_logs" not in sys.modules


def test_mujoco_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stitchrl.collect("HalfCheetah-v5", quality="random", steps=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["clip.gif", "clip.MP4"])
def test_a_clip_replaces_only_a_clip_of_ours(balancer, name, tmp_path, monkeypatch):
    import imageio.v2 as imageio

    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    for _ in range(2):
        stitchrl.evaluate(balancer, episodes=1, max_steps=2, video=tmp_path / name)
    imageio.mimwrite(tmp_path / name, np.zeros((2, 16, 16, 3), np.uint8))
    theirs = (tmp_path / name).read_bytes()
    with pytest.raises(StitchError, match="is not a clip that stitchrl wrote"):
        stitchrl.evaluate(balancer, episodes=1, video=tmp_path / name)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [theirs]
