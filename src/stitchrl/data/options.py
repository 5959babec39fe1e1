"""The choices that a user can make about how a log is read. `load` documents them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from stitchrl.errors import StitchError, UnusedOption, choices
from stitchrl.spaces import Environment

BadRows = Literal["refuse", "drop", "split"]
Names = str | Sequence[str]

TABLE_OPTIONS = ("sheet", "pivot", "resample", "cut", "one_step")
# Formats with a fixed layout have no use for these.
COLUMN_OPTIONS = (
    "episode", "time", "next_observations", "actions", "reward", "terminal", "timeout", "done",
    "decimal", "time_format", *TABLE_OPTIONS,
)  # fmt: skip
ERROR_KINDS = (
    "actions_out_of_range", "different_tasks", "extreme_value", "flag_mid_episode", "flags_out_of_step",
    "gives_away", "repeated_row", "similar_labels",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Options:
    env: str | Environment | None = None
    episode: Names | None = None
    time: Names | None = None
    observations: Names | None = None
    next_observations: Names | None = None
    actions: Names | None = None
    reward: str | Callable[[Any], Any] | None = None
    terminal: str | None = None
    timeout: str | None = None
    done: str | None = None
    action_masks: str | None = None
    categorical: Names | None = None
    discrete: bool | None = None
    rescale_actions: bool = False
    time_limit: int | None = None
    final_rows: bool | None = None
    bad_rows: BadRows = "refuse"
    allow: Names = ()
    decimal: str | None = None
    time_format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    pivot: Names | None = None
    resample: str | None = None
    cut: str | None = None
    one_step: bool | None = None

    def __post_init__(self) -> None:
        if self.bad_rows not in get_args(BadRows):
            raise StitchError(
                f"bad_rows cannot be {self.bad_rows!r}. {choices(str(self.bad_rows), get_args(BadRows))}"
            )
        if self.time_limit is not None and self.time_limit < 1:
            raise StitchError(f"--time-limit must be at least 1, not {self.time_limit}.")
        if self.decimal not in (None, ".", ","):
            raise StitchError(f"--decimal must be '.' or ',', not {self.decimal!r}.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError as error:
            raise StitchError(
                f"--encoding {self.encoding!r} is unknown. Try utf-8, utf-16 or cp1252."
            ) from error
        if isinstance(self.reward, int | float):
            object.__setattr__(self, "reward", str(self.reward))
        for name in ("resample", "cut", "sheet"):
            if not isinstance(getattr(self, name), str | None):
                raise StitchError(f"{name} must be text, not {getattr(self, name)!r}.")
        if not isinstance(self.env, str | Environment | None):
            raise StitchError(f"env must be a Gymnasium id, such as 'Hopper-v4', not {self.env!r}.")
        for kind in self.allowed - set(ERROR_KINDS):
            raise StitchError(f"--allow cannot be {kind!r}. {choices(kind, ERROR_KINDS)}")

    @property
    def allowed(self) -> frozenset[str]:
        kinds = self.allow.split(",") if isinstance(self.allow, str) else self.allow
        # Whoever says that the rows after the flags are ordinary has seen them.
        return frozenset([*kinds, "flags_out_of_step"] if self.final_rows is False else kinds)

    @property
    def env_id(self) -> str | None:
        return self.env.id if isinstance(self.env, Environment) else self.env

    def refuse_all_but(self, kept: Sequence[str], source: str) -> None:
        self.refuse([option.name for option in fields(self) if option.name not in kept], source)

    def refuse(self, names: Sequence[str], source: str) -> None:
        """An option that a format cannot honour is an error, never ignored."""
        for name in names:
            if getattr(self, name) != getattr(Options, name):
                raise UnusedOption(f"--{name.replace('_', '-')} does not apply to {source}. Leave it out.")
