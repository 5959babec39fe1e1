"""Fitting a predictor: its network by the one loop, and then its last layer in closed form."""

import copy
import math
from typing import Annotated, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from stitchrl.models.predictor import Classifier, Predictor, Regressor
from stitchrl.models.ridge import HUBER, PENALTIES, Ridge, apply, huber_limits, robust_fit, standardiser
from stitchrl.nets.mlp import StackedLinear
from stitchrl.settings import Widths
from stitchrl.training.method import Fit, Learner, Phase, Settings, Terms
from stitchrl.training.replay import Replay

ROUNDS = (0.1, 0.3, 1)  # their shares of `steps`
# A longer round follows one that took these shares off the left-out error, and off the targets' whole variance.
WORTHWHILE, NEGLIGIBLE = 0.05, 0.003
CHECK_EVERY, MOST_CHECKED = 100, 1500  # updates, and rows for each member
MOST_SOLVED = 40_000  # rows, for a last layer
FEWEST_ROWS = 12  # with fewer, the prediction is their mean
EXACT = 1e-3  # a linear map that leaves this share of each target's spread needs no network


class ModelSettings(Settings):
    members: Annotated[int, Field(ge=3, le=64)] = 6
    hidden: Widths = (64, 64)
    steps: PositiveInt = 4000  # of a network's longest round
    lr: PositiveFloat = 1e-2
    warmup: NonNegativeInt = 50
    weight_decay: NonNegativeFloat = 0.05


class Examples(NamedTuple):
    inputs: Tensor  # [N, I]
    targets: Tensor  # [N, O]
    left_out: Tensor  # [K, N]: the member is only tested on the row
    solved: Tensor  # [K, N]: its last layer is fitted to the row
    weights: Tensor  # [N]


class FeatureLearner(Learner):
    """Each member trains on its own rows, and keeps the weights that did best on those that it left out."""

    least: Tensor
    updates: Tensor

    def __init__(
        self, replay: Replay, settings: ModelSettings, predictor: Predictor, examples: Examples
    ) -> None:
        super().__init__(replay, settings)
        self.losses, self.hidden, self.examples = predictor.losses, predictor.hidden, examples
        last = StackedLinear(settings.members, settings.hidden[-1], predictor.outputs)
        nn.init.zeros_(last.weight)
        # Labels start from their frequencies, and numbers from the linear map.
        last.bias.data[:] = predictor.coefficients[:, -1:] * isinstance(predictor, Classifier)
        self.net = nn.ModuleList([predictor.body, last])
        self.best = copy.deepcopy(self.net).requires_grad_(False)
        self.register_buffer("least", torch.full((settings.members,), torch.inf))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))
        self.pools = [_Pool(rows) for rows in (~examples.left_out, examples.left_out)]
        self.checked = self.pools[1].spread(MOST_CHECKED)

    def sample(self) -> Tensor:
        return self.pools[0].draw(self.settings.batch_size)

    def phases(self) -> list[Phase]:
        return [Phase(self.loss, [self.net], betas=(0.9, 0.99), after_step=self.keep_best)]

    def errors(self, rows: Tensor) -> Tensor:
        """[K, B] -> each member's mean loss [K]."""
        inputs, targets, weights = (
            table.index_select(0, rows.flatten()).unflatten(0, rows.shape)
            for table in (self.examples.inputs, self.examples.targets, self.examples.weights)
        )
        return (self.losses(self.net[1](self.hidden(inputs)), targets).mean(2) * weights).mean(1)

    def loss(self, rows: Tensor) -> Terms:
        return {"error": self.errors(rows).mean()}

    def keep_best(self, rate: Tensor) -> None:
        self.updates += 1
        if not self.updates % CHECK_EVERY:
            self.check()

    @torch.no_grad()
    def check(self) -> None:
        errors = self.errors(self.checked)
        better = errors < self.least
        self.least.copy_(errors.where(better, self.least))
        for kept, now in zip(self.best.parameters(), self.net.parameters(), strict=True):
            kept[better] = now[better]


