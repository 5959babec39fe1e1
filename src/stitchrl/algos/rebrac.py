"""ReBRAC (Tarasov et al. 2023): TD3+BC with normalised critics, and a penalty in the backup too."""

from pydantic import NonNegativeFloat
from torch import Tensor

from stitchrl.algos.losses import squared
from stitchrl.algos.td3bc import TD3, TD3Settings, relative_value
from stitchrl.training.distributed import process_group
from stitchrl.training.method import Terms
from stitchrl.training.registry import register
from stitchrl.training.replay import Batch


class ReBRACSettings(TD3Settings):
    actor_penalty: NonNegativeFloat = 0.05  # β1
    critic_penalty: NonNegativeFloat = 0.01  # β2


@register("rebrac", ReBRACSettings, "continuous")
class ReBRAC(TD3):
    paper = dict(
        steps=1_000_000,
        hidden=(256, 256, 256),
        batch_size=1024,
        target_rate=0.005,
        schedule="constant",
        reward_scaling="none",
        modes=1,
        caution=0.0,
        bounded=False,
    )
    settings: ReBRACSettings

    def next_value(self, batch: Batch, next_actions: Tensor) -> Tensor:
        distance = squared(next_actions, self.replay.actions[batch.rows + 1]).sum(1)
        logged = self.replay.remaining[batch.rows] > 1  # no action follows an episode's last
        return super().next_value(batch, next_actions) - self.settings.critic_penalty * distance * logged

    def balance(self, values: Tensor, imitation: Tensor) -> Terms:
        return {
            "actor": -relative_value(values.amin(0), process_group().mean),
            "imitation": self.settings.actor_penalty
            * self.replay.sizes.actions
            * imitation,  # a sum over columns
        }
