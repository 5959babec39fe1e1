"""Where networks run, and with what random state."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from stitchrl.errors import StitchError, check_at_least


def choose_device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["auto", "cpu", *(["cuda"] if gpus else []), *gpus]
    if str(name) not in known:
        raise StitchError(f"There is no device {name!r} here. Choose from: {', '.join(known)}.")
    return torch.device(("cuda" if gpus else "cpu") if name == "auto" else name)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed PyTorch for the block alone: the caller's random state comes back afterwards."""
    check_at_least(0, seed=seed)
    seed = int(seed) % 2**63
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


@cache
def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def fast_products() -> Iterator[None]:
    """Send float32 products to oneDNN, which on AMD processors is twice as fast as PyTorch's default, MKL.

    PyTorch does that only when it may round to bfloat16. oneDNN takes that offer only with AMX, so without AMX
    the products stay float32.
    """
    able, matmul = torch.cpu.get_capabilities(), torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = matmul.fp32_precision
    if able.get("avx512_f") and not able.get("amx_bf16"):
        matmul.fp32_precision = "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = before


@contextmanager
def memory_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise StitchError(
                "Training ran out of memory. Lower batch_size or the network's size."
            ) from error
        raise
