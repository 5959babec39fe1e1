"""The one rule for outputs: a file is replaced or removed only if its content shows that we wrote it as that kind."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from stitchrl.errors import StitchError
from stitchrl.files import atomic

_END = 1 << 16  # bytes at each end of a file in which a mark is looked for


@dataclass(frozen=True)
class Output:
    """A kind of file that we write."""

    name: str  # as in "is not a report that stitchrl wrote"
    recognises: Callable[[Path], object]  # by content, whichever release wrote it. If it raises, that is a no
    suffixes: tuple[str, ...] = ()  # by default, any

    def is_ours(self, path: Path) -> bool:
        try:
            return path.is_file() and bool(self.recognises(path))
        except Exception:  # a foreign file can break a parser in any way
            return False

    def check(self, out: str | os.PathLike[str]) -> Path:
        """Refuse a path that cannot take this output. Call it before the work, too. It writes nothing."""
        path = Path(out).expanduser()
        if self.suffixes and (path.is_dir() or path.suffix.lower() not in self.suffixes):
            raise StitchError(f"--out must name a file that ends in {self.suffixes[0]}, not {str(out)!r}.")
        empty = path.is_file() and not path.stat().st_size
        if path.exists() and not (empty or self.is_ours(path)):
            raise StitchError(
                f"{path} exists and is not {self.name} that stitchrl wrote. Choose another path, or move it away."
            )
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise StitchError(f"{path} cannot be written: {folder} is not a folder that you can write in.")
        return path

    @contextmanager
    def writing(self, out: str | os.PathLike[str]) -> Iterator[Path]:
        """Yield a temporary path of the same name. What is written there becomes `out` once it is whole."""
        with atomic(self.check(out)) as partial:
            yield partial
            self.check(out)  # someone may have put a file there meanwhile

    def write(self, out: str | os.PathLike[str], content: bytes) -> None:
        with self.writing(out) as partial:
            partial.write_bytes(content)

    def remove(self, path: Path) -> None:
        """Anyone else's file of that name stays."""
        if self.is_ours(path):
            path.unlink()


def marked(mark: bytes) -> Callable[[Path], bool]:
    """Recognises the files that have `mark` near their start or their end."""

    def recognises(path: Path) -> bool:
        with path.open("rb") as file:
            start = file.read(_END)
            file.seek(max(0, path.stat().st_size - _END))
            return mark in start or mark in file.read()

    return recognises


def starts_with(start: bytes) -> Callable[[Path], bool]:
    """Recognises a file even if its end was lost."""

    def recognises(path: Path) -> bool:
        with path.open("rb") as file:
            return start.startswith(file.read(len(start)))

    return recognises


def _is_run_record(path: Path) -> bool:
    match json.loads(path.read_bytes()):
        case {"format_version": int(), "identity": dict(), "settings": {"steps": int()}}:
            return True
    return False


RUN_FILE = "run.json"
RUN_RECORD = Output("a run's record", _is_run_record)


def is_run(folder: Path) -> bool:
    """Those who look for logs pass over a run, so that it can lie in its log's folder."""
    return RUN_RECORD.is_ours(folder / RUN_FILE)
