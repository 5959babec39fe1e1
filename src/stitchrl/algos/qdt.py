"""Q-learning Decision Transformer (Yamagata, Khalil and Santos-Rodriguez 2023).

CQL learns what each state is worth. Where that exceeds the logged return, it replaces it, and DT trains on the
new labels.
"""

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from stitchrl.algos.cql import CQL, CQLSettings, DiscreteCQL, DiscreteCQLSettings
from stitchrl.algos.dt import DT, DTSettings
from stitchrl.nets.heads import forbid
from stitchrl.settings import Fraction, Widths
from stitchrl.training.method import Fit, stage_target_rate
from stitchrl.training.registry import register
from stitchrl.training.replay import Replay, in_chunks
from stitchrl.training.returns import fold_ahead
from stitchrl.training.windows import Window

POLICY_SAMPLES = 10


class QDTSettings(DTSettings):
    discount: Fraction = 0.99  # the critic's; the labels are not discounted
    critic_steps: PositiveInt | None = None  # by default, `steps`
    critic_hidden: Widths = (128, 128)
    critic_lr: PositiveFloat = 1e-3
    critic_actor_lr: PositiveFloat | None = None  # by default, `critic_lr`
    critic_alpha: NonNegativeFloat | None = None  # by default, CQL's for this kind of action
    critic_samples: PositiveInt = 3
    bounded: bool = True  # the critic's


def relabel_gains(replay: Replay, to_go: Tensor, values: Tensor) -> Tensor:
    """What relabelling adds to each row's logged return-to-go G, [rows].

    The recursion R_t = r_t + max(R_{t+1}, V(s_{t+1})) unrolls to R_t − G_t = max(0, V_k − G_k for all k > t).
    """
    next_gains = (values - to_go).clamp(min=0).roll(-1) * (replay.remaining > 1)
    return fold_ahead(replay, next_gains, torch.maximum)


@register("qdt", QDTSettings)
class QDT(DT):
    paper = dict(
        DT.paper,
        critic_steps=500_000,
        critic_hidden=(256, 256, 256),
        critic_lr=3e-4,
        critic_actor_lr=1e-4,
        critic_alpha=5.0,
        critic_samples=10,
        bounded=False,
    )
    settings: QDTSettings

    def prepare(self, fit: Fit) -> None:
        # The critic learns best on rewards of unit size, while the labels are in the log's units.
        scaled, unit = self.replay.with_unit_rewards()
        critic = self.critic(scaled)
        fit("critic", critic)
        rows = torch.arange(scaled.used, device=scaled.device)
        values = unit * in_chunks(lambda chunk: state_values(critic, chunk), rows)
        self.gains = relabel_gains(self.replay, self.windows.to_go, values)
        self.fit_returns(self.windows.to_go + self.gains)
        super().prepare(fit)

    def critic(self, replay: Replay) -> CQL | DiscreteCQL:
        settings = self.settings
        steps = settings.critic_steps or settings.steps
        shared = dict(
            steps=steps,
            hidden=settings.critic_hidden,
            lr=settings.critic_lr,
            discount=settings.discount,
            schedule=settings.schedule,
            bounded=settings.bounded,
        )
        if settings.critic_alpha is not None:
            shared["alpha"] = settings.critic_alpha
        if replay.sizes.discrete:
            return DiscreteCQL(replay, DiscreteCQLSettings.model_validate(shared))
        continuous = dict(
            shared,
            samples=settings.critic_samples,
            actor_lr=settings.critic_actor_lr,
            target_rate=stage_target_rate(steps),
        )
        return CQL(replay, CQLSettings.model_validate(continuous))

    def sample(self) -> Window:
        """A window's labels count back from its last step's, so that they agree with its rewards."""
        window = self.windows.sample_by_end(self.settings.batch_size)
        return window._replace(to_go=window.to_go + self.gains[window.rows[:, -1:]])


def state_values(critic: CQL | DiscreteCQL, rows: Tensor) -> Tensor:
    """V(s) under the critic's own policy: [N] -> [N]."""
    observations, allowed = critic.replay.observations[rows], critic.replay.allowed
    if isinstance(critic, DiscreteCQL):
        return forbid(critic.actor.q(observations)[:, 0], None if allowed is None else allowed[rows]).amax(1)
    return critic.critics(observations, critic.draw(observations, POLICY_SAMPLES)[0]).mean((0, 1))
