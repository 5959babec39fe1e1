"""From what the witnesses say to one gain, its interval, and a verdict with its reason."""

import math
from typing import NamedTuple

from stitchrl.estimation.results import Gain, Interval, Verdict
from stitchrl.estimation.witnesses import Baseline, Testimony
from stitchrl.models.coverage import USUAL
from stitchrl.models.trips import FEWEST_TRIPS

MOST_UNTRIED, MOST_BEYOND = 0.2, 0.6  # shares of a policy's actions, and of its imagined trips
USUAL_GAPS = 0.02
MODEL_ERROR = 0.1  # of a gain: the bias that all members share
# In deviations of the logged returns:
LARGEST_MISS = 0.1  # of the self-check, beyond its own interval
SMALLEST_GAIN = 0.02  # less is lost in the estimator's own error
ALONE = 0.05  # the margin that one trusted witness needs
UNCONFIRMED = 0.5  # the further margin that a model which fails its check needs, unless FQE is sure
FEWEST_EFFECTIVE = 30  # episodes for the action probabilities to have a say, or steps for FQE


class Ruling(NamedTuple):
    gain: Gain
    verdict: Verdict
    reason: str
    model_trusted: bool
    fqe_trusted: bool

    @property
    def interval(self) -> Interval | None:
        """None where the log sets no limit to what the policy may lose."""
        return self.gain.interval if math.isfinite(self.gain.low) else None


def model_passes(baseline: Baseline) -> bool:
    check = baseline.replayed.gain
    return (
        max(check.low, -check.high) <= LARGEST_MISS * baseline.spread + _rounding(baseline)
        and not baseline.masks_vary
    )


def judge(heard: Testimony, baseline: Baseline, unseen: bool, widening: float = 1.0) -> Ruling:
    """`unseen`: the policy was not trained on these episodes. `widening` allows for picking the best of several."""
    imagined, fitted = heard.imagined.gain.widened(widening), heard.fitted.widened(widening)
    by_model = model_passes(baseline)
    # A witness that cannot tell the other's answer from no gain at all neither bears it out nor gainsays it.
    by_fqe = heard.converged and heard.evidence >= FEWEST_EFFECTIVE
    by_fqe &= not by_model or not fitted.low <= 0 <= fitted.high or fitted.value * imagined.value > 0

    gain = _with_model_error(imagined) if by_model else _by_both(imagined, fitted, baseline)
    unlucky = _charged(gain, heard, baseline, by_model)
    doubt = _doubt(heard, baseline, unseen, by_model or by_fqe)
    if not doubt:
        doubt = _conflict(gain, fitted if by_fqe else None, heard)
        hull = [fitted.interval] * by_fqe
        hull += [heard.importance.doubly_robust_gain_interval] if heard.importance else []
        for low, high in hull if doubt else ():
            unlucky = unlucky._replace(low=min(unlucky.low, low), high=max(unlucky.high, high))
    elif not unseen and not _doubt(heard, baseline, True, by_model or by_fqe) and gain.high < 0:
        doubt = None  # training on an episode flatters a policy, and cannot make it look worse
    else:
        unlucky = unlucky._replace(low=-math.inf, high=math.inf)

    least, most = baseline.possible[0] - baseline.value.high, baseline.possible[1] - baseline.value.low
    small = SMALLEST_GAIN * baseline.spread + _rounding(baseline)
    final = Gain(min(max(unlucky.value, least), most), unlucky.low - small, min(unlucky.high, most) + small)
    final = final._replace(low=min(final.low, final.value))
    margin = 0 if by_model and by_fqe else ALONE * baseline.spread
    verdict: Verdict = "better" if final.low > margin else "worse" if final.high < -margin else "inconclusive"
    if doubt:
        verdict = "inconclusive"
    reason = doubt or _reason(verdict, final, gain, baseline, margin, by_model, by_fqe)
    return Ruling(final, verdict, reason, by_model, by_fqe)


def _rounding(baseline: Baseline) -> float:
    return 1e-5 * abs(baseline.value.value) + 1e-9


def _with_model_error(gain: Gain) -> Gain:
    error = MODEL_ERROR * abs(gain.value)
    return Gain(gain.value, gain.value - math.hypot(gain.value - gain.low, error), gain.high + error)


def _by_both(imagined: Gain, fitted: Gain, baseline: Baseline) -> Gain:
    """Where the model fails its check, it shrinks gains, and more is asked: FQE must be as sure, or the margin wide."""
    miss, doubt = baseline.replayed.gain.value, UNCONFIRMED * baseline.spread
    low, high = imagined.low - max(miss, 0), imagined.high - min(miss, 0)
    low = min(low, fitted.low if fitted.value < 0 else max(fitted.low, low - doubt))
    high = max(high, fitted.high if fitted.value > 0 else min(fitted.high, high + doubt))
    return Gain(imagined.value, -math.inf if high < 0 else low, math.inf if low > 0 else high)


