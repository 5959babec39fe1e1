"""Checking where a result is to go, before the work that makes it."""

import os
from pathlib import Path

from stitchrl.errors import StitchError


def output_file(out: str | os.PathLike[str], *suffixes: str) -> Path:
    """The suffix guards against a slip that would overwrite a log or a policy."""
    path = Path(out).expanduser()
    if path.is_dir() or path.suffix.lower() not in suffixes:
        raise StitchError(f"--out must name a file that ends in {suffixes[0]}, not {str(out)!r}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