class _Pool:
    """Each member's rows, from a mask [K, N]. A member that has none takes the first."""

    def __init__(self, mask: Tensor) -> None:
        self.order, self.counts = (~mask).argsort(dim=1, stable=True), mask.sum(1, keepdim=True)

    def draw(self, size: int) -> Tensor:
        return self.at(torch.rand(len(self.order), size, device=self.order.device))

    def spread(self, size: int) -> Tensor:
        size = max(1, min(size, int(self.counts.max())))
        return self.at((torch.arange(size, device=self.order.device) + 0.5) / size)

    def at(self, shares: Tensor) -> Tensor:
        return self.order.gather(1, (shares * self.counts).long().clamp(max=self.order.shape[1] - 1))


def fit_predictor(
    name: str,
    predictor: Predictor,
    examples: Examples,
    replay: Replay,
    settings: ModelSettings,
    fit: Fit,
    longest: float,
) -> None:
    inputs, targets = examples.inputs, examples.targets
    if not targets.numel():
        return
    mean = targets.mean(0)
    predictor.coefficients[:, -1] = (mean + 1e-9).log() if isinstance(predictor, Classifier) else mean
    if examples.solved.sum(1).min() < FEWEST_ROWS or (targets == targets[0]).all():
        return
    predictor.mean, predictor.gain = standardiser(inputs)
    standard = predictor.standardise(inputs)

    # The network learns what a linear map leaves, in units of its usual size.
    base, scale, exact, negligible = torch.zeros_like(targets), torch.ones_like(mean), False, NEGLIGIBLE
    if isinstance(predictor, Regressor):
        rows = torch.randperm(len(inputs), device=inputs.device)[:MOST_SOLVED]
        linear = robust_fit(standard[rows], targets[rows], 6 if predictor.robust else 1)
        errors = targets - (base := apply(linear, standard))
        spread = targets.std(0).clamp(min=1e-30)
        scale = (huber_limits(errors, 6 if predictor.robust else 1) / HUBER).maximum(1e-5 * spread)
        exact = bool((scale <= EXACT * spread).all())
        negligible /= (scale / spread).square().mean().item()
        targets = (targets - base) / scale
    learner = FeatureLearner(replay, settings, predictor, examples._replace(inputs=standard, targets=targets))
    learner.to(inputs.device).check()
    for number, share in enumerate(ROUNDS, 1):
        if exact or share > longest:
            break
        before = learner.least.mean().item()
        learner.settings = settings.model_copy(update={"steps": math.ceil(share * settings.steps)})
        fit(f"{name}{number}", learner)
        learner.check()
        if before - learner.least.mean() < max(WORTHWHILE * before, negligible):
            break
    learner.net.load_state_dict(learner.best.state_dict())
    predictor.requires_grad_(False)
    with torch.no_grad():
        _solve_last_layer(predictor, learner.best[1], examples, base, scale)


def _solve_last_layer(
    predictor: Predictor, last: nn.Module, examples: Examples, base: Tensor, scale: Tensor
) -> None:
    """For each output, the left-out rows choose the penalty, and whether the network has a say at all."""
    width, candidates, losses = examples.inputs.shape[1], [], []
    coefficients = torch.cat([last.get_parameter("weight"), last.get_parameter("bias")], 1)
    for member, masks in enumerate(zip(examples.solved, examples.left_out, strict=True)):
        rows, tested = (_at_most(mask, MOST_SOLVED) for mask in masks)
        features, others = (predictor.member_features(member, examples.inputs[own]) for own in (rows, tested))
        guesses = base[rows] + scale * apply(coefficients[member], features[:, width:])
        working, weights = predictor.working(guesses, examples.targets[rows])
        gain = standardiser(features)[1]
        gain[:width] = 1
        ridge = Ridge(features * gain, weights * examples.weights[rows])
        plain, drawn = (
            torch.cat([ridge.solve(working, PENALTIES, own, prior) for own in (width, None)])
            for prior in (False, True)
        )
        plain[:, :-1] *= gain[:, None]
        drawn[:, :-1] *= gain[:, None]
        candidates.append(drawn)
        targets, weights = examples.targets[tested] / scale, examples.weights[tested]
        losses.append(
            torch.stack([weights @ predictor.losses(apply(own, others) / scale, targets) for own in plain])
        )
    best = torch.stack(losses).double().sum(0).argmin(0)  # [O]
    predictor.coefficients = torch.stack(candidates).take_along_dim(best[None, None, None], 1)[:, 0]


def _at_most(mask: Tensor, count: int) -> Tensor:
    rows = mask.nonzero()[:, 0]
    return rows[:: len(rows) // count + 1]
