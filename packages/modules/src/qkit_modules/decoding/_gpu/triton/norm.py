"""The norm, for formats whose own kernels do not fold it in."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.triton_launch import launch, power_of_two, wait_for_earlier_kernels


@triton.jit
def norm_kernel(x, residual, weight, out, total, alpha, eps, N: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    i = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * N + i
    wait_for_earlier_kernels(PDL)
    v = tl.load(x + at, mask=i < N, other=0.0)
    scale = tl.load(weight + i, mask=i < N, other=0.0).to(tl.float32)
    if residual is not None:
        v = (v.to(tl.float32) * alpha + tl.load(residual + at, mask=i < N, other=0.0).to(tl.float32)).to(v.dtype)
        tl.store(total + at, v, mask=i < N)
    wide = v.to(tl.float32)
    tl.store(out + at, wide * tl.rsqrt(tl.sum(wide * wide) / N + eps) * scale, mask=i < N)


def add_norm(x: Tensor, residual: Tensor | None, alpha: float, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x, n = x.contiguous(), x.shape[-1]
    out, total, block = torch.empty_like(x), x if residual is None else torch.empty_like(x), power_of_two(n)
    tensors = x, None if residual is None else residual.contiguous(), weight.contiguous(), out, total
    warps = min(max(block // 512, 1), 16)
    launch(norm_kernel, x.numel() // n, *tensors, alpha, eps, n, block, num_warps=warps, num_stages=1)
    return out, total
