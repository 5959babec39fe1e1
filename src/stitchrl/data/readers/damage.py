"""Turning a parser's failure into a message about the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stitchrl.data.readers.pickles import MOST_NESTED
from stitchrl.errors import StitchError

# Sound files that are not read, by their first bytes: what they are, and the mend.
OTHER_KINDS = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch its content with: git lfs pull",
    b"MATLAB ": "a MATLAB file. Load it with scipy.io.loadmat, and save its arrays with numpy.savez",
    b"SQLite format 3": "an SQLite database. Export its table as CSV or Parquet",
    b"#ROSBAG": "a ROS bag. Export its topics as CSV or Parquet",
    b"\x89MCAP": "an MCAP recording. Export its topics as CSV or Parquet",
    b"\x80\x02\x8a\nl\xfc\x9cF": "a PyTorch file. Save its tensors with numpy.savez",
}


def refuse_other_kinds(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(32)
    for mark in filter(start.startswith, OTHER_KINDS):
        raise StitchError(f"{path} is {OTHER_KINDS[mark]}.")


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
    except RecursionError as error:
        raise StitchError(f"The contents of {path} are nested over {MOST_NESTED} deep.") from error
    except PermissionError as error:
        raise StitchError(f"{path} cannot be read: {error.strerror}.") from error
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":  # Polars' own
            raise
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StitchError(f"{path} is damaged, cut short or not a log: {cause}") from error
