"""A model of the logging policy, which tells whether it would ever have taken a policy's actions."""

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, MixtureSameFamily, Normal

from stitchrl.estimation.fqe import Evidence
from stitchrl.nets.heads import forbid
from stitchrl.nets.mlp import mlp
from stitchrl.training.method import Learner, Phase, Settings, Terms
from stitchrl.training.replay import Batch, in_chunks

MODES = 5  # of the Gaussian mixture. With one, the gap between two habits would pass for support
RARE = 0.01  # an action is outside the support if all that are as unlikely have less than this probability
DRAWS = 100
TEST_EVERY = 5  # one episode in this many is kept to test on
MOST_TESTED = 4000  # steps
FEWEST_STARTS = 20


class Behaviour(Learner):
    def __init__(self, evidence: Evidence) -> None:
        replay, sizes = evidence.replay, evidence.replay.sizes
        super().__init__(replay, Settings(steps=evidence.settings.steps, lr=5e-3, weight_decay=0.1, clip=5))
        outputs = sizes.actions if sizes.discrete else MODES * (1 + 2 * sizes.actions)
        self.net = mlp(sizes.observations, evidence.settings.hidden, outputs, layer_norm=True)
        steps = replay.steps()
        tested = evidence.owners[steps] % TEST_EVERY == 0
        self.rows, self.tested = (
            steps[~tested],
            steps[tested][torch.randperm(int(tested.sum()))[:MOST_TESTED]],
        )
        self.starts = evidence.first[::TEST_EVERY][:MOST_TESTED]

    def sample(self) -> Batch:
        return self.replay.sample(self.settings.batch_size, self.rows)

    def phases(self) -> list[Phase]:
        return [Phase(self.loss, [self.net])]

    def loss(self, batch: Batch) -> Terms:
        return {"surprise": -self.at(batch.rows).log_prob(batch.actions).mean()}

    def at(self, rows: Tensor) -> Distribution:
        replay, outputs = self.replay, self.net(self.replay.observations[rows])
        if replay.sizes.discrete:
            allowed = None if replay.allowed is None else replay.allowed[rows]
            return Categorical(logits=forbid(outputs, allowed), validate_args=False)
        means, spreads = outputs[:, MODES:].unflatten(1, (MODES, -1)).chunk(2, -1)
        # The floor keeps a logger that sits at a bound, or has no noise, from having infinite density.
        modes = Independent(Normal(means, 0.01 + spreads.sigmoid(), validate_args=False), 1)
        return MixtureSameFamily(Categorical(logits=outputs[:, :MODES], validate_args=False), modes, False)

    def logged_choices(self, finals: Tensor) -> Tensor:
        """The logged actions, with draws from the model at the final observations, where the log has none."""
        choices = self.replay.actions.clone()
        drawn = in_chunks(lambda rows: self.at(rows).sample(), finals)
        choices[finals] = drawn if self.replay.sizes.discrete else drawn.clamp(-1, 1)
        return choices

    @torch.no_grad()
    def unsupported(self, choices: Tensor) -> float:
        """The share of `choices` outside the support, less that of the logged actions, which is the model's error.

        The first states also count apart, because every episode's value goes through one.
        """
        tests = [self.tested, self.starts] if len(self.starts) >= FEWEST_STARTS else [self.tested]
        return max(
            0.0, *(self._outside(rows, choices) - self._outside(rows, self.replay.actions) for rows in tests)
        )

    def _outside(self, rows: Tensor, choices: Tensor) -> float:
        model = self.at(rows)
        likelihood = model.log_prob(choices[rows])
        if isinstance(model, Categorical):
            rarer = (model.probs * (model.logits <= likelihood[:, None])).sum(1)
        else:
            rarer = (
                torch.stack([model.log_prob(model.sample()) <= likelihood for _ in range(DRAWS)]).sum(0)
                / DRAWS
            )
        return (rarer < RARE).float().mean().item()
