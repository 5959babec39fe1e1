"""From the figures to a verdict, with its reason."""

from stitchrl.estimation.results import Findings, SelfCheck, Verdict

FEWEST_EPISODES = 10
MOST_UNSUPPORTED = 0.2
FEWEST_EFFECTIVE = 30  # episodes, for the action probabilities to have a say


def judge(found: Findings, check: SelfCheck, episodes: int) -> tuple[Verdict, str]:
    if doubt := _doubt(found, check, episodes):
        return "inconclusive", doubt
    low, high = found.gain_interval
    if low <= 0 <= high:
        return "inconclusive", "The log cannot tell it from the logger: the gain's interval includes zero."
    weighed = found.importance
    if weighed and weighed.effective_episodes >= FEWEST_EFFECTIVE:
        least, most = weighed.doubly_robust_gain_interval
        if (least <= 0) if low > 0 else (most >= 0):
            return "inconclusive", (
                "The logged action probabilities do not bear the estimate out. The logger may have acted on "
                "something that is not among the observations."
            )
    if low > 0:
        return "better", "It beats the logger across the whole interval, and every check passed."
    return "worse", "It falls short of the logger across the whole interval, and every check passed."


def _doubt(found: Findings, check: SelfCheck, episodes: int) -> str | None:
    """Why the interval itself cannot be trusted."""
    if episodes < FEWEST_EPISODES:
        return f"{episodes} episodes are too few to show how much returns vary. It takes {FEWEST_EPISODES}."
    if found.unsupported > MOST_UNSUPPORTED:
        return (
            f"{found.unsupported:.0%} of its actions are ones that the logger hardly ever took in such a state, so "
            "the log does not show where they lead. Log more varied actions, or use a method that stays near them."
        )
    if not (found.converged and check.converged):
        return (
            "The estimate was still moving after its last round. Raise extra_rounds, or lower the discount."
        )
    if not check.passed:
        return (
            f"The estimator predicts {check.predicted:.4g} for the logger's own return, which is {check.known:.4g}, "
            "so it cannot be trusted on this log. The observations may lack something that decides the rewards."
        )
    return None
