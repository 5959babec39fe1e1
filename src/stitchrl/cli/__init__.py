"""The command line. Every command is a thin call of a public function."""

import io
import sys
from importlib import import_module

from cyclopts import App, CycloptsError

from stitchrl.console import PlainConsole, stderr
from stitchrl.errors import StitchError

app = App(
    name="stitchrl",
    help="Learn a decision policy from logs.",
    result_action="return_none",
    error_console=PlainConsole(stderr=True),
)
for order, name in enumerate(
    ["demo", "inspect", "train", "evaluate", "estimate", "model", "report", "export", "collect", "study"]
):
    app.command(getattr(import_module(f"stitchrl.cli.{name}"), name), sort_key=order)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a label's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, exit_on_error=False)
    except CycloptsError:  # already printed
        sys.exit(2)
    except (StitchError, OSError) as error:
        stderr.print(f"Error: {error}", style="red")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
