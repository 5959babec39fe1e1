"""All that reaches the terminal. Progress and notes go to standard error, and results alone to standard output."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console, ConsoleRenderable
from rich.segment import Segment

# Control characters but for newlines and tabs, and those that reorder the text around them.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With control characters spelled out, so that a label or a path cannot command the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


class PlainConsole(Console):
    """Users' text stays text: it has no markup and no escape codes, even inside a table."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, **options)

    def render(self, *arguments: Any, **named: Any) -> Iterator[Segment]:
        for segment in super().render(*arguments, **named):
            yield segment if segment.control else segment._replace(text=printable(segment.text))


stderr = PlainConsole(stderr=True, soft_wrap=True)


def show(result: object) -> None:
    """Print a command's result on standard output: text, or anything that Rich draws."""
    if isinstance(result, ConsoleRenderable):
        PlainConsole().print(result)
    else:
        print(printable(str(result)))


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

        def advance(count: int) -> None:
            nonlocal due
            if not quiet and (time.monotonic() >= due or count == total):
                bar.update(task, completed=count, refresh=live)
                if not live and count < total:
                    stderr.print(bar)
                due = time.monotonic() + pause

        yield advance
