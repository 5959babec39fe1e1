from stitchrl.cli.options import Assignments, EnvAssignments, keywords, simulator_settings
from stitchrl.console import stderr


def collect(
    env: str,
    /,
    *,
    out: str,
    quality: str | None = None,
    policy: str | None = None,
    task: str | None = None,
    steps: int = 50_000,
    seed: int = 0,
    noise: float = 0.0,
    learner_steps: int = 50_000,
    settings: Assignments = (),
    env_settings: EnvAssignments = (),
    workers: int | None = None,
) -> None:
    """Make a log in a simulator. The same command again resumes an interrupted one.

    Args:
        env: A Gymnasium id.
        out: The log's folder, in Minari's form.
        quality: random, medium-replay (the default), medium or expert, of which the last three train DQN or
            SAC online; or driver, a driving simulator's built-in one.
        policy: A run to play, in place of a quality.
        task: Which task of a multi-task run to play.
        steps: The log's length.
        seed: Equal seeds give equal logs.
        noise: The share of actions that are replaced by random ones.
        learner_steps: How long the learner trains before it plays a medium or expert log.
        settings: A setting of the learner, or an acting setting of the run, as KEY=VALUE. May be repeated.
        env_settings: A setting of the simulator as KEY=VALUE, such as traffic_density=0.2. May be repeated.
        workers: Processes for the environments. By default none, or for driving one per core, up to 8.
    """
    from stitchrl.collection.collect import collect
    from stitchrl.policy.policy import load_policy

    data = collect(
        env,
        out,
        quality=quality,
        policy=policy and load_policy(policy, task),
        steps=steps,
        seed=seed,
        noise=noise,
        learner_steps=learner_steps,
        env_settings=simulator_settings(env_settings),
        workers=workers,
        **keywords(settings, collect),
    )
    stderr.print(
        f"{out}: {data.steps:,} steps in {data.episodes:,} episodes, mean return {data.returns.mean():.6g}"
    )
