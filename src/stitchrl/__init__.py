"""Offline reinforcement learning: learn a decision policy from logs."""

import lazy_loader

# The public names are those in __init__.pyi. They load on first use, so reading a log never waits for PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
