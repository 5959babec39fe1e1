"""Decision Transformer (Chen et al. 2021): imitate the log, given the return that each action went on to earn."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from stitchrl.algos.losses import weighted_sum
from stitchrl.console import stderr
from stitchrl.policy.windowed import WindowedActor, WindowedConfig
from stitchrl.training.method import MODES, Fit, Method, Phase, Settings, Terms
from stitchrl.training.registry import ANY_ACTIONS, register
from stitchrl.training.replay import Replay
from stitchrl.training.windows import Window, WindowSampler


class SequenceSettings(Settings):
    steps: PositiveInt = 16_000
    batch_size: PositiveInt = 64
    lr: PositiveFloat = 2e-3
    warmup: NonNegativeInt = 500
    weight_decay: NonNegativeFloat = 1e-4
    clip: PositiveFloat | None = 0.25


class DTSettings(SequenceSettings, WindowedConfig):
    modes: PositiveInt = MODES
    guarded: bool = True


@register("dt", DTSettings, ANY_ACTIONS)
class DT(Method):
    paper = dict(
        steps=100_000,
        layers=3,
        width=128,
        heads=1,
        context=20,
        dropout=0.1,
        lr=1e-4,
        schedule="constant",
        warmup=10_000,
        modes=1,
    )
    paper_pixels = dict(layers=6, heads=8, context=30, batch_size=128, lr=6e-4)
    replayable = True
    actor: WindowedActor

    def __init__(self, replay: Replay, settings: DTSettings) -> None:
        super().__init__(replay, settings)
        self.actor = WindowedActor(replay.sizes, settings)
        self.windows = WindowSampler(replay, self.actor.transformer.context)
        self.fit_returns(self.windows.to_go)

    def fit_returns(self, to_go: Tensor) -> None:
        first, _ = self.replay.episode_bounds()
        self.actor.returns.fit(to_go[self.windows.steps])
        self.actor.best_return.copy_(to_go[first].max())

    def prepare(self, fit: Fit) -> None:
        if self.actor.config.target_return is None:
            stderr.print(f"The default target_return is {self.actor.best_return.item():.6g}.", style="dim")

    def shared_modules(self) -> list[nn.Module]:
        return [self.actor.transformer.blocks]

    def sample(self) -> Window:
        return self.windows.sample(self.settings.batch_size)

    def phases(self) -> list[Phase]:
        return [Phase(self.loss, [self.actor])]

    def loss(self, window: Window) -> Terms:
        outputs = self.actor(window.to_go, window.observations, window.actions, window.timesteps)
        costs = self.actor.head.imitate(outputs, window.actions, window.allowed)
        return {"action": weighted_sum(costs, window.weights)} | self.actor.head.guard_loss(
            outputs, window.actions, window.weights
        )
