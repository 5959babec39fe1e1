"""Datasets that stitchrl saved, exactly as they were."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.origin import Origin, Places
from stitchrl.data.readers import hdf5
from stitchrl.data.steps import EXTRAS, Steps
from stitchrl.data.storage.saved import FORMAT_VERSION, HEADER, DatasetHeader, action_layout, action_numbers
from stitchrl.envs import catalog
from stitchrl.errors import check_version


def read(file: hdf5.File) -> Steps | None:
    """None if the file is another program's, or if Minari has since added episodes to it."""
    if HEADER not in file.attrs:
        return None
    fields = json.loads(file.attrs[HEADER])
    check_version(file.filename, fields, FORMAT_VERSION)
    header = DatasetHeader.model_validate(fields)
    if len(file) > header.episodes:
        return None

    def pieces(name: str) -> list[NDArray[Any]]:
        return [file.read(f"episode_{episode}/{name}") for episode in range(header.episodes)]

    def without_last(padded: list[NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate([piece[:-1] for piece in padded])

    def info(name: str) -> Any:
        return without_last(pieces(f"infos/{name}")) if f"episode_0/infos/{name}" in file else None

    task, observations, rewards = header.task, pieces("observations"), pieces("rewards")
    masks, blocks = info("action_mask"), {}
    for path, parts in action_layout(task.actions)[1].items():
        array = np.concatenate(pieces(path))
        for part, block in zip(parts, array.T if len(parts) > 1 else [array], strict=True):
            if part.space.kind == "discrete":
                if not np.isin(block, numbers := action_numbers(part.space)).all():
                    raise ValueError("its actions do not fit its header")
                block, masks = (
                    np.searchsorted(numbers, block),
                    None if masks is None else masks[:, numbers] == 1,
                )
            blocks[part.name] = block
    if task.actions.kind == "mixed":
        flat = [blocks[part.name].reshape(len(array), -1) for part in task.actions.parts]
        blocks[""] = np.hstack(flat, dtype=np.float32)
    actions = blocks[""]
    fits = [(len(r) + 1, *task.observations.shape) for r in rewards] == [o.shape for o in observations]
    if not fits or len(actions) != sum(map(len, rewards)):
        raise ValueError("its arrays do not fit its header")
    finals, has_final = np.stack([piece[-1] for piece in observations]), np.ones(header.episodes, dtype=bool)
    finals[header.without_final], has_final[header.without_final] = 0, False
    return Steps(
        task=task.model_copy(
            update={"environment": task.environment and catalog.without_module(task.environment)}
        ),
        observations=without_last(observations),
        actions=actions,
        rewards=np.concatenate(rewards),
        offsets=np.cumsum([0, *map(len, rewards)]),
        terminated=np.array([flags[-1] for flags in pieces("terminations")]),
        final_observations=finals,
        has_final=has_final,
        action_masks=masks,
        sequential=header.sequential,
        recipe=header.recipe,
        continuing=header.continuing,
        reward_expression=header.reward_expression,
        **{name: info(extra.info) for name, extra in EXTRAS.items()},
        earlier_rewards=None
        if header.earlier_rewards is None
        else np.array(header.earlier_rewards, np.float32),
        origin=Origin(
            Places.count(file.filename, len(actions)),
            "Minari, saved by stitchrl",
            findings=tuple(header.errors),
        ),
    )
