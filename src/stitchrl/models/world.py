"""A world model as users hold it: fitted to a log, saved to a folder, and played as an environment."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, overload

import torch
from pydantic import ValidationError

from stitchrl.data.audit.audit import check
from stitchrl.data.dataset import Dataset
from stitchrl.data.load import load
from stitchrl.data.origin import Origin, Places
from stitchrl.data.pieces import pieces
from stitchrl.device import memory_errors, seeded
from stitchrl.errors import StitchError, check_at_least
from stitchrl.models.accuracy import forecast
from stitchrl.models.behaviour import Behaviour
from stitchrl.models.card import PLOT_MARK, ActionEvidence, Card, column_errors, in_log_units, plot
from stitchrl.models.dynamics import Dynamics
from stitchrl.models.env import ModelEnv, ModelVectorEnv
from stitchrl.models.fitting import Fitter, blank_dynamics, fit_dynamics
from stitchrl.models.layout import Layout
from stitchrl.models.learning import ModelSettings
from stitchrl.models.script import ends_at_limit
from stitchrl.models.trips import Trips, is_record, stretch_for
from stitchrl.models.units import CPU, refuse_unfit, scaled_replay, use_known_reward
from stitchrl.outputs import Output, marked
from stitchrl.policy.scaling import Scaling
from stitchrl.policy.translation import action_columns
from stitchrl.settings import parse
from stitchrl.spaces import Record, Task
from stitchrl.storage import read_tensors, tensor_file, write_tensors
from stitchrl.training.loop import Loop
from stitchrl.training.replay import Replay

MODEL_FILE, PLOT_FILE = "model.safetensors", "predictions.png"
MODEL, PLOT = tensor_file("world model"), Output("a world model's plot", marked(PLOT_MARK.encode()))
KEPT_STEPS = 30_000  # of the log, for episodes to start from and to take their luck from
LEAST_EVIDENCE = 1.0  # steps' worth of free choice, for an action's effect to be known
_ARRAYS = (
    "observations",
    "actions",
    "rewards",
    "offsets",
    "terminated",
    "final_observations",
    "has_final",
    "action_masks",
)


class Header(Record):
    task: Task
    layout: Layout
    members: int
    hidden: tuple[int, ...]
    card: Card
    ends_at_limit: bool
    reward_expression: str | None
    uses: dict[str, str]  # of the log's columns, by which the expression's names are found


@dataclass(frozen=True, eq=False, repr=False)
class WorldModel:
    header: Header
    dynamics: Dynamics
    episodes: Dataset  # a sample of the log
    scaling: Scaling
    plot: bytes  # a PNG

    def __repr__(self) -> str:
        return str(self.card)

    @property
    def card(self) -> Card:
        """Its held-out errors, and which actions the log can tell it about."""
        return self.header.card

    @overload
    def env(self, num_envs: None = None, task: Task | None = None) -> ModelEnv: ...
    @overload
    def env(self, num_envs: int, task: Task | None = None) -> ModelVectorEnv: ...
    def env(self, num_envs: int | None = None, task: Task | None = None) -> ModelEnv | ModelVectorEnv:
        """A Gymnasium environment, or a vector of `num_envs`. With a policy's `task`, it has that one's columns."""
        check_at_least(1, num_envs=1 if num_envs is None else num_envs)
        replay, header = Replay(self.episodes, self.scaling, CPU), self.header
        replay.sizes = replay.sizes.model_copy(update={"horizon": header.card.horizon})
        vector = ModelVectorEnv(
            self.dynamics, replay, header.ends_at_limit, num_envs or 1, task or header.task
        )
        return vector if num_envs else ModelEnv(vector)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model and its plot. The model holds a sample of the log."""
        path = check_folder(folder)
        tensors = torch.nn.ModuleDict({"dynamics": self.dynamics, "scaling": self.scaling}).state_dict()
        arrays = {name: getattr(self.episodes, name) for name in _ARRAYS}
        tensors |= {f"log.{name}": torch.tensor(array) for name, array in arrays.items() if array is not None}
        tensors["plot"] = torch.frombuffer(bytearray(self.plot), dtype=torch.uint8)
        write_tensors(path / MODEL_FILE, "world model", self.header.model_dump(mode="json"), tensors)
        PLOT.write(path / PLOT_FILE, self.plot)


def check_folder(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).expanduser()
    MODEL.check(path / MODEL_FILE)
    PLOT.check(path / PLOT_FILE)
    return path


