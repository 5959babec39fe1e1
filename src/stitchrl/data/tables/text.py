"""Text files, compressed or not, and their encoding."""

import bz2
import codecs
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import IO, Any

import charset_normalizer

from stitchrl.data.origin import Finding
from stitchrl.errors import StitchError

COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
# What Windows and Excel write. A few accents are too little to choose between the other code pages.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


class TextFile:
    """It can be opened again and again, on disk or inside an archive."""

    def __init__(self, name: str, open_bytes: Callable[[], IO[bytes]], encoding: str | None) -> None:
        self.name, self._open_bytes, self._given = name, open_bytes, encoding
        self.encoding = codecs.lookup(encoding or self._detect()).name
        self.findings = list[Finding]()
        if self.encoding == "cp1252" and not encoding:
            message = f"{name} is not UTF-8, and is read as cp1252. If its names look wrong, pass --encoding."
            self.findings.append(Finding("encoding", message, "note"))

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        try:
            with self._bytes() as file:
                yield io.TextIOWrapper(file, "utf-8-sig" if self.encoding == "utf-8" else self.encoding)
        except UnicodeError as error:
            mend = "another --encoding" if self._given else "--encoding"
            raise StitchError(
                f"{self.name} is neither a known kind of log nor text in {self.encoding}. If it is text, "
                f"save it as UTF-8, or pass {mend}, such as cp1252, cp1251, cp932 or utf-16-le."
            ) from error

    @contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        with self._open_bytes() as file:
            start = file.read(8)
            file.seek(0)
            inflate = next((f for magic, f in COMPRESSIONS.items() if start.startswith(magic)), nullcontext)
            with inflate(file) as inflated:
                yield inflated

    def _detect(self) -> str:
        with self._bytes() as file:
            head = file.read(1 << 16)
            head += file.readline(1 << 16) if b"\0" not in head else b""  # up to a whole character
        # Labels may be as odd as they like, so nothing that decodes is ruled out for its looks.
        matches = charset_normalizer.from_bytes(head, cp_isolation=ENCODINGS, threshold=1e9)
        possible = {name for match in matches for name in match.could_be_from_charset}
        return next((name for name in ENCODINGS if name in possible), "utf_8")
