"""An ensemble's one step: from a history, an action and a logged step's surprises, to what follows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stitchrl.models.layout import ActionCodes, Layout, ObservationCodes
from stitchrl.models.predictor import Classifier, Regressor
from stitchrl.policy.history import History
from stitchrl.training.replay import Replay

type RewardFunction = Callable[
    [Tensor, Tensor, Tensor], Tensor
]  # of observations, actions and next observations


class Surprise(NamedTuple):
    """All that no action decides about one step, for K members and B episodes."""

    numbers: Tensor  # [K, B, numbers]
    categories: Tensor  # [K, B, labels]
    ending: Tensor  # [K, B, 2]


class Outcome(NamedTuple):
    observations: Tensor  # [K, B, D], if the episode goes on
    rewards: Tensor  # [K, B], if it goes on
    final_rewards: Tensor  # [K, B], if it ends
    ended: Tensor  # [K, B]: 0 or 1
    end_chances: Tensor  # [K, B]


class Dynamics(nn.Module):
    """Whether the episode ends is predicted first, since a log seldom has the observation that follows an end."""

    reward_range: Tensor  # [2]

    def __init__(self, layout: Layout, members: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.layout, self.members, self.hidden = layout, members, tuple(hidden)
        self.observation_codes, self.action_codes = ObservationCodes(layout), ActionCodes(layout)
        inputs, size = layout.features + layout.actions, (members, hidden)
        self.numbers = Regressor(inputs, len(layout.numbers), *size, robust=True)
        self.categories = Classifier(inputs, layout.category_sizes, *size)
        self.ending = Classifier(inputs, [2], *size)
        self.reward = Regressor(inputs + 2 * layout.observations, 1, *size, robust=False)
        self.final_reward = Regressor(inputs, 1, *size, robust=False)
        # A network would take the logger's past for a sign of the reward, which it is not under another policy.
        changes_end = (1 + layout.lags.observations) * layout.observations
        for predictor in (self.reward, self.final_reward, self.ending):
            predictor.curved[layout.observations : layout.features] = 0
            predictor.curved[changes_end : changes_end + layout.actions * bool(layout.lags.actions)] = 1
        self.register_buffer("reward_range", torch.zeros(2))
        # The user's own, where there is one. It stands in for the final reward too, unless it looks ahead.
        self.known_reward: RewardFunction | None = None
        self.reward_looks_ahead = True

    def history(self, replay: Replay, rows: Tensor, oldest: Tensor | None = None) -> History:
        """As logged, at rows of any shape, and going back at most `oldest` steps."""
        lags, back = self.layout.lags, torch.arange(self.layout.lags.longest + 1, device=rows.device)
        # A final observation has no time of its own.
        age = torch.where(replay.remaining[rows] > 0, replay.timesteps[rows], replay.timesteps[rows - 1] + 1)
        age = age if oldest is None else age.minimum(oldest)
        earlier = rows[..., None] - torch.minimum(back, age[..., None])
        known = (back[1:] <= age[..., None]).float()
        actions = self.action_codes(replay.actions[earlier[..., 1 : lags.actions + 1]])
        observations = replay.observations[earlier[..., : lags.observations + 1]]
        return History(observations, actions * known[..., : lags.actions, None], known)

    def logged_inputs(self, replay: Replay, rows: Tensor) -> Tensor:
        return torch.cat([self.history(replay, rows).features(), self.action_codes(replay.actions[rows])], -1)

    def changes(self, replay: Replay, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The targets of `numbers` and `categories`."""
        now, after, codes = replay.observations[rows], replay.observations[rows + 1], self.observation_codes
        return codes.numbers(after - now), codes.categories(after)

    def surprise(self, replay: Replay, rows: Tensor, own: Tensor, donors: Tensor) -> Surprise:
        """Of the logged steps at `rows` [K, B].

        The residuals are those of `donors`, which are the same rows wherever the next observation is known. Labels
        are drawn freely where the step is not the episode's `own`, or has no next observation.
        """
        inputs, (changes, labels) = self.logged_inputs(replay, donors), self.changes(replay, donors)
        same = own & (donors == rows)
        numbers = self.numbers.surprise(self.numbers(inputs), changes) * goes_on(replay)[donors][..., None]
        categories = self.categories.surprise(self.categories(inputs), labels * same[..., None])
        inputs = inputs if donors.equal(rows) else self.logged_inputs(replay, rows)
        told = own & ~at_limit(replay, rows)
        ending = self.ending.surprise(self.ending(inputs), endings(replay, rows) * told[..., None])
        return Surprise(numbers, categories, ending)

    def next_observations(self, now: Tensor, inputs: Tensor, surprise: Surprise) -> Tensor:
        codes = self.observation_codes
        numbers = codes.numbers(now) + self.numbers.outcome(self.numbers(inputs), surprise.numbers)
        return codes.join(numbers, self.categories.outcome(self.categories(inputs), surprise.categories))

    def forward(self, history: History, actions: Tensor, surprise: Surprise) -> Outcome:
        """`actions` are embedded, [K, B, E]."""
        now, inputs = history.now, torch.cat([history.features(), actions], -1)
        after, logits = self.next_observations(now, inputs, surprise), self.ending(inputs)
        if self.known_reward:
            rewards = self.known_reward(now, actions, after)
        else:
            rewards = self.reward(reward_inputs(inputs, now, after))[..., 0].clamp(*self.reward_range)
        final_rewards = rewards
        if self.reward_looks_ahead:
            final_rewards = self.final_reward(inputs)[..., 0].clamp(*self.reward_range)
        ended = self.ending.outcome(logits.detach(), surprise.ending)[..., 1]
        return Outcome(after, rewards, final_rewards, ended, logits.softmax(-1)[..., 1])


def reward_inputs(inputs: Tensor, now: Tensor, after: Tensor) -> Tensor:
    return torch.cat([inputs, after, after - now], -1)


def goes_on(replay: Replay) -> Tensor:
    """[rows]: the episode did not end there, and its next observation is known."""
    return replay.has_next & (replay.continues > 0)


def endings(replay: Replay, rows: Tensor) -> Tensor:
    """One-hot, [..., 2]."""
    return torch.stack([replay.continues[rows], 1 - replay.continues[rows]], -1)


def at_limit(replay: Replay, rows: Tensor) -> Tensor:
    """At the last step of a longest episode. An end there may be a time limit, which no action moves."""
    return replay.timesteps[rows] == replay.sizes.horizon - 1
