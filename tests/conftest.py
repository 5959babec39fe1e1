from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The real logs beside the checkout. They are not distributed, so tests that need them skip."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the real logs are not beside this checkout")
    return folder


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """The tests' networks are too small to gain from more, and threads that wait on a busy core crawl."""
    import torch

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")  # for commands that tests start
        torch.set_num_threads(1)
        yield
