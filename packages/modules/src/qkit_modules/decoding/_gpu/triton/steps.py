"""The norm and the gate, for formats whose own kernels do not fold them in."""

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


@triton.jit
def gate_kernel(x, out, N: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr, PDL: tl.constexpr):
    row = (tl.program_id(0) // tl.cdiv(N, BLOCK)).to(tl.int64)
    i = tl.program_id(0) % tl.cdiv(N, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    wait_for_earlier_kernels(PDL)
    gate = tl.load(x + 2 * N * row + i, mask=i < N).to(tl.float32)
    up = tl.load(x + 2 * N * row + N + i, mask=i < N).to(tl.float32)
    inner = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if GELU else gate  # tanh, as a sigmoid
    tl.store(out + N * row + i, gate * tl.sigmoid(inner) * up, mask=i < N)


def add_norm(x: Tensor, residual: Tensor | None, alpha: float, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x, n = x.contiguous(), x.shape[-1]
    out, total, block = torch.empty_like(x), x if residual is None else torch.empty_like(x), power_of_two(n)
    tensors = x, None if residual is None else residual.contiguous(), weight.contiguous(), out, total
    warps = min(max(block // 512, 1), 16)
    launch(norm_kernel, x.numel() // n, *tensors, alpha, eps, n, block, num_warps=warps, num_stages=1)
    return out, total


def gate(x: Tensor, gelu: bool = False) -> Tensor:
    out = x.new_empty(*x.shape[:-1], n := x.shape[-1] // 2)
    launch(gate_kernel, out.numel() // n * -(-n // 1024), x.contiguous(), out, n, 1024, gelu, num_stages=1)
    return out