def _beyond(heard: Testimony, baseline: Baseline) -> float:
    """Trips that leave the log, less the share that chance and the model's own errors would."""
    return max(0, heard.imagined.leaving.beyond - max(1 - USUAL, baseline.replayed.leaving.beyond))


def _gaps(heard: Testimony, baseline: Baseline) -> float:
    return max(0, heard.imagined.leaving.gaps - max(USUAL_GAPS, baseline.replayed.leaving.gaps))


def _charged(gain: Gain, heard: Testimony, baseline: Baseline, by_model: bool) -> Gain:
    """A trip into a gap may lose a whole episode's return and more.

    One past the log's edge keeps half its gain, unless the gain has been cut down already for the model's errors.
    """
    stake = abs(baseline.value.value) + 4 * baseline.spread + max(gain.value, 0)
    loss, unearned = _gaps(heard, baseline) * stake, by_model * _beyond(heard, baseline) * abs(gain.value) / 2
    return Gain(gain.value - loss / 2, gain.low - loss - unearned, gain.high)


def _doubt(heard: Testimony, baseline: Baseline, unseen: bool, trusted: bool) -> str | None:
    """Why no interval can be given."""
    if baseline.episodes < FEWEST_TRIPS:
        return f"{baseline.episodes} episodes are too few to show how much returns vary. It takes {FEWEST_TRIPS}."
    if heard.untried > MOST_UNTRIED:
        return (
            f"{heard.untried:.0%} of its actions are ones that the logger hardly ever tried, so the log does not "
            "show where they lead. Log some random changes to the actions, or use a method that stays near them."
        )
    if (leaving := max(_beyond(heard, baseline), _gaps(heard, baseline))) > MOST_BEYOND:
        return (
            f"{leaving:.0%} of its imagined episodes go where no logged one went, so the log cannot show what awaits "
            "them. A supervised trial that goes there would settle it."
        )
    if not unseen:
        return (
            "It may have been trained on these episodes, which flatters a policy. Give a newer log with --data, or "
            f"train it again with episodes held out. That takes a log of at least {3 * FEWEST_TRIPS}."
        )
    if not trusted:
        return (
            "Neither witness has earned trust: the world model fails to replay the logger, and fitted Q evaluation "
            "does not settle. The observations may lack something that decides the rewards; log that, or more episodes."
        )
    return None


def _conflict(gain: Gain, fitted: Gain | None, heard: Testimony) -> str | None:
    def gainsays(low: float, high: float) -> bool:
        return (gain.low > 0 > high) or (gain.high < 0 < low)

    if fitted and gainsays(*fitted.interval):
        return (
            f"The witnesses disagree: imagined episodes gain {heard.imagined.gain.value:+.3g}, and fitted Q evaluation "
            f"finds {fitted.value:+.3g}. Episodes logged under a policy nearer to this one would settle it."
        )
    if (weighed := heard.importance) and weighed.effective_episodes >= FEWEST_EFFECTIVE:
        low, high = weighed.doubly_robust_gain_interval
        if (gain.low > 0 and low + high < 0) or (gain.high < 0 and low + high > 0):
            return (
                "The logged action probabilities do not bear the estimate out. The logger may have acted on "
                "something that is not among the observations; log that too."
            )
    return None


def _reason(
    verdict: Verdict,
    final: Gain,
    plain: Gain,
    baseline: Baseline,
    margin: float,
    by_model: bool,
    by_fqe: bool,
) -> str:
    if verdict != "inconclusive":
        side = "beats" if verdict == "better" else "falls short of"
        if by_model and by_fqe:
            return f"It {side} the logger in imagined episodes, and fitted Q evaluation bears that out."
        if by_model:
            return f"It {side} the logger clearly in imagined episodes. Fitted Q evaluation is too unsteady here."
        return (
            f"It {side} the logger clearly in imagined episodes, and by fitted Q evaluation too. The world model fails "
            "its check on this log, so the size of the difference is not known."
        )
    if plain.low > margin + SMALLEST_GAIN * baseline.spread:
        return (
            "It gains in imagined episodes, but some of them go where no logged one went, and a mishap there would "
            "undo the gain. A supervised trial that goes there would settle it."
        )
    clear = abs(final.value) - margin - SMALLEST_GAIN * baseline.spread
    radius = final.value - final.low if final.value > 0 else final.high - final.value
    if clear > 0 and (needed := baseline.episodes * (radius / clear) ** 2) < 1000 * baseline.episodes:
        rounded = float(f"{max(needed, 1.5 * baseline.episodes):.2g}")
        return (
            "The log cannot yet tell it from the logger. If the gain is as it seems, about "
            f"{rounded:,.0f} unseen episodes would, in place of {baseline.episodes:,}."
        )
    return "It earns about what the logger does. No likely amount of data would tell them apart."
