"""How a method's defaults change with the log. Only what the log holds counts, never its simulator's name."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stitchrl.algos import aem, bc, bcq, cql, dqn, dt, edt, iql, qrdqn, rem
from stitchrl.data.dataset import Dataset
from stitchrl.errors import StitchError
from stitchrl.training.method import Method
from stitchrl.training.registry import REGISTERED, Registration

type Changes = Mapping[type[Method], Mapping[str, Any]]

MOST_BATCHES = 4  # by default each task gets a single task's batch, until there are more tasks than this
MANY_SENSORS = 20

_ENSEMBLES = aem.AEM, dqn.Ensemble, rem.REM, qrdqn.QRDQN
_Q_METHODS = *_ENSEMBLES, dqn.DQN, bcq.BCQ, cql.DiscreteCQL
_SEQUENCE_IMAGES = dict(steps=6_000, batch_size=24, context=4, layers=2, width=128, heads=2, lr=1e-3)

# A method that one of these two lacks cannot learn from such logs.
IMAGES: Changes = {
    **{method: dict(steps=20_000, batch_size=64, lr=3e-4, hidden=(256,)) for method in _Q_METHODS},
    **{method: dict(steps=6_000, batch_size=64) for method in (bc.BC, iql.IQL)},
    dt.DT: _SEQUENCE_IMAGES,
    edt.EDT: dict(_SEQUENCE_IMAGES, search_step=1, observation_weight=0.1),
}
SEVERAL_TASKS: Changes = {
    **{method: dict(width=96, heads=3) for method in (dt.DT, edt.EDT)},
    iql.IQL: dict(hidden=(128, 128, 128)),
}

# With many sensors, a log covers little of the ground, and unchecked values run away: see docs/driving.md.
_WARY = dict(steps=12_000, hidden=(128, 128), lr=1e-3, layer_norm=True, sparsity=0.03)
WIDE: Changes = {
    **{method: dict(_WARY, members=10, alpha=1.0) for method in _ENSEMBLES},
    **dict.fromkeys((dqn.DQN, bcq.BCQ, cql.DiscreteCQL), _WARY),  # with CQL's term, DQN would be CQL
}
DRIVING: Changes = {method: dict(WIDE[method], discount=0.95) for method in WIDE}
# A tenth of a second of steering changes a value by less than its error, so lean on the best trips.
STEERING: Changes = {
    method: dict(DRIVING[method], favour_best=True, alpha=0.0 if method in (dqn.DQN, bcq.BCQ) else 12.0)
    for method in DRIVING
}

# The EDT paper's for Atari, for whichever of them a method has.
ARCADE = dict(reward_clip=1.0, discount=0.9974, bins=120, top_actions=0.15)


def starting_settings(algorithm: Registration, preset: str | None, logs: Sequence[Dataset]) -> dict[str, Any]:
    """The changes to the method's own defaults. A preset replaces what the logs would decide."""
    method, images = algorithm.method, [data.task.has_images for data in logs]
    paper = {**method.paper, **(method.paper_pixels if any(images) else {})}
    presets = {"paper": paper, "driving": DRIVING.get(method, {}), "steering": STEERING.get(method, {})}
    if preset is not None and not presets.get(preset):
        names = [repr(name) for name in presets if presets[name]]
        has = "only " * (len(names) == 1) + ", ".join(names)
        raise StitchError(f"{algorithm.name} has no preset {preset!r}; it has {has or 'none'}.")
    if any(images) and not all(images):
        raise StitchError("Tasks with images and tasks without cannot train one policy.")

    values = dict(presets[preset]) if preset else _for_size(method, logs)
    if len(logs) > 1:
        values |= _required(SEVERAL_TASKS, algorithm, "several tasks at once")
    if any(images):
        values |= _required(IMAGES, algorithm, "images")
    if len(logs) > 1:
        single = values.get("batch_size", algorithm.settings.model_fields["batch_size"].default)
        values["batch_size"] = single * min(len(logs), MOST_BATCHES)
    values = paper if preset == "paper" else values
    return values | (ARCADE if logs and all(map(_is_arcade, logs)) else {})


def _for_size(method: type[Method], logs: Sequence[Dataset]) -> dict[str, Any]:
    if len(logs) != 1 or logs[0].task.has_images:
        return {}
    seen = logs[0].task.observations
    sensors = sum(math.prod(part.shape) for part in seen.columns) or seen.shape[0]
    return dict(WIDE.get(method, {}) if sensors >= MANY_SENSORS else {})


def _required(changes: Changes, algorithm: Registration, what: str) -> Mapping[str, Any]:
    if algorithm.method not in changes:
        able = sorted({entry.name for entry in REGISTERED.values() if entry.method in changes})
        raise StitchError(f"{algorithm.name} cannot learn from {what}. Use one of: {', '.join(able)}.")
    return changes[algorithm.method]


def _is_arcade(data: Dataset) -> bool:
    """DQN's grey 84 by 84 screens, a joystick's labels, and a score in whole points."""
    screens = data.task.has_images and data.task.observations.shape == (84, 84)
    return (
        screens
        and data.task.actions.kind == "discrete"
        and bool((data.rewards == np.round(data.rewards)).all())
    )
