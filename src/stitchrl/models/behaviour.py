"""A model of the logger, which tells how freely it acted, and so what the log can show of other actions."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from stitchrl.data.dataset import Dataset
from stitchrl.models.dynamics import Dynamics
from stitchrl.models.fitting import Fitter
from stitchrl.models.layout import MOST_LABELS
from stitchrl.models.predictor import Classifier, Regressor
from stitchrl.models.script import Scene
from stitchrl.policy.history import History

LABEL_EVIDENCE, AMOUNT_EVIDENCE = 20, 5  # steps. Every step adds to an amount's, so less is needed
MOST_TESTED, TRIMMED = 20_000, 0.005
HEAVIEST = 20.0  # of the weights that undo a hidden cause


def usable_probabilities(data: Dataset) -> bool:
    probs, most = data.action_probs, 1 + 1e-4 if all(data.task.actions.label_counts) else np.inf
    return probs is not None and bool(((probs > 0) & (probs < most)).all())


class Behaviour:
    """Where the log has its actions' probabilities, it also gives the `fitter` weights that undo a hidden cause."""

    def __init__(self, model: Dynamics, fitter: Fitter, data: Dataset) -> None:
        layout, replay, size = model.layout, fitter.replay, (model.members, model.hidden)
        self.model, self.replay, self.trips = model, replay, fitter.trips
        self.sizes = [layout.amounts, layout.actions - layout.amounts]
        self.amounts = Regressor(layout.features, layout.amounts, *size, robust=False).to(replay.device)
        self.labels = Classifier(layout.features, layout.label_sizes, *size).to(replay.device)

        rows = fitter.rows(replay.remaining > 0, 2 * (layout.features + layout.actions))
        features, amounts, labels = self._logged(rows)
        fitter("logger-amounts", self.amounts, rows, features, amounts, 0.3)
        fitter("logger-labels", self.labels, rows, features, labels, 0.3)

        # What the history leaves unexplained of each action is the log's natural experiment.
        rows = rows[self.trips.row_folds[rows] >= 0]
        self.tested = rows[:: len(rows) // MOST_TESTED + 1]
        actions = model.action_codes(replay.actions[self.tested])
        squares = (actions - self.expected(self.tested)).square()
        # The few largest gaps in an amount are this model's errors at rare states, and no choice of the logger's.
        kept = squares[:, : layout.amounts].sort(0).values[: len(squares) - int(TRIMMED * len(squares))]
        self.freedom = torch.cat([kept.mean(0), squares[:, layout.amounts :].mean(0)])  # [E]
        self.spread = actions.var(0, correction=0)
        self.experience = (
            self.freedom.minimum(self.spread) * ((replay.remaining > 0) & (self.trips.row_folds >= 0)).sum()
        )
        ends = list(accumulate(layout.label_sizes, initial=layout.amounts))[1:]
        counts = filter(None, layout.label_counts)
        # The code that the rarest labels share tells of none of them.
        self.shared = [end - 1 for end, count in zip(ends, counts, strict=True) if count > MOST_LABELS]
        if usable_probabilities(data):
            fitter.weights[replay.steps()] = self.balancing_weights(
                replay.steps(), torch.tensor(data.action_probs)
            )

    def _logged(self, rows: Tensor) -> tuple[Tensor, ...]:
        actions = self.model.action_codes(self.replay.actions[rows])
        return self.model.history(self.replay, rows).features(), *actions.split(self.sizes, -1)

    @torch.no_grad()
    def expected(self, rows: Tensor) -> Tensor:
        """The mean embedded action [N, E], by the members that were not fitted to the row, if there are any."""
        means = []
        for chunk in rows.split(2048):
            features, weights = self._logged(chunk)[0], self.trips.left_out(chunk)[..., None] + 1e-6
            each = torch.cat(
                [self.amounts(features), self.labels.log_chances(self.labels(features)).exp()], -1
            )
            means.append((each * weights).sum(0) / weights.sum(0))
        return torch.cat(means)

    def act(self, history: History, scene: Scene) -> Tensor:
        """What the logger would do after another history, in the mood of the scene's logged step. [K, B, E]."""
        (then, amounts, labels), now = self._logged(scene.rows), history.features()
        amounts = self.amounts.outcome(self.amounts(now), self.amounts.surprise(self.amounts(then), amounts))
        luck = self.labels.surprise(self.labels(then), labels * scene.own[..., None])
        return torch.cat([amounts.clamp(-1, 1), self.labels.outcome(self.labels(now), luck)], -1)

    def evidence(self) -> Tensor:
        """For each action column, the steps' worth of free choice, against how widely it is used. [columns]."""
        layout = self.model.layout
        sizes = [1] * layout.amounts + layout.label_sizes
        parts = zip(self.experience.split(sizes), self.spread.split(sizes), strict=True)
        worth = torch.stack([tried.sum() / spread.sum().clamp(min=1e-9) for tried, spread in parts])
        return worth[(torch.tensor(layout.label_counts) > 0).argsort(stable=True).argsort()]

    def untried(self, rows: Tensor, actions: Tensor) -> Tensor:
        """Whether embedded `actions` [N, E] at `rows` depart from the logged ones further than the log has tried.

        A departure of size d in a column with n steps of free variation v has n v / d² steps of evidence.
        """
        departures = actions - self.model.action_codes(self.replay.actions[rows])
        amounts = self.sizes[0]
        needed = AMOUNT_EVIDENCE * departures.square()
        needed[:, amounts:] = LABEL_EVIDENCE * (departures[:, amounts:] > 0)  # only the label that is taken
        return (needed > self.experience).any(1) | actions[:, self.shared].any(1)

    def balancing_weights(self, rows: Tensor, logged_chances: Tensor) -> Tensor:
        """Weights [N] under which the logger's choices depend on the history alone, and on no hidden cause."""
        chunks = []
        for chunk in rows.split(8192):
            actions, expected = self.model.action_codes(self.replay.actions[chunk]), self.expected(chunk)
            gaps, amounts = (actions - expected).square() / self.freedom.clamp(min=1e-9), self.sizes[0]
            chances = (actions * (expected + 1e-6).abs().log())[:, amounts:].sum(1)
            chunks.append(chances - gaps[:, :amounts].sum(1) / 2)
        logs = torch.cat(chunks) - logged_chances.log()
        weights = (logs - logs.median()).exp().clamp(1 / HEAVIEST, HEAVIEST)
        return weights / weights.mean()
