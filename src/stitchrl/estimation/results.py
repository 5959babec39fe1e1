"""What `estimate` finds."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

Verdict = Literal["better", "worse", "inconclusive"]
Interval = tuple[float, float]  # 95%


@dataclass(frozen=True)
class Importance:
    """The estimates that use the log's action probabilities."""

    weighted: float | None  # None if no logged episode follows the policy for long enough
    doubly_robust: float
    doubly_robust_gain_interval: Interval
    effective_episodes: float


@dataclass(frozen=True)
class Findings:
    value: float  # the discounted return from the log's first states
    value_interval: Interval
    gain: float  # over the logger's value
    gain_interval: Interval
    converged: bool
    backups: int
    unsupported: float  # the share of its actions that lie outside the log's support
    importance: Importance | None


@dataclass(frozen=True)
class PolicyEstimate(Findings):
    run: str
    algo: str
    verdict: Verdict
    reason: str


@dataclass(frozen=True)
class SelfCheck:
    """The logger's discounted return over the logged steps, as known and as the estimator predicts it."""

    known: float
    predicted: float
    converged: bool
    passed: bool


@dataclass(frozen=True, repr=False)
class Estimate:
    discount: float
    logged_value: float
    logged_interval: Interval
    self_check: SelfCheck
    episodes: int
    steps: int
    held_out: bool  # only episodes that were kept out of training were used
    notes: list[str]
    policies: list[PolicyEstimate]  # the best first

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        lines = []
        for policy in self.policies:
            low, high = policy.gain_interval
            lines += [
                f"{policy.run}: {policy.verdict.upper()}",
                f"  Value {policy.value:.5g}, a gain of {policy.gain:+.4g} (95% interval {low:+.4g} to {high:+.4g})",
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
                f"The logger's value is {self.logged_value:.5g}, at discount {self.discount:g}, from "
                f"{self.episodes:,} {'held-out ' * self.held_out}episodes.",
                f"Self-check {'passed' if check.passed else 'FAILED'}: its logged steps earned {check.known:.5g}, "
                f"and {check.predicted:.5g} was predicted.",
                *self.notes,
            ]
        )
