"""A router's product for a few rows. Unlike cuBLAS's, it starts while the norm before it still runs."""

import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.triton_launch import launch, power_of_two, wait_for_earlier_kernels


@triton.jit
def logits_kernel(x, weight, bias, out, K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    output, row, i = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    own = tl.load(weight + output.to(tl.int64) * K + i, mask=i < K, other=0.0)  # no step writes a weight
    offset = 0.0 if bias is None else tl.load(bias + output).to(tl.float32)
    wait_for_earlier_kernels(PDL)
    inputs = tl.load(x + row * K + i, mask=i < K, other=0.0).to(own.dtype)
    tl.store(out + row * tl.num_programs(0) + output, tl.sum(own.to(tl.float32) * inputs.to(tl.float32)) + offset)


def logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (outputs, k), rows = weight.shape, x.shape[:-1].numel()
    out = weight.new_empty(*x.shape[:-1], outputs)
    if rows:
        launch(logits_kernel, (outputs, rows), x.contiguous(), weight, bias, out, k, power_of_two(k), num_stages=1)
    return out
