from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from stitchrl.cli.columns import Columns
from stitchrl.cli.options import Assignments, Flag, keywords
from stitchrl.console import stderr


def train(
    logs: Annotated[list[str], Parameter(name="LOG", negative=())],
    /,
    *,
    out: str,
    algo: str | None = None,
    env: str | None = None,
    steps: int | None = None,
    seed: int = 0,
    preset: str | None = None,
    settings: Assignments = (),
    device: str = "auto",
    tensorboard: Flag = False,
    holdout: float = 0.0,
    columns: Columns | None = None,
) -> None:
    """Learn a policy from logs. The same command again resumes an interrupted run.

    Args:
        logs: Files, folders or names, as for `inspect`.
        out: The run's folder.
        algo: edt, dt, qdt, bc, iql or cql; for discrete actions also aem, dqn, ensemble, rem, qrdqn or bcq; for
            continuous ones also td3bc, rebrac, s4rl or tsbc. By default, aem or edt.
        env: The Gymnasium id that the log came from. The run remembers it.
        steps: The number of updates. A larger number extends a finished run.
        seed: Equal seeds give equal policies.
        preset: "paper" starts from the method's published settings.
        settings: KEY=VALUE, such as lr=0.001 or hidden=256,256. May be repeated.
        device: auto, cpu or cuda.
        tensorboard: Also write the metrics for TensorBoard.
        holdout: The share of the episodes to keep out of training, for `estimate` to judge the run on.
    """
    columns = columns or Columns()
    data = columns.load(logs, env)
    from stitchrl.training.logs import LogSource
    from stitchrl.training.train import train  # after the log has opened, because PyTorch is slow to load

    policy = train(
        data,
        algo,
        steps=steps,
        seed=seed,
        out=out,
        preset=preset,
        device=device,
        tensorboard=tensorboard,
        holdout=holdout,
        source=LogSource.of(logs, asdict(columns) | {"env": env}),
        **keywords(settings, train),
    )
    stderr.print(f"Trained {policy.origin.algo} for {policy.origin.steps:,} updates. The policy is in {out}")
