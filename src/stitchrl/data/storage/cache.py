"""Where downloads and conversions are kept."""

import os
from pathlib import Path

import platformdirs


def folder(name: str, earlier: Path) -> Path:
    """Under STITCHRL_CACHE; else the `earlier` folder, if it is in use; else in the user's cache."""
    if chosen := os.environ.get("STITCHRL_CACHE"):
        return Path(chosen).expanduser() / name
    return earlier if earlier.is_dir() else platformdirs.user_cache_path("stitchrl", appauthor=False) / name
