"""Which of a log's columns or arrays plays which role."""

import re
from collections.abc import Sequence

from stitchrl.data.options import Names, Options
from stitchrl.errors import StitchError, choices
from stitchrl.spaces import fold

# The usual names of each role, the likeliest first. Each may also end in "s".
USUAL = {
    "episode": "episode episode_id eps_id ep_id episode_index trajectory trajectory_id traj_id",
    "time": "time t step timestep time_step step_id step_index timestamp datetime date_time date frame_index",
    "next_observations": "next_observation next_obs new_obs next_state obs_next observation_next",
    "observations": "observation obs state observation.state",
    "actions": "action act",
    "reward": "reward rew next.reward",
    "terminal": "terminal terminated termination is_terminal",
    "timeout": "timeout time_out truncated truncation",
    "done": "done is_done next.done",
    "not_done": "not_done",
    "starts": "episode_start is_first is_start new_episode",
    "action_masks": "action_mask infos/action_mask",
    "action_probs": "action_prob propensity propensity_score pscore",
    "action_log_probs": "action_logp action_log_prob infos/action_log_prob",
}
FLAGS = ("terminal", "timeout", "done")
SEVERAL = ("episode", "observations", "next_observations", "actions")
INDEX = re.compile(r"/.*|[_.\[]?\d+\]?$")  # the end of "obs_3" or "observations/goal"

UNIT = re.compile(r"_?[(\[]\D+[)\]]$")  # the end of "Time (sec)"

Roles = dict[str, list[str]]


def assign(columns: Sequence[str], options: Options, source: str) -> Roles:
    """The columns of each role: those that the user names, then those with a usual name."""
    roles = {
        role: find(wanted, columns, role, source)
        for role in USUAL
        if (wanted := getattr(options, role, None)) is not None and not callable(wanted)
    }
    # An observation may also be the time or the reward, so choosing it does not take it out of those roles.
    taken = {name for role, names in roles.items() if role != "observations" for name in names}
    for role in USUAL:
        if role not in roles and getattr(options, role, None) is None:
            chosen = [] if role in ("time", "reward") else roles.get("observations", [])
            roles[role] = usual(role, [name for name in columns if name not in taken and name not in chosen])
            taken.update(roles[role])
    if roles.get("episode"):  # then "episode_start" may well be a date
        del roles["starts"]
    for role, names in roles.items():
        is_date_and_time = role == "time" and len(names) == 2 and options.time is not None
        if len(names) > 1 and role not in SEVERAL and not is_date_and_time:
            raise StitchError(
                f"{source}: {' and '.join(names)} could each be the {role}. Choose with --{role}."
            )
    return {role: names for role, names in roles.items() if names}


def find(wanted: Names, columns: Sequence[str], role: str, source: str) -> list[str]:
    """The columns that an option names, as a list or with commas. "name*" stands for all that begin so."""
    if isinstance(wanted, str):
        wanted = (
            [wanted] if fold(wanted) in map(fold, columns) else [n for n in wanted.split(",") if n.strip()]
        )
    found = []
    for name in map(str, wanted):
        matches = [name] if name in columns else [column for column in columns if _matches(column, name)]
        if not matches:
            option = role.replace("_", "-")
            raise StitchError(f"{source} has no column {name!r} (--{option}). {choices(name, columns)}")
        found += matches
    return list(dict.fromkeys(found))


def need(roles: Roles, role: str, columns: Sequence[str], source: str) -> list[str]:
    if role not in roles:
        raise StitchError(
            f"{source} has no column of {role.removesuffix('s')}s by a usual name. "
            f"Name it with --{role}. The columns found are: {', '.join(columns) or 'none'}."
        )
    return roles[role]


def check_next(roles: Roles, source: str) -> None:
    now, then = roles["observations"], roles.get("next_observations")
    if then and len(then) != len(now):
        raise StitchError(
            f"{source}: the next observations ({', '.join(then)}) do not pair with the observations "
            f"({', '.join(now)}). Name them with --next-observations, or pass '' for none."
        )


def part_name(column: str) -> str:
    """The name of a part of an observation, without the group that holds it: "goal" for "obs/goal"."""
    group, _, part = column.partition("/")
    return part if part and usual("observations", [group]) else column


def next_column(name: str, columns: Sequence[str]) -> str | None:
    """The column that holds this one's value after the action."""
    wanted = next_names(name)
    return next((column for column in columns if "next" in column.lower() and fold(column) in wanted), None)


def next_names(name: str) -> tuple[str, ...]:
    return f"next_{fold(name)}", f"next.{fold(name)}", f"{fold(name)}_next"


def is_flag(column: str, options: Options) -> bool:
    """Whether the user names it as one, or it has a flag's usual name."""
    named = {role: getattr(options, role) for role in FLAGS}
    return any(
        usual(role, [column]) if name is None else _matches(column, name) for role, name in named.items()
    )


def is_usual(column: str) -> bool:
    return any(usual(role, [column]) for role in USUAL if role != "observations")


def describe(roles: Roles, columns: Sequence[str]) -> dict[str, str]:
    """How each column is read."""
    return {
        name: ", ".join(role.replace("_", " ") for role in roles if name in roles[role]) or "not used"
        for name in columns
    }


def _matches(column: str, name: str) -> bool:
    if name.endswith("*"):
        return fold(column).startswith(fold(name[:-1] + "*")[:-1])
    return fold(column) == fold(name) or column.startswith(f"{name}/")


def usual(role: str, columns: Sequence[str]) -> list[str]:
    stems = {name: UNIT.sub("", fold(name)) for name in columns}
    if role == "time":  # a temperature or a count of steps must not reorder the rows
        stems = {
            name: stem for name, stem in stems.items() if stem != "steps" and (stem != "t" or name[0] == "t")
        }
    if role in SEVERAL[1:]:  # a vector may be spread over numbered columns, or be a group of arrays
        stems = {name: INDEX.sub("", stem) for name, stem in stems.items()}
    for word in USUAL[role].split():
        if names := [name for name, stem in stems.items() if stem in (word, f"{word}s")]:
            return names
    return []
