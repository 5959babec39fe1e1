from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The real logs beside the checkout. They are not distributed, so tests that need them skip."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the real logs are not beside this checkout")
    return folder
