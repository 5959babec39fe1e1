"""Where networks run, and with what random state."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from stitchrl.console import stderr
from stitchrl.errors import StitchError, check_at_least


def choose_device(name: str, gpu: int | None = None) -> torch.device:
    """`gpu` is the card that "auto" and "cuda" stand for, if not PyTorch's current one."""
    if (name := str(name)) == "cpu":
        return torch.device(name)
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name == "auto" and not gpus:
        return torch.device("cpu")
    card = name if name not in ("auto", "cuda") else "cuda" if gpu is None else f"cuda:{gpu}"
    if card not in (known := ["cuda", *gpus] if gpus else []):
        raise StitchError(
            f"There is no device {card!r} here. Choose from: {', '.join(['auto', 'cpu', *known])}."
        )
    if not (fault := _fault(card)):
        return torch.device(card)
    if name != "auto":
        raise StitchError(
            f"This PyTorch cannot use the GPU: {fault} Install one that can, or pass --device cpu."
        )
    stderr.print(f"Note: Using the CPU, because this PyTorch cannot use the GPU: {fault}")
    return torch.device("cpu")


def _fault(card: str) -> str | None:
    """PyTorch also counts cards whose driver is too old, or that it has no kernels for. Only a trial tells."""
    try:
        torch.ones(1, device=card).add(1).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return str(error).strip().partition("\n")[0].rstrip(".") + "."
    return None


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
    the products stay float32. The offer holds for GPUs too, so it is not made once one is in use, nor over a
    precision that the caller has chosen.
    """
    backends = torch.backends.mkldnn.matmul, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    before, able = [backend.fp32_precision for backend in backends], torch.cpu.get_capabilities()
    exact = able.get("avx512_f") and not able.get("amx_bf16")
    if not exact or torch.cuda.is_initialized() or not set(before) <= {"none", "ieee"}:
        yield
        return
    torch.set_float32_matmul_precision("medium")  # with oneDNN's flag alone, this function's getter raises
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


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
