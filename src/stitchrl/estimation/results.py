"""What `estimate` finds."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from scipy.special import stdtrit

Verdict = Literal["better", "worse", "inconclusive"]
Interval = tuple[float, float]  # 95%


class Gain(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def interval(self) -> Interval:
        return self.low, self.high

    def widened(self, factor: float) -> Gain:
        value, low, high = self
        return Gain(value, value - factor * (value - low), value + factor * (high - value))

    @staticmethod
    def of(estimates: Iterable[float], variances: Iterable[tuple[float, int]]) -> Gain:
        """From independent errors, each with its degrees of freedom. The interval holds all the `estimates`.

        Only the first is sure to be unflattered. The last has more data, and is the value if within the error.
        """
        first, *_ = values = [float(value) for value in estimates]
        radius = math.sqrt(
            sum(stdtrit(max(degrees, 1), 0.975) ** 2 * variance for variance, degrees in variances)
        )
        return Gain(min(values[-1], first + radius), min(values) - radius, max(values) + radius)


@dataclass(frozen=True)
class Importance:
    """The estimates that use the log's action probabilities."""

    weighted: float | None  # None if no logged episode follows the policy for long enough
    doubly_robust: float
    doubly_robust_gain_interval: Interval
    effective_episodes: float


@dataclass(frozen=True)
class Witness:
    gain: float
    gain_interval: Interval  # of sampling and fitting alone
    trusted: bool


@dataclass(frozen=True)
class PolicyEstimate:
    run: str
    algo: str
    value: float  # the return of an episode
    value_interval: Interval | None
    gain: float  # over the logger's value
    gain_interval: Interval | None  # None where the log sets no limit to the loss
    verdict: Verdict
    reason: str
    held_out: bool  # it was not trained on the episodes that judged it
    imagined: Witness
    fitted_q: Witness
    unsupported: float  # the share of its actions that the log has hardly tried
    leaving: float  # the share of its imagined episodes that go where no logged one went
    converged: bool  # fitted Q evaluation needed no bounds
    backups: int
    importance: Importance | None

    @property
    def gain_in_words(self) -> str:
        if not self.gain_interval:
            return f"{self.gain:+.4g}, which cannot be relied on"
        return "{:+.4g} (95% interval {:+.4g} to {:+.4g})".format(self.gain, *self.gain_interval)


@dataclass(frozen=True)
class SelfCheck:
    """The logger's return, as known and as the world model replays it with other episodes' luck."""

    known: float
    predicted: float
    converged: bool
    passed: bool


@dataclass(frozen=True, repr=False)
class Estimate:
    discount: float
    horizon: int  # the most steps in an episode
    stretch: int | None  # the steps that count as an episode of an unbroken record
    logged_value: float
    logged_interval: Interval
    self_check: SelfCheck
    episodes: int
    steps: int
    held_out: bool  # no policy was trained on these episodes
    notes: list[str]
    policies: list[PolicyEstimate]  # the best first

    @property
    def unit(self) -> str:
        """What a value is, in words."""
        total = "total return" if self.discount == 1 else f"return at discount {self.discount:g}"
        span = f"stretch of {self.stretch:,}" if self.stretch else f"episode, of up to {self.horizon:,}"
        return f"{total} for each {span} steps"

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        lines = []
        for policy in self.policies:
            lines += [
                f"{policy.run}: {policy.verdict.upper()}",
                f"  Value {policy.value:.5g}, a gain of {policy.gain_in_words}",
                f"  {policy.reason}",
            ]
            if weighed := policy.importance:
                sampled = "undefined" if weighed.weighted is None else f"{weighed.weighted:.5g}"
                lines.append(
                    f"  Importance sampling {sampled}, doubly robust {weighed.doubly_robust:.5g}, "
                    f"on {weighed.effective_episodes:,.0f} effective episodes"
                )
        check = self.self_check
        return "\n".join(
            [
                *lines,
                "",
                f"A value is the {self.unit}. The logger's is {self.logged_value:.5g}, from "
                f"{self.episodes:,} {'held-out ' * self.held_out}episodes.",
                f"Self-check {'passed' if check.passed else 'FAILED'}: "
                f"the world model replays that as {check.predicted:.5g}.",
                *self.notes,
            ]
        )
