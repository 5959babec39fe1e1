"""Q-guided Elastic Decision Transformer, our own: EDT, whose actions also maximise an AEM-style critic's value.

Imitation alone can at best join the log's good pieces. The critic, which `aac` trains first, leads past them.
"""

from typing import Any

from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from stitchrl.algos.aac import AAC, AACSettings, GuidanceConfig, guided, judge, values_of
from stitchrl.algos.edt import EDTSettings, ElasticMethod
from stitchrl.settings import Fraction, Widths
from stitchrl.training.distributed import process_group
from stitchrl.training.method import Fit, Terms
from stitchrl.training.registry import ANY_ACTIONS, register
from stitchrl.training.windows import Window


class QEDTSettings(EDTSettings, GuidanceConfig):
    steps: PositiveInt = 6_000
    critic_steps: PositiveInt | None = None  # by default, four times `steps`
    critic_hidden: Widths = (128, 128)
    critic_lr: PositiveFloat = 1e-3
    bounded: bool = True  # the critic's
    critic_discount: Fraction = 0.99  # or `discount`, where that is given

    @model_validator(mode="before")
    @classmethod
    def _one_discount_for_both(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"critic_discount": given["discount"]} | given if "discount" in given else given


@register("qedt", QEDTSettings, ANY_ACTIONS)
class QEDT(ElasticMethod):
    settings: QEDTSettings

    def prepare(self, fit: Fit) -> None:
        settings = self.settings
        own = dict(
            steps=settings.critic_steps or 4 * settings.steps,
            hidden=settings.critic_hidden,
            lr=settings.critic_lr,
            discount=settings.critic_discount,
            schedule=settings.schedule,
            bounded=settings.bounded,
            modes=1,  # its actor never acts, so it needs no guard
        )
        shared = settings.model_dump(include=set(GuidanceConfig.model_fields))
        guide = AAC(self.replay.with_unit_rewards()[0], AACSettings.model_validate(own | shared))
        fit("critic", guide)
        self.critic = guide.critic.requires_grad_(False)
        self.critic.head = self.actor.head  # it now reads the transformer's outputs

    def action_terms(self, outputs: Tensor, costs: Tensor, window: Window) -> Terms:
        logged = values_of(self.critic, window.observations, window.actions)
        own, advantages = judge(self.critic, window, outputs, logged, self.settings.pessimism)
        return guided(own, advantages, costs, window.weights, self.settings, process_group().mean)
