"""Turning a parser's failure into a message about the file."""

from collections.abc import Iterator
from contextlib import contextmanager

from stitchrl.errors import StitchError


@contextmanager
def reading(path: object) -> Iterator[None]:
    """A damaged file can make a parser raise anything at all."""
    try:
        yield
    except StitchError:
        raise
    except MemoryError as error:
        raise StitchError(
            f"{path} does not fit in memory. If it is not damaged, use a part of it."
        ) from error
    except UnicodeError as error:
        raise StitchError(
            f"{path} is neither a known kind of log nor text in the expected encoding. "
            "If it is text, save it as UTF-8 or pass --encoding, such as cp1252 or utf-16."
        ) from error
    except PermissionError as error:
        raise StitchError(f"{path} cannot be read: {error.strerror}.") from error
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StitchError(f"{path} is damaged, cut short or not a log: {cause}") from error
