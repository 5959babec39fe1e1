"""No batch, window or return crosses an episode's end."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stitchrl import Dataset
from stitchrl.policy.scaling import Scaling
from stitchrl.spaces import DiscreteActions, Observations, Task
from stitchrl.training.edges import with_tolls
from stitchrl.training.lookahead import Lookahead
from stitchrl.training.replay import Episodes, Replay
from stitchrl.training.returns import favoured_transitions, returns_to_go
from stitchrl.training.windows import WindowSampler

TASK = Task(observations=Observations(shape=(2,)), actions=DiscreteActions(labels=(0, 1)))
REWARDS = st.lists(st.integers(-5, 5), min_size=1, max_size=9)
EPISODES = st.lists(st.tuples(REWARDS, st.booleans(), st.booleans()), min_size=1, max_size=6)
seeded = settings(derandomize=True, deadline=None, database=None)


def dataset(episodes, first=0):
    """An observation is its own episode and time."""
    rewards, terminated, has_final = zip(*episodes, strict=True)
    lengths = list(map(len, rewards))
    return Dataset(
        task=TASK,
        observations=np.array([(e, t) for e, n in enumerate(lengths, first) for t in range(n)], np.float32),
        actions=np.zeros(sum(lengths), np.int64),
        rewards=np.concatenate(rewards).astype(np.float32),
        offsets=np.cumsum([0, *lengths]),
        terminated=np.array(terminated),
        final_observations=np.array(list(enumerate(lengths, first)), np.float32),
        has_final=np.array(has_final),
    )


def replay_of(episodes, spare_rows=0):
    return Replay(dataset(episodes), Scaling(TASK), torch.device("cpu"), spare_rows)


@seeded
@given(EPISODES, EPISODES)
def test_transitions_are_exactly_the_usable_steps(earlier, later):
    replay = replay_of(earlier, spare_rows=100)
    replay.extend(Episodes.of(dataset(later, len(earlier)), replay.scaling))
    batch = replay.gather(replay.transitions)
    expected = [
        ([e, t], reward, float(not (terminated and t == len(rewards) - 1)))
        for e, (rewards, terminated, has_final) in enumerate(earlier + later)
        for t, reward in enumerate(rewards)
        if t < len(rewards) - 1 or terminated or has_final
    ]
    found = zip(batch.observations.tolist(), batch.rewards.tolist(), batch.continues.tolist(), strict=True)
    assert list(found) == expected
    assert ((batch.next_observations - batch.observations)[batch.continues > 0] == torch.tensor([0, 1])).all()


@seeded
@given(EPISODES, st.integers(1, 5), st.booleans())
def test_windows_are_consecutive_steps_of_one_episode(episodes, length, by_end):
    torch.manual_seed(0)
    windows = WindowSampler(replay_of(episodes), length)
    window = windows.sample_by_end(30) if by_end else windows.sample(30)
    for observations, timesteps, valid in zip(
        window.observations, window.timesteps, window.valid, strict=True
    ):
        (episode, start), count = observations[0].long().tolist(), int(valid.sum())
        assert observations[valid].tolist() == [[episode, start + t] for t in range(count)]
        assert timesteps[valid].tolist() == list(range(start, start + count))
        assert count == length or (start == 0 if by_end else start + count == len(episodes[episode][0]))


@seeded
@given(EPISODES, st.sampled_from([1, 0.9, 0]))
def test_returns_to_go_equal_a_plain_sum(episodes, discount):
    longest, expected = max(len(rewards) for rewards, _, _ in episodes), []
    for rewards, terminated, _ in episodes:
        whole = rewards + [min(np.mean(rewards), 0)] * (0 if terminated else longest - len(rewards))
        expected += [sum(r * discount**k for k, r in enumerate(whole[t:])) for t in range(len(rewards))]
    replay = replay_of(episodes)
    assert returns_to_go(replay, discount)[replay.steps()].tolist() == pytest.approx(expected, abs=1e-4)


@seeded
@given(EPISODES, st.integers(1, 4))
def test_a_lookahead_sums_its_steps_and_stops_where_the_episode_does(episodes, steps):
    replay = replay_of(episodes)
    batch = replay.gather(replay.transitions)
    ahead = Lookahead(replay, steps, discount=0.5).extend(batch)
    for row, (episode, time) in enumerate(batch.observations.long().tolist()):
        rewards, terminated, has_final = episodes[episode]
        end = min(time + steps, len(rewards) - (not terminated and not has_final))
        assert ahead.rewards[row] == sum(0.5**later * r for later, r in enumerate(rewards[time:end]))
        if terminated and end == len(rewards):
            assert ahead.continues[row] == 0
        else:
            assert ahead.continues[row] == 0.5 ** (end - time - 1)
            assert ahead.next_observations[row].tolist() == [episode, end]


@pytest.mark.parametrize(
    ("returns", "copies"),
    [
        ([0, 1, 2, 4], [0, 0, 2, 8]),  # 8 times the squares of 0, 1/4, 1/2 and 1, rounded
        ([-1e6] + [0] * 10 + [1] * 10 + [1e6], [0] * 11 + [8] * 11),
        ([0] * 24 + [1], [0] * 24 + [8]),
        ([3, 3], None),
    ],
)
def test_better_episodes_are_drawn_more_often(returns, copies):
    replay = replay_of([([value], True, True) for value in returns])
    rows = favoured_transitions(replay)
    assert copies == (None if rows is None else (rows // 2).bincount().tolist())


def test_a_longer_episode_extends_the_horizon():
    replay = replay_of([([1, 1], True, True)], spare_rows=11)
    replay.extend(Episodes.of(dataset([([1] * 10, True, True)]), replay.scaling))
    assert returns_to_go(replay)[replay.episode_bounds()[0]].tolist() == [2, 10]


def test_the_toll_is_for_a_logs_edge_and_not_for_its_thin_regions():
    random = np.random.default_rng(0)
    states = np.concatenate([random.normal(size=(3000, 2)), 100 + 8 * random.normal(size=(1000, 2))])
    states[5] = 6, 6
    data = Dataset.from_arrays(
        observations=states,
        actions=random.normal(size=4000),
        rewards=random.choice([-2.0, 2.0], 4000),
        terminals=np.arange(4000) == 3999,
    )
    replay = Replay(data, Scaling(data.task), torch.device("cpu"))
    tolls = (replay.rewards - with_tolls(replay, 0.5).rewards)[:4000]
    assert (tolls[4], tolls.max(), tolls.min()) == (1, 1, 0)
    assert (tolls > 0).float().mean() == pytest.approx(0.2, abs=0.01)
    assert tolls[3000:].mean() < 0.15
