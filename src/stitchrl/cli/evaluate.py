from stitchrl.cli.options import (
    Assignments,
    EnvAssignments,
    JsonFlag,
    keywords,
    print_json,
    simulator_settings,
)
from stitchrl.console import show


def evaluate(
    run: str,
    /,
    *,
    env: str | None = None,
    task: str | None = None,
    episodes: int = 100,
    seed: int = 0,
    parallel: int = 50,
    max_steps: int | None = None,
    settings: Assignments = (),
    env_settings: EnvAssignments = (),
    workers: int | None = None,
    video: str | None = None,
    json: JsonFlag = False,
) -> None:
    """Play a policy in a simulator.

    Args:
        run: A run's folder, or a policy file.
        env: A Gymnasium id. By default, the one that the run remembers.
        task: The one task of a multi-task run to play. By default, each.
        episodes: How many to play.
        seed: Equal seeds give equal episodes.
        parallel: The most episodes played at once.
        max_steps: Where to cut an episode, if the environment's own time limit has not come first.
        settings: An acting setting as KEY=VALUE, such as history=5. May be repeated.
        env_settings: A setting of the simulator as KEY=VALUE, such as traffic_density=0.2. May be repeated.
        workers: Processes for the environments. By default none, or for driving one per core, up to 8.
        video: An .mp4 or .gif file for a clip of the first episode.
        json: Print one JSON object.
    """
    from stitchrl.evaluation.evaluate import evaluate

    acting = keywords(settings, evaluate)
    result = evaluate(
        run,
        env,
        episodes,
        task=task,
        seed=seed,
        parallel=parallel,
        max_steps=max_steps,
        env_settings=simulator_settings(env_settings),
        workers=workers,
        video=video,
        **acting,
    )
    if json:
        print_json(result.as_dict())
    else:
        show(result)
