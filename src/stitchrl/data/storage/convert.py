"""Published Atari logs are converted to a frame store once, and then opened from a cache."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from stitchrl.console import stderr
from stitchrl.data import frame_store
from stitchrl.data.dataset import Dataset
from stitchrl.data.options import Options
from stitchrl.data.origin import Source
from stitchrl.data.readers.damage import reading
from stitchrl.data.storage import cache
from stitchrl.envs import atari
from stitchrl.errors import StitchError

VERSION = (1, 1)  # raise it when a reader's results change, so that earlier conversions are not reused


def choose_game(source: Path, names: Sequence[str], options: Options) -> str:
    """The game that the first fitting one of `names` stands for, or else that of `env`."""
    options.refuse_all_but(("env", "allow"), f"an Atari log such as {source}")
    env_id = options.env_id
    asked = atari.game_of(env_id or "")
    game = next(filter(None, map(atari.find_game, [*names, asked or ""])), None)
    if game is None:
        raise StitchError(
            f"{source} does not tell its game. Keep it in a folder with the game's name, or pass an id such "
            "as --env Atari/Pong-v0."
        )
    if env_id and asked != game:
        raise StitchError(f"{source} is a log of Atari/{game}-v0, not of {env_id}. Leave out --env.")
    return game


def converted(source: Path, kind: str, game: str, files: Sequence[Path], games: Iterator[Dataset]) -> Dataset:
    """The frame store of `files`. The generator `games` runs only if they are new, or have changed."""
    name = f"{game}-{_hash([str(file.resolve()) for file in files])}"
    state = _state(files)
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stitchrl" / "frames"
    path = cache.folder("frames", earlier=usual) / f"{name}-{state}"

    def checked() -> Iterator[Dataset]:
        with reading(source):
            yield from games
            if _state(files) != state:
                raise StitchError(f"{source} changed while it was read. Try again when it is whole.")

    if not frame_store.recognises(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name(f".{name}.lock")):
                if not frame_store.recognises(path):  # or another process has just made it
                    for old in filter(frame_store.recognises, path.parent.glob(f"{name}-*")):
                        shutil.rmtree(old)  # of the files as they once were
                    stderr.print(f"Converting {source} to {path}, once. STITCHRL_CACHE sets the place.")
                    frame_store.write(path, checked(), converted_from=kind)
        except OSError as error:
            raise StitchError(
                f"The cache {path.parent} cannot be written: {error.strerror}. Set STITCHRL_CACHE to another."
            ) from error
    try:
        with reading(path):
            data = frame_store.read(path)
    except StitchError as error:
        raise StitchError(f"{error}. Delete that folder to convert {source} again.") from error
    places = replace(data.source.places, sources=(Source(str(source), "step"),))
    return replace(data, origin=replace(data.source, places=places))


def _state(files: Sequence[Path]) -> str:
    """A copy can keep a file's size and modification time, but not the time of its last change."""
    stamps = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, files)]
    return _hash((*VERSION, stamps))


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
