"""The machine's fastest matrix products, and how many of them an update needs."""

import math
import time
from functools import cache

import torch
from speed_jobs import EPISODE, after_each_update, our_policy
from torch.utils.flop_counter import FlopCounterMode

SIDES = {"cpu": (256, 512, 1024, 2048), "cuda": (4096, 8192)}
ROUNDS = 5
FEW = 4  # rows of a batch to count on: products grow in proportion to them
ROUND_FLOPS = {"cpu": 4e9, "cuda": 4e12}


@cache
def peak(precision, device):
    """FLOP/s of the fastest round, over several square sizes and, on a CPU, over MKL and oneDNN."""
    products, finish = [torch.mm], torch.cuda.synchronize if device == "cuda" else lambda: None
    if device == "cpu" and torch.backends.mkldnn.is_available():
        products.append(lambda a, b: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], ""))
    rates = []
    for side in SIDES[device]:
        pair = torch.randn(2, side, side, device=device).to(getattr(torch, precision)).unbind()
        repeats = math.ceil(ROUND_FLOPS[device] / (2 * side**3))
        for product in products * ROUNDS:
            finish()
            began = time.perf_counter()
            for _ in range(repeats):
                product(*pair)
            finish()
            rates.append(repeats * 2 * side**3 / (time.perf_counter() - began))
    return max(rates)


def _product(inputs, *_, out_shape, **__):
    return 2 * math.prod(out_shape) * inputs[-1]


def _with_bias(bias, *others, **named):
    return _product(*others, **named)


def update_flops(algo, log, settings):
    """The mean of two updates, since some phases run in every other one."""
    aten, totals = torch.ops.aten, []
    uncounted = {  # by PyTorch's own table
        torch.ops.mkldnn._linear_pointwise: _product,
        **dict.fromkeys([aten.addmm_, aten.baddbmm_, aten._addmm_activation], _with_bias),
    }
    counter = FlopCounterMode(display=False, custom_mapping=uncounted)
    with counter, after_each_update(lambda done: totals.append(counter.get_total_flops())):
        our_policy(algo, log | {"rows": 2 * EPISODE}, settings | {"batch_size": FEW}, count=3)
    return (totals[-1] - totals[-3]) / 2 * settings["batch_size"] / FEW
