"""A linear layer that acts faster when it is wide."""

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
