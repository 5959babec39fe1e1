"""The CPU's fast paths against plain ones."""

import pytest
import torch

from stitchrl.device import fast_products
from stitchrl.nets import kernels
from stitchrl.nets.dropout import Dropout


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("share", [1e-7, 0.1, 0.5, 0.9])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(share, dtype):
    torch.manual_seed(0)
    ones = torch.ones(1001, 399, dtype=dtype, requires_grad=True)
    output = Dropout(share)(ones)
    dropped = (output == 0).flatten()
    assert dropped.float().mean() == pytest.approx(share, abs=0.003)
    assert (dropped[1:] & dropped[:-1]).float().mean() == pytest.approx(share**2, abs=0.003)
    assert output.max().item() == pytest.approx(1 / (1 - share), rel=0.005)
    assert torch.autograd.grad(output.sum(), ones)[0].equal(output)
    assert Dropout(share).eval()(ones) is ones


def test_fast_products_keep_float32s_precision_and_the_callers_setting():
    torch.manual_seed(0)
    left, right, before = (
        torch.randn(2, 256, 256),
        torch.randn(2, 256, 256),
        torch.backends.mkldnn.matmul.fp32_precision,
    )
    with fast_products():
        products = left @ right, left[0] @ right[0]
    exact = (left.double() @ right.double()).float()
    torch.testing.assert_close(products, (exact, exact[0]), rtol=0, atol=1e-3)  # bfloat16 would be off by 0.1
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def test_the_private_kernels_equal_their_public_forms():
    torch.manual_seed(0)
    layer, inputs = kernels.Linear(kernels.WIDE, kernels.WIDE), torch.randn(3, kernels.WIDE)
    with torch.inference_mode():
        torch.testing.assert_close(
            layer(inputs), torch.nn.functional.linear(inputs, layer.weight, layer.bias)
        )

    ours, options = torch.randn(5), dict(betas=(0.8, 0.9), weight_decay=0.3)
    theirs, state = ours.clone(), ([torch.zeros(5)], [torch.zeros(5)], [torch.zeros(())])
    optimiser = torch.optim.AdamW([theirs], lr=0.1, **options)
    for shrink in 1.0, 2.0, 8.0:
        gradient = torch.randn(5)
        theirs.grad = gradient / shrink
        optimiser.step()
        kernels.adamw_step(
            [ours], [gradient], *state, lr=torch.tensor(0.1), shrink=torch.tensor(shrink), **options
        )
    torch.testing.assert_close(ours, theirs)

    kernels.lerp_all([ours], [gradient], 0.25)
    torch.testing.assert_close(ours, theirs.lerp(gradient, 0.25))