@memory_errors()
def fit_model(
    data: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
    quiet: bool = False,
    **settings: Any,
) -> WorldModel:
    """Learn how a log's world answers actions, and measure how far ahead that can be trusted.

    Args:
        data: A dataset, or anything that `load` opens.
        out: A folder to save the model and its plot in.
        seed: Equal seeds give equal models.
        quiet: Show no progress.
        settings: Such as `members`, `hidden` or `steps`.
    """
    resolved, data = parse(ModelSettings, settings, "model"), load(data)
    check_at_least(0, seed=seed)
    if out is not None:
        check_folder(out)
    refuse_unfit(data, "A world model")
    check(data)
    with seeded(seed, CPU):
        replay, record = scaled_replay(data), is_record(data.terminated, data.continuing, data.episodes)
        trips = Trips.of(replay, resolved.members, stretch=stretch_for(data.lengths) if record else None)
        if len(trips.first) < resolved.members:
            raise StitchError(
                f"A world model needs at least {resolved.members} episodes, to test each member on one."
            )
        fitter = Fitter(replay, trips, resolved, Loop(quiet=quiet).fit)
        dynamics = blank_dynamics(fitter, data.task.actions.label_counts)
        behaviour = Behaviour(dynamics, fitter, data)
        use_known_reward(dynamics, replay)
        fit_dynamics(dynamics, fitter)
        forecasts = in_log_units(forecast(dynamics, replay, trips), replay.scaling)
        kept = trips.subset(max(resolved.members, KEPT_STEPS * len(trips.first) // data.steps))

    horizons, columns = column_errors(forecasts, names := [*data.task.observations.names, "reward"])
    actions = zip(action_columns(data.task.actions), behaviour.evidence().tolist(), strict=True)
    card = Card(
        episodes=len(trips.first),
        horizon=int(trips.horizons.max()),
        memory=dynamics.layout.lags.longest,
        reward="expression" if dynamics.known_reward else "learnt",
        horizons=horizons,
        columns=columns,
        actions=tuple(
            ActionEvidence(name=column.name or f"actions[{index}]", evidence=own, known=own >= LEAST_EVIDENCE)
            for index, (column, own) in enumerate(actions)
        ),
    )
    header = Header(
        task=data.task,
        layout=dynamics.layout,
        members=resolved.members,
        hidden=resolved.hidden,
        card=card,
        ends_at_limit=ends_at_limit(replay),
        reward_expression=data.reward_expression if dynamics.known_reward else None,
        uses=data.source.columns if dynamics.known_reward else {},
    )
    model = WorldModel(
        header, dynamics, pieces(data, *kept.ranges(replay)), replay.scaling, plot(forecasts, names)
    )
    if out is not None:
        model.save(out)
    return model


def is_model(path: str | os.PathLike[str]) -> bool:
    return Path(path, MODEL_FILE).expanduser().is_file()


def load_model(folder: str | os.PathLike[str]) -> WorldModel:
    """Open the folder that `fit_model` or `stitchrl model` wrote."""
    if not is_model(folder):
        raise StitchError(f"There is no world model in {folder}. Give the folder that `model --out` wrote.")
    fields, tensors = read_tensors(path := Path(folder, MODEL_FILE).expanduser(), "world model")
    try:
        header, image = Header.model_validate(fields), tensors.pop("plot").numpy().tobytes()
        arrays: dict[str, Any] = {
            name: tensors.pop(f"log.{name}").numpy() for name in _ARRAYS if f"log.{name}" in tensors
        }
        episodes = Dataset(task=header.task, reward_expression=header.reward_expression, **arrays)
        with torch.random.fork_rng(devices=[]):
            dynamics, scaling = Dynamics(header.layout, header.members, header.hidden), Scaling(header.task)
        torch.nn.ModuleDict({"dynamics": dynamics, "scaling": scaling}).load_state_dict(tensors)
    except (ValidationError, RuntimeError, KeyError, TypeError) as error:
        raise StitchError(f"{path} is damaged: {error}") from error
    episodes = replace(episodes, origin=Origin(Places.count(str(path), episodes.steps), columns=header.uses))
    if header.reward_expression:
        use_known_reward(dynamics, Replay(episodes, scaling, CPU), checked=False)
    return WorldModel(header, dynamics.requires_grad_(False), episodes, scaling, image)
