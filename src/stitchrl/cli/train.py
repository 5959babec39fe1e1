import os
from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from stitchrl.cli.columns import Columns
from stitchrl.cli.options import Assignments, EnvAssignments, Flag, keywords, simulator_settings
from stitchrl.console import stderr


def train(
    logs: Annotated[list[str], Parameter(name="LOG", negative=())],
    /,
    *,
    out: str,
    algo: str | None = None,
    env: Annotated[tuple[str, ...], Parameter(negative=(), consume_multiple=False, show_default=False)] = (),
    env_settings: EnvAssignments = (),
    steps: int | None = None,
    seed: int = 0,
    preset: str | None = None,
    settings: Assignments = (),
    device: str = "auto",
    tensorboard: Flag = False,
    holdout: float | None = None,
    columns: Columns | None = None,
) -> None:
    """Learn a policy from logs. The same command again resumes an interrupted run.

    Args:
        logs: Files, folders or names, as for `inspect`. Logs of different tasks train one policy for them all.
        out: The run's folder.
        algo: qedt, edt, dt, aac, svg, bc or iql; for discrete actions also aem, dqn, ensemble, rem, qrdqn, bcq, cql
            or qdt; for continuous ones also td3bc, rebrac, s4rl, tsbc, cql or qdt. By default, several are tried,
            and the best that is shown to beat the logger is kept, or else a clone of the logger.
        env: The Gymnasium id that the log came from. The run remembers it. For several tasks, repeat it for
            each log.
        env_settings: A setting of the simulator as KEY=VALUE, for the run to remember. May be repeated.
        steps: The number of updates. A larger number extends a finished run.
        seed: Equal seeds give equal policies.
        preset: "paper" starts from the method's published settings, and "driving" or "steering" from ours for
            driving logs.
        settings: KEY=VALUE, such as lr=0.001 or hidden=256,256. May be repeated.
        device: auto, cpu or cuda.
        tensorboard: Also write the metrics for TensorBoard.
        holdout: The share of the episodes to keep out of training, to judge the run on. By default a fifth,
            where the log is large enough for a verdict.
    """
    from stitchrl.runs.tasks import load_tasks

    columns = columns or Columns()
    tasks = load_tasks(logs, env, columns.load)
    from stitchrl.runs.logs import LogSource
    from stitchrl.runs.writer import provenance
    from stitchrl.selection.train import train  # after the log has opened, because PyTorch is slow to load

    policy = train(
        tasks,
        algo,
        steps=steps,
        seed=seed,
        out=out,
        env_settings=simulator_settings(env_settings),
        preset=preset,
        device=device,
        tensorboard=tensorboard,
        holdout=holdout,
        source=LogSource.of(logs, asdict(columns) | {"env": env[0] if env else None}),
        **keywords(settings, train),
    )
    origin = provenance(policy)
    if os.environ.get("RANK", "0") == "0":  # torchrun's other processes keep quiet
        stderr.print(f"Trained {origin.algo} for {origin.steps:,} updates. The policy is in {out}")
