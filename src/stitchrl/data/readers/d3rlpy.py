"""d3rlpy's files. Version 1 is flat, and version 2 has arrays for each episode."""

import re
from itertools import count as numbers
from itertools import takewhile
from typing import Any

import numpy as np

from stitchrl.data.options import COLUMN_OPTIONS, Options
from stitchrl.data.origin import Finding, Places, count
from stitchrl.data.readers import hdf5
from stitchrl.data.readers.rows import Rows, concatenate, last_rows

KNOWN = re.compile(
    r"(observations|actions|rewards|terminated|(episode_)?terminals)[_\d]*|discrete_action|num_episodes|columns|version"
)


def recognises(file: hdf5.File) -> bool:
    return (
        ("num_episodes" in file and "columns" in file)
        or "episode_terminals" in file
        or "discrete_action" in file
    )


def read(file: hdf5.File, options: Options) -> Rows:
    options.refuse(("observations", "action_masks", *COLUMN_OPTIONS), file.filename)
    rows = _read_episodes(file) if "num_episodes" in file else _read_flat(file)
    rows.columns = {name: "not used" for name in file if not KNOWN.fullmatch(name)}
    return rows


def _read_flat(file: hdf5.File) -> Rows:
    rewards = file.read("rewards")
    rows = Rows(
        places=Places.count(file.filename, len(rewards)),
        format="d3rlpy 1",
        observations=file.read("observations"),
        actions=file.read("actions"),
        rewards=rewards,
        terminals=file.read("terminals").ravel(),
        discrete=bool(file.read("discrete_action")) if "discrete_action" in file else None,
    )
    if "episode_terminals" in file:
        rows.timeouts = file.read("episode_terminals").ravel()  # where both are set, the terminal wins
        # The files that d3rlpy distributes also flag the row before a terminal one.
        if (early := (rows.terminals == 1) & (rows.timeouts == 0)).any():
            message = (
                "Terminal flags that end no episode in 'episode_terminals' are ignored: "
                f"{count(early.sum(), 'row')}."
            )
            rows.findings.append(Finding("flag_mid_episode", message, "note"))
            rows.terminals[early] = 0
    return rows


def _read_episodes(file: hdf5.File) -> Rows:
    parts = list(takewhile(lambda part: f"observations_0_{part}" in file, numbers()))  # of a tuple

    def observations(episode: int) -> Any:
        name = f"observations_{episode}"
        return tuple(file.read(f"{name}_{part}") for part in parts) or file.read(name)

    episodes = range(int(file.read("num_episodes")))
    rewards = [file.read(f"rewards_{episode}") for episode in episodes]
    lengths = [len(piece) for piece in rewards]
    last = last_rows(lengths)
    terminals = last & np.repeat([bool(file.read(f"terminated_{episode}")) for episode in episodes], lengths)
    return Rows(
        places=Places.count(file.filename, len(last)),
        format="d3rlpy 2",
        observations=concatenate([observations(episode) for episode in episodes], "observations"),
        actions=concatenate([file.read(f"actions_{episode}") for episode in episodes], "actions"),
        rewards=concatenate(rewards, "rewards"),
        terminals=terminals,
        timeouts=last & ~terminals,
        last=last,
    )
