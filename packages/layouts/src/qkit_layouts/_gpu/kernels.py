"""The functions of `reference`, on a GPU: chooses among the kernels."""

from typing import Any

import torch
from torch import Tensor

from .._formats import ELEMENTS, HALVES, PLAIN, ceil_div, swizzled_scale_shape, swizzled_value_shape
from .._runtime.experts import as_int32, expert_of_each_row
from .._runtime.nvrtc import aligned
from ..reference.matmul import activate
from .cuda import matmul as cuda_matmul
from .triton import matmul as triton_matmul
from .triton.matmul import matmul_transposed
from .triton.quantize import dequantize, quantize
from .triton.swizzle import swizzle_scales, swizzle_values, unswizzle_scales, unswizzle_values


def matmul(
    x: Tensor,
    data: Tensor,
    scales: Tensor,
    counts: Tensor | None,
    gather: Tensor | None,
    bias: Tensor | None,
    gate_weights: Tensor | None,
    n: int,
    scale_warps: int,
    top_k: int,
    activation: int,
    alpha: float,
    limit: float,
    dtype: torch.dtype,
) -> Tensor:
    rows, experts = (x if gather is None else gather).shape[0], data.shape[0]
    if activation == HALVES and n % 32:  # a gate and its up are not in the same place of their groups
        z = matmul(x, data, scales, counts, gather, bias, None, n, scale_warps, top_k, PLAIN, 1, 1, torch.float32)
        z = activate(z, activation, alpha, limit)
        if gate_weights is not None and counts is not None:
            z *= gate_weights.where(expert_of_each_row(counts, rows) < experts, 0)[:, None]
        return z.to(dtype)
    out = x.new_empty(rows, n if activation == PLAIN else n // 2, dtype=dtype)
    if not out.numel() or not experts:
        return out.zero_()
    x, data, scales = aligned(x), aligned(data), aligned(scales)
    bias, gate_weights = (t if t is None else t.contiguous() for t in (bias, gate_weights))
    rest = as_int32(counts), as_int32(gather), bias, gate_weights, out
    arguments = x, data, scales, rest, n, scale_warps, top_k, activation, alpha, limit
    if tiling := cuda_matmul.tiling_for(x, rows, experts, n):
        cuda_matmul.multiply(tiling, *arguments)
    else:
        triton_matmul.multiply(*arguments)
    return out
