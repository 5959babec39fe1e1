"""From a log to its dynamics."""

import torch
from torch import Tensor

from stitchrl.models.dynamics import Dynamics, at_limit, endings, goes_on, reward_inputs
from stitchrl.models.layout import Layout
from stitchrl.models.learning import Examples, ModelSettings, fit_predictor
from stitchrl.models.predictor import Predictor
from stitchrl.models.ridge import Ridge, apply, huber_limits, standardiser
from stitchrl.models.trips import Trips
from stitchrl.policy.history import Lags
from stitchrl.training.method import Fit
from stitchrl.training.replay import Replay

MOST_ROWS, MOST_NUMBERS = 120_000, 40_000_000  # of a predictor's examples
LAGS = (0, 1, 2, 4, 8, 16, 32)
LAG_WIDTH = 64  # the most inputs that earlier observations may add. Earlier actions may add twice as many
FIRST_GAIN, FURTHER_GAIN = (
    0.02,
    0.002,
)  # of a column's variance, that any memory and a longer one must explain
PROBE_ROWS, PROBE_FEATURES = 20_000, 128


class Fitter:
    """Fits predictors to a log's rows, each member without its own folds.

    Rows outside the folds are those that a policy was trained on. They help every member to learn features. Only
    the odd members' last layers are fitted to them, so the even ones cannot share the policy's luck.
    """

    def __init__(self, replay: Replay, trips: Trips, settings: ModelSettings, fit: Fit) -> None:
        self.replay, self.trips, self.settings, self.fit = replay, trips, settings, fit
        self.weights = torch.ones_like(replay.rewards)

    def rows(self, mask: Tensor, width: int) -> Tensor:
        """Not too many of the steps where `mask` [rows] is true, those in a fold first."""
        rows = (mask & (self.replay.remaining > 0)).nonzero()[:, 0]
        most = min(MOST_ROWS, MOST_NUMBERS // width)
        if len(rows) <= most:
            return rows
        keys = torch.rand(len(rows), device=rows.device) * torch.where(self.trips.row_folds[rows] < 0, 4, 1)
        return rows[keys.topk(most, largest=False).indices.sort().values]

    def __call__(
        self, name: str, predictor: Predictor, rows: Tensor, inputs: Tensor, targets: Tensor, share: float = 1
    ) -> None:
        """Its rounds of training stop at that `share` of the longest."""
        left_out = self.trips.left_out(rows)
        odd = torch.arange(len(left_out), device=rows.device)[:, None] % 2 == 1
        solved = ~left_out & (odd | (self.trips.row_folds[rows] >= 0))
        examples = Examples(inputs, targets, left_out, solved, self.weights[rows])
        fit_predictor(name, predictor, examples, self.replay, self.settings, self.fit, share)


def blank_dynamics(fitter: Fitter, label_counts: tuple[int, ...]) -> Dynamics:
    """With the shape and the memory that the log calls for."""
    replay, settings = fitter.replay, fitter.settings
    steps = replay.steps()
    seen = replay.observations[torch.cat([steps, replay.has_next.nonzero()[:, 0] + 1]).unique()]
    layout = Layout.of(seen, label_counts)

    def blank(lags: Lags) -> Dynamics:
        model = Dynamics(layout.model_copy(update={"lags": lags}), settings.members, settings.hidden)
        model.to(replay.device).action_codes.fit(replay.actions[steps])
        model.observation_codes.low, model.observation_codes.high = seen.aminmax(dim=0)
        model.reward_range = torch.stack(replay.rewards[steps].aminmax())
        return model

    options = dict.fromkeys(
        Lags(
            observations=min(count, LAG_WIDTH // layout.observations),
            actions=min(count, 2 * LAG_WIDTH // layout.actions),
        )
        for count in LAGS
        if count < replay.sizes.horizon
    )
    models = [blank(lags) for lags in options]
    if _least_memory(replay, models) is models[0]:
        return models[0]
    # The past also stands in for what a quick regression misses of the present, and that misleads under another
    # policy. So memory must still pay beside a network.
    _fit_numbers(models[0], fitter, "present")
    return _least_memory(replay, models)


@torch.no_grad()
def _least_memory(replay: Replay, models: list[Dynamics]) -> Dynamics:
    """The first that no later one clearly beats in any column, by a regression on half of the log."""
    rows = goes_on(replay).nonzero()[:, 0]
    rows = rows[:: len(rows) // PROBE_ROWS + 1]
    if len(rows) < 200 or len(models) == 1:
        return models[0]
    tested = torch.arange(len(rows), device=rows.device) * 20 // len(rows) % 2 == 1
    targets = _standard(torch.cat([models[0].changes(replay, rows)[0], replay.rewards[rows, None]], 1))
    inputs = models[0].logged_inputs(replay, rows)
    slopes = torch.randn(inputs.shape[1], PROBE_FEATURES, device=rows.device) / inputs.shape[1] ** 0.5
    curves = (_standard(inputs) @ slopes + torch.randn_like(slopes[0])).relu()
    # Every model is told the time, so that none wins by knowing how long its memory has been filling.
    ages = replay.timesteps[rows, None] > torch.arange(models[-1].layout.lags.longest, device=rows.device)
    shared, errors = torch.cat([curves, ages, _standard(models[0].numbers(inputs).mean(0))], 1), []
    for model in models:
        features = torch.cat([_standard(model.logged_inputs(replay, rows)), shared], 1)
        fitted = Ridge(features[~tested]).solve(targets[~tested], (1e-5,))[0]
        errors.append(targets[tested] - apply(fitted, features[tested]))
    limits = huber_limits(errors[0], 1)
    squares = torch.stack(errors).clamp(-limits, limits).square()  # [models, N, columns]
    for index, model in enumerate(models[:-1]):
        spread, gains = torch.std_mean(squares[index] - squares[index + 1 :], 1)
        least = (0.01 * squares[index].mean(0)).clamp(min=FURTHER_GAIN if index else FIRST_GAIN)
        if not (gains > least.maximum(3 * spread / squares.shape[1] ** 0.5)).any():
            return model
    return models[-1]


def _fit_numbers(model: Dynamics, fitter: Fitter, name: str) -> None:
    rows = fitter.rows(goes_on(fitter.replay), len(model.reward.mean))
    fitter(
        name,
        model.numbers,
        rows,
        model.logged_inputs(fitter.replay, rows),
        model.changes(fitter.replay, rows)[0],
    )


def _standard(values: Tensor) -> Tensor:
    mean, gain = standardiser(values)
    return (values - mean) * gain


def fit_dynamics(model: Dynamics, fitter: Fitter, differentiable: bool = False) -> None:
    """A reward that the model knows already is not learnt, unless it must be `differentiable`."""
    replay, width = fitter.replay, len(model.reward.mean)
    every = torch.arange(len(replay.rewards), device=replay.device)

    if not model.numbers.gain.any():
        _fit_numbers(model, fitter, "numbers")
    rows = fitter.rows(goes_on(replay), width)
    fitter(
        "categories",
        model.categories,
        rows,
        model.logged_inputs(replay, rows),
        model.changes(replay, rows)[1],
        0.3,
    )

    rows = fitter.rows(~at_limit(replay, every), width)
    model.ending.coefficients[:, -1, 0] = 20  # where every episode is one step long, there is nothing to fit
    fitter("ending", model.ending, rows, model.logged_inputs(replay, rows), endings(replay, rows), 0.3)

    if differentiable or not model.known_reward:
        _fit_reward(model, fitter)
    if model.reward_looks_ahead:
        rows = fitter.rows(replay.continues == 0, width)
        inputs = model.logged_inputs(replay, rows)
        fitter("final-reward", model.final_reward, rows, inputs, replay.rewards[rows, None])
    model.requires_grad_(False)


def _fit_reward(model: Dynamics, fitter: Fitter) -> None:
    replay, codes, known = fitter.replay, model.observation_codes, model.known_reward
    rows = fitter.rows((replay.continues > 0) | bool(known), len(model.reward.mean))
    inputs, now, rewards = model.logged_inputs(replay, rows), replay.observations[rows], replay.rewards[rows]
    after, missing = replay.observations[rows + 1], ~replay.has_next[rows]
    guessed = codes.numbers(now[missing]) + model.numbers(inputs[missing]).mean(0)
    after[missing] = codes.join(guessed, codes.categories(now[missing]))
    if known:  # shuffled actions show what each costs, where the logger's follow from the state
        actions = inputs[:, model.layout.features :]
        actions[::2] = actions[torch.randperm(len(rows), device=rows.device)[::2]]
        rewards, model.known_reward = known(now, actions, after), None
    fitter("reward", model.reward, rows, reward_inputs(inputs, now, after), rewards[:, None])
