"""Progress and notes. They go to standard error, so that standard output holds results alone."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

# Without markup, brackets in users' column names and paths stay text.
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

LINE_EVERY = 30.0  # seconds between progress lines where there is no terminal to redraw


@contextmanager
def progress_bar(title: str, done: int, total: int, quiet: bool) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the count done so far. It is cheap enough to call on every step."""
    from rich import progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
    )
    live = stderr.is_terminal or stderr.is_jupyter
    pause = 0.2 if live else LINE_EVERY
    bar = progress.Progress(
        *columns,
        console=stderr,
        auto_refresh=False,
        speed_estimate_period=4 * LINE_EVERY,
        redirect_stdout=False,
        disable=quiet,
    )
    with bar:
        task, due = bar.add_task(title, total=total, completed=done), time.monotonic() + pause
        bar.advance(task, 0)  # Rich estimates the time left from its second sample on

        def show(count: int) -> None:
            nonlocal due
            if not quiet and (time.monotonic() >= due or count == total):
                bar.update(task, completed=count, refresh=live)
                if not live and count < total:
                    stderr.print(bar)
                due = time.monotonic() + pause

        yield show
