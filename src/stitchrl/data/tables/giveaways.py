"""Columns that are no state: ids, outcomes, and others that give the action or the reward away.

They are looked for only where the observations are just the columns that have no other role.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.origin import Finding
from stitchrl.data.readers.encoding import MOST_CATEGORIES
from stitchrl.data.tables.cells import FEW
from stitchrl.spaces import fold

HEAD = 20_000  # rows that the statistics are taken from
ENOUGH = 50  # rows, below which a coincidence is likely

ID = re.compile(r"(.*[_.])?(id|ids|uuid|guid|idx|index|no|nr|num|number|row|record|seq|serial|#)\.?")
EVENT = re.compile(
    r"(.*[/.])?((is|has|was|did)_)?(crash|crashed|collision|collided|success|successful|succeeded|failed|failure"
    r"|survived|died|death|dead|won|win|result|converted|conversion|click|clicked|churn|churned|purchased|bought)"
    r"|(.*_)?(outcome|mortality)"
)
PAYOFF = re.compile(r"(cost|revenue|profit|sales|loss|penalty|payoff|pnl|earnings|score|bonus)s?")
EARLIER = re.compile(r"(^|_)(prev|previous|last|lag\d*|old|before|past|prior)($|_)")
LATER = re.compile(r"(^|_)(after|new|post|next)($|_)|'$")
PROBABILITY = re.compile(r"(^|_)(p|prob|probability)($|_)")


class Verdict(NamedTuple):
    reason: str
    # A column that may be state cannot be left out unasked. Then training stops, or goes on with a warning.
    effect: Literal["leave out", "error", "warning"] = "leave out"


@dataclass
class Log:
    """N rows in order."""

    columns: dict[str, NDArray[Any]]  # the candidates, each [N]
    empty: dict[str, NDArray[np.bool_]]  # where those that cannot hold NaN have no value
    actions: dict[str, NDArray[Any]]  # each [N]
    rewards: NDArray[Any]
    last: NDArray[np.bool_]
    inputs: list[str]  # the columns that the reward's expression reads
    is_term: Callable[[str], bool]  # whether the expression adds a multiple of that one

    @cached_property
    def inside(self) -> NDArray[np.bool_]:
        return ~self.last[:HEAD][:-1]

    @cached_property
    def ends(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.last[:HEAD])

    @cached_property
    def labels(self) -> dict[str, NDArray[np.intp]]:
        """The index of each action that has few values."""
        found = {name: np.unique(values[:HEAD], return_inverse=True) for name, values in self.actions.items()}
        return {name: codes for name, (labels, codes) in found.items() if 1 < len(labels) <= FEW}

    @cached_property
    def openings(self) -> dict[bytes, str]:
        """The columns by their values in some second rows of pairs."""
        rows = np.flatnonzero(self.inside)[:ENOUGH] + 1
        return {values[rows].tobytes(): name for name, values in self.columns.items()}


def judge(log: Log) -> tuple[list[str], list[Finding]]:
    """The columns to leave out, and the findings."""
    with np.errstate(all="ignore"):  # broken values are reported elsewhere
        verdicts = {name: found for name in log.columns if (found := next(_verdicts(name, log), None))}
    out = [name for name, verdict in verdicts.items() if verdict.effect == "leave out"]
    findings = []
    if out:
        listed = "; ".join(f"{name!r} {verdicts[name].reason}" for name in out)
        message = f"Some columns are not observed: {listed}. If one is state, list it in --observations."
        findings.append(Finding("unobserved_columns", message))
    for name, (reason, effect) in verdicts.items():
        if effect != "leave out":
            effect = effect if len(log.columns) - len(out) > 1 else "warning"  # the policy must see something
            message = (
                f"{name!r} {reason}. If it is known only after the decision, it gives the answer away. List "
                "what the policy may see in --observations."
            )
            findings.append(Finding("gives_away", message, effect))
    return out, findings


def persistence(values: NDArray[Any], inside: Any = slice(None)) -> float:
    """How far each row's value tells the next one's: about 0 if not at all, and 1 for a slow state."""
    values = values[:HEAD]
    if values.dtype.kind == "U":
        values = values == values[0]
    return _correlation(values[:-1][inside], values[1:][inside])


def _verdicts(name: str, log: Log) -> Iterator[Verdict]:
    words, values = fold(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)), log.columns[name]
    head, is_text = values[:HEAD], values.dtype.kind == "U"
    empty = log.empty.get(name, np.zeros(1, dtype=bool) if is_text else np.isnan(head))
    if empty.all() and (name in log.empty or np.isnan(values).all()):
        yield Verdict("is empty")
    if is_text and empty.mean() > 0.5:
        yield Verdict("is text that is mostly empty")
    if EVENT.fullmatch(words) and not EARLIER.search(words):
        yield Verdict("is named as an outcome")
    distinct, codes = np.unique(head, return_inverse=True) if _may_be_codes(head) else (None, None)
    if distinct is not None and codes is not None:
        yield from _ids(words, distinct, codes, log)
        yield from _endings(values, distinct, codes, log)
    if not is_text:
        yield from _rewards(name, words, head, log)
    if len(head) >= ENOUGH:
        yield from _futures(name, words, head, log)
        yield from _actions(head, codes, log)
        yield from () if is_text else _probabilities(words, head, log)


def _may_be_codes(head: NDArray[Any]) -> bool:
    return head.dtype.kind == "U" or not (head[:100] % 1).any() or len(np.unique(head[:200])) <= FEW


def _ids(words: str, distinct: NDArray[Any], codes: NDArray[np.intp], log: Log) -> Iterator[Verdict]:
    is_text, rows, size = distinct.dtype.kind == "U", len(codes), len(distinct)
    if not is_text and (distinct % 1).any():
        return
    changes = np.diff(codes) != 0
    episodes = len(log.ends) + (not log.last[rows - 1])
    names_episodes = size == episodes >= 5 and not changes[log.inside].any()
    counts_on = size > 5 and (np.diff(codes) >= 0).all() and (is_text or (np.diff(distinct) == 1).all())
    reason = "is an id" + " (if it tells the episodes apart, pass it as --episode)" * bool(
        changes.sum() + 1 == size < rows / 2 and not names_episodes
    )
    if is_text and (
        names_episodes or size > MOST_CATEGORIES or size > max(100, rows / 30) or size == rows > 20
    ):
        yield Verdict(reason)
    # A heat index or a number of cars has many values too, but does not count on.
    if ID.fullmatch(words) and (counts_on or (words.endswith("id") and (names_episodes or size > FEW))):
        yield Verdict(reason)
    if names_episodes and counts_on and episodes < rows:
        yield Verdict("numbers the episodes")


def _endings(
    values: NDArray[Any], distinct: NDArray[Any], codes: NDArray[np.intp], log: Log
) -> Iterator[Verdict]:
    ends, within = log.ends, codes[:-1][log.inside]
    if len(ends) < 3 or len(within) < 2 * len(ends) or len(distinct) > len(ends) + 1:
        return
    if (within == within[0]).all() and ((changed := values != distinct[within[0]]) <= log.last).all():
        if changed.sum() >= 3:
            yield Verdict("changes only on the last rows of episodes, as an outcome does")
    elif len(ends) >= 20 and len(distinct) > 1 and not np.diff(codes)[log.inside].any():
        returns = np.add.reduceat(np.nan_to_num(log.rewards[: ends[-1] + 1]), np.append(0, ends[:-1] + 1))
        for outcome in (log.rewards[ends], returns):
            if len(distinct) == 2 and abs(_correlation(codes[ends], outcome)) > 0.9999:
                yield Verdict("tells from the first row how the episode will end", "error")


def _rewards(name: str, words: str, head: NDArray[Any], log: Log) -> Iterator[Verdict]:
    """A reward is often computed from the state. Its own column is one that the action decides."""
    is_input, is_one_step = name in log.inputs, len(head) > 1 and not log.inside.any()
    is_term = (is_input and log.is_term(name)) or abs(_correlation(head, log.rewards[:HEAD])) > 0.9999
    if (is_input and PAYOFF.fullmatch(words)) or (is_term and any(map(PAYOFF.fullmatch, words.split("_")))):
        yield Verdict("is a part of the reward")
    if is_one_step and (is_term or log.inputs == [name]):
        yield Verdict("is a part of the reward")
    if is_one_step and is_input and not set(log.inputs) & set(log.actions):
        yield Verdict("is in a reward that the action can reach only through such a column", "error")
    if is_term and len(head) >= ENOUGH and len(log.columns) > 1:
        explained = _explained(head, log)
        if explained > 0.1 and persistence(head, log.inside) < 0.3:
            yield Verdict("is a part of the reward that follows the action")
        if explained > 0.95:
            yield Verdict("is a part of the reward that moves with the action", "error")


def _futures(name: str, words: str, head: NDArray[Any], log: Log) -> Iterator[Verdict]:
    rows = np.flatnonzero(log.inside)
    if (
        not len(rows)
        and LATER.search(words)
        and any(
            other != name and LATER.sub("", words) == EARLIER.sub("", fold(other)) for other in log.columns
        )
    ):
        yield Verdict("is named as a later value of another column")
    opening = head[rows[:ENOUGH]]
    other = log.openings.get(opening.tobytes(), name)
    if (
        other == name
        or len(np.unique(opening)) < 10
        or (EARLIER.search(fold(other)) and not LATER.search(words))
    ):
        return
    if (head[rows] == log.columns[other][rows + 1]).mean() > 0.95:
        yield Verdict(f"holds the next row's {other!r}", "leave out" if LATER.search(words) else "error")


def _actions(head: NDArray[Any], codes: NDArray[np.intp] | None, log: Log) -> Iterator[Verdict]:
    """A policy without noise looks the same, so none of these is left out unasked."""
    for name, values in log.actions.items():
        taken, labels = values[:HEAD], log.labels.get(name)
        if labels is not None and codes is not None and codes.max() == labels.max():
            if len(np.unique(codes * FEW + labels)) == labels.max() + 1:
                yield Verdict(
                    f"tells the action {name!r} exactly", "error" if labels.max() > 1 else "warning"
                )
        elif "U" not in (head.dtype.kind, taken.dtype.kind) and abs(_correlation(head, taken)) > 0.9999:
            is_copy = (head == taken).mean() > 0.99
            yield Verdict(f"tells the action {name!r} exactly", "error" if is_copy else "warning")


def _probabilities(words: str, head: NDArray[Any], log: Log) -> Iterator[Verdict]:
    """Weighted by one over the true probability, each action is taken in every row."""
    if len(log.labels) != 1 or len(head) < 200 or not 0 < head.min() < head.max() <= 1:
        return
    (labels,) = log.labels.values()
    shares = np.bincount(labels, 1 / head.astype(float)) / len(head)
    errors = np.sqrt(np.bincount(labels, 1 / head.astype(float) ** 2)) / len(head)
    if (np.abs(shares - 1) < np.minimum(0.02 + 3 * errors, 0.5)).all():
        reason = "behaves as the probability of the logged action"
        if PROBABILITY.search(words):
            yield Verdict(reason)
        if (explained := _explained(head, log)) > 0.01:
            # One over each level's probability then adds up to a whole number of actions.
            levels, times = np.unique(head, return_counts=True)
            counts = times / len(head) / levels
            is_sure = len(levels) <= 8 and (np.abs(counts / counts.round().clip(min=1) - 1) < 0.15).all()
            yield Verdict(reason, "error" if is_sure or explained > 0.95 else "warning")


def _explained(head: NDArray[Any], log: Log) -> float:
    """The share of a column's variance that the same row's action explains, beyond what chance would."""
    features = [np.ones((len(head), 1))]
    for name, values in log.actions.items():
        if name in log.labels:
            features.append(np.eye(log.labels[name].max() + 1)[log.labels[name]])
        elif values.dtype.kind != "U":
            features.append(values[:HEAD, None].astype(float) ** [1, 2])
    design = np.hstack(features)
    known = np.isfinite(head) & np.isfinite(design).all(axis=1)
    design, target = design[known], head[known].astype(float)
    if len(target) < ENOUGH or not target.var():
        return 0
    residuals = target - design @ np.linalg.lstsq(design, target)[0]
    return float(1 - residuals.var() / target.var() * (1 + 4 * design.shape[1] / len(target)))


def _correlation(these: NDArray[Any], those: NDArray[Any]) -> float:
    known = np.isfinite(these) & np.isfinite(those)
    if known.sum() < 3:
        return 0
    these, those = (values[known] - values[known].mean(dtype=float) for values in (these, those))
    return float(these @ those / (np.sqrt((these @ these) * (those @ those)) or np.inf))
