from dataclasses import asdict

from stitchrl.cli.options import Assignments, JsonFlag, keywords, print_json


def evaluate(
    run: str,
    /,
    *,
    env: str | None = None,
    episodes: int = 100,
    seed: int = 0,
    parallel: int = 50,
    max_steps: int | None = None,
    settings: Assignments = (),
    json: JsonFlag = False,
) -> None:
    """Play a policy in a simulator.

    Args:
        run: A run's folder, or a policy file.
        env: A Gymnasium id. By default, the one that the run remembers.
        episodes: How many to play.
        seed: Equal seeds give equal episodes.
        parallel: The most episodes played at once.
        max_steps: Where to cut an episode, if the environment's own time limit has not come first.
        settings: An acting setting as KEY=VALUE, such as history=5. May be repeated.
        json: Print one JSON object.
    """
    from stitchrl.evaluation.evaluate import evaluate

    acting = keywords(settings, evaluate)
    result = evaluate(run, env, episodes, seed=seed, parallel=parallel, max_steps=max_steps, **acting)
    if json:
        print_json(asdict(result))
    else:
        print(result)
