import sys

from stitchrl.cli.options import Flag
from stitchrl.console import show, stderr


def study(
    file: str,
    /,
    *,
    out: str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    check: Flag = False,
) -> None:
    """Run logs × methods × settings × seeds, and print their table. The same command again does what is left.

    Args:
        file: The study's TOML file.
        out: The folder to write in. By default, the file's `out`.
        workers: How many runs go at once on this machine. By default one per core, or one on a GPU.
        ray: The HOST:PORT of a Ray cluster's head, or auto, to run there instead.
        check: Only check the file and say how much is left to do.
    """
    from stitchrl.studies.study import study

    done = study(file, out=out, workers=workers, ray=ray, check=check)
    show(done.table.markdown().rstrip())
    if not check:
        stderr.print(f"The results and tables are in {done.folder}")
    if done.failures:
        stderr.print(f"Failed: {'; '.join(done.failures)}. The same command tries again.", style="red")
        sys.exit(1)
