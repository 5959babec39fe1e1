"""Q-guided Elastic Decision Transformer, our own: EDT, whose actions also climb an AEM-style critic.

Imitation alone can at best join the log's good pieces. The critic, which `aac` trains first, leads past them.
"""

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from stitchrl.algos.aac import AAC, AACSettings, GuidanceConfig, guided, in_reward_units, values_of
from stitchrl.algos.edt import EDT, EDTSettings
from stitchrl.settings import Fraction, Widths
from stitchrl.training.method import Fit, Terms
from stitchrl.training.registry import register
from stitchrl.training.windows import Window


class QEDTSettings(EDTSettings, GuidanceConfig):
    steps: PositiveInt = 6_000
    critic_steps: PositiveInt | None = None  # by default, four times `steps`
    critic_hidden: Widths = (128, 128)
    critic_lr: PositiveFloat = 1e-3
    critic_discount: Fraction = 0.99


@register("qedt", QEDTSettings)
class QEDT(EDT):
    paper = {}
    pixels = multitask = None
    settings: QEDTSettings

    def prepare(self, fit: Fit) -> None:
        settings = self.settings
        own = dict(
            steps=settings.critic_steps or 4 * settings.steps,
            hidden=settings.critic_hidden,
            lr=settings.critic_lr,
            discount=settings.critic_discount,
            schedule=settings.schedule,
        )
        shared = settings.model_dump(include=set(GuidanceConfig.model_fields))
        guide = AAC(self.replay.with_unit_rewards()[0], AACSettings.model_validate(own | shared))
        fit("critic", guide)
        self.critic = guide.critic.requires_grad_(False)

    def action_terms(self, outputs: Tensor, window: Window) -> Terms:
        values = in_reward_units(self.critic.expected(window.observations, outputs, window.allowed))
        logged = values_of(self.critic, window.observations, window.actions)
        return guided(values, logged, self.imitation_costs(outputs, window), window.valid, self.settings)
