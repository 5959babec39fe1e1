"""All the private PyTorch that we call. Each is faster than its public form, which a test holds it to."""

import torch
from torch import Tensor, nn

WIDE = 256  # below this, oneDNN's overhead outweighs its gain
_ON_X86 = torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()


class Linear(nn.Linear):
    """PyTorch sends float32 products to MKL, which on AMD processors can run at half of oneDNN's speed."""

    def forward(self, input: Tensor) -> Tensor:
        wide = min(self.in_features, self.out_features) >= WIDE
        if wide and _ON_X86 and input.is_cpu and torch.is_inference_mode_enabled():
            return torch.ops.mkldnn._linear_pointwise(input, self.weight, self.bias, "none", [], "")
        return super().forward(input)


def adamw_step(
    weights: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    counts: list[Tensor],
    *,
    lr: Tensor,
    betas: tuple[float, float],
    weight_decay: float,
    shrink: Tensor | None,
) -> None:
    """`torch.optim.AdamW`'s step, on the gradients divided by `shrink`."""
    torch._foreach_add_([*counts], 1)
    torch._fused_adamw_(
        weights,
        gradients,
        means,
        squares,
        [],
        counts,
        lr=lr,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=weight_decay,
        eps=1e-8,
        amsgrad=False,
        maximize=False,
        grad_scale=shrink,
    )


def lerp_all(targets: list[nn.Parameter], sources: list[nn.Parameter], share: float) -> None:
    """`Tensor.lerp_` on each pair."""
    torch._foreach_lerp_([*targets], [*sources], share)
