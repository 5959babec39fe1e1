import numpy as np
import polars as pl
import pytest

from stitchrl.data.steps import PER_EPISODE, PER_STEP


@pytest.fixture
def drives():
    """6 episodes of 58 steps in all. Every other one ends in a terminal."""
    rng, rows = np.random.default_rng(0), []
    for episode, length in enumerate([8, 12, 5, 11, 9, 13]):
        gap, speed = rng.uniform(20, 60), rng.uniform(10, 25)
        for time in range(length):
            action = round(rng.uniform(-2, 2), 2)
            terminal = int(time == length - 1 and episode % 2 == 0)
            rows.append(
                (
                    episode,
                    time,
                    round(gap, 2),
                    round(speed, 2),
                    action,
                    round(-abs(gap - 30) / 10, 3),
                    terminal,
                )
            )
            gap, speed = gap + rng.uniform(-1, 1), speed + action / 4
    names = ["episode", "time", "gap", "speed", "action", "reward", "terminal"]
    return pl.DataFrame(rows, schema=names, orient="row")


@pytest.fixture
def write(tmp_path):
    """Save text, bytes or a frame under a name, and return the path."""

    def write(content, name="log.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        content = content.write_csv() if isinstance(content, pl.DataFrame) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture(scope="session")
def assert_same():
    def assert_same(this, that):
        for name in (*PER_STEP, *PER_EPISODE, "offsets", "sequential"):
            np.testing.assert_array_equal(getattr(this, name), getattr(that, name), err_msg=name, strict=True)
        assert this.fingerprint == that.fingerprint

    return assert_same
