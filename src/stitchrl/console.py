"""Progress and notes. They go to standard error, so that standard output holds results alone."""

from rich.console import Console

# Without markup, brackets in users' column names and paths stay text.
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
