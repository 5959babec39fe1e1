"""Choosing a device, with cards that are only pretended."""

import pytest
import torch

from stitchrl import StitchError
from stitchrl.device import choose_device, fast_products


@pytest.mark.skipif(torch.cuda.is_available(), reason="this PyTorch can use its cards")
def test_a_card_that_is_counted_but_cannot_be_used(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert choose_device("auto") == choose_device("auto", gpu=0) == torch.device("cpu")
    assert "Using the CPU" in capsys.readouterr().err
    for name in ("cuda", "cuda:0"):
        with pytest.raises(StitchError, match=r"cannot use the GPU.*--device cpu"):
            choose_device(name)
    with pytest.raises(StitchError, match="no device 'cuda:1'"):
        choose_device("cuda", gpu=1)


@pytest.mark.parametrize("chosen", ["highest", "high"])
def test_pytorchs_precision_can_be_read_inside_fast_products(chosen, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True})
    torch.set_float32_matmul_precision(chosen)
    try:
        with fast_products(), fast_products():
            inside = torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.allow_tf32
        assert inside[0] == ("medium" if chosen == "highest" and not torch.cuda.is_initialized() else chosen)
        assert torch.get_float32_matmul_precision() == chosen
        assert torch.backends.cuda.matmul.allow_tf32 == (chosen == "high")
    finally:
        torch.set_float32_matmul_precision("highest")
