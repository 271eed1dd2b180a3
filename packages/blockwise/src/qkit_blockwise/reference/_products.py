"""Products with 4-bit and int8 weights."""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._coded import Coded
from ._codes import decode


def matmul_4bit(x: Tensor, w: Coded, bias: Tensor | None = None, transposed: bool = False) -> Tensor:
    """x Wᵀ + bias, or x W + bias if `transposed`: in float32, rounded once."""
    weight = decode(w)
    return F.linear(x.float(), weight.T if transposed else weight, None if bias is None else bias.float()).to(x.dtype)


def grouped_matmul_4bit(
    x: Tensor,
    w: Coded,
    counts: Tensor,
    gather: Tensor | None = None,
    top_k: int = 1,
    bias: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """`matmul_4bit` of each expert of a stack with its `counts` rows of x[gather // top_k]. Rows after those are 0."""
    weights = decode(w) if transposed else decode(w).mT
    y = weights.new_zeros(len(x if gather is None else gather), weights.shape[2])
    for expert, (begin, end) in enumerate(itertools.pairwise([0, *counts.cumsum(0).tolist()])):
        rows = x[begin:end] if gather is None else x[gather[begin:end] // top_k]
        y[begin:end] = rows.float() @ weights[expert] + (0 if bias is None else bias[expert])
    return y.to(x.dtype)


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    """a bᵀ in int32. float32 is exact for 1024 products at a time, even where a GPU rounds its operands to 10 bits."""
    sums = a.new_zeros(len(a), len(b), dtype=torch.int32)
    for left, right in zip(a.split(1024, 1), b.split(1024, 1), strict=True):
        sums += (left.float() @ right.float().T).int()
    return sums


def int8_quantize(x: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
    """The codes of a matrix, each row's scale, and a mask of the columns that hold an outlier."""
    x = x.float()
    outliers = (x.abs() >= threshold) & (threshold > 0)
    scales, columns = x.abs().masked_fill(outliers, 0).amax(1, keepdim=True), outliers.any(0)
    factor = (1 / scales) * 127
    codes = torch.where(factor.isinf(), x / scales * 127, x * factor).round()
    return torch.where((scales > 0) & scales.isfinite() & ~columns, codes, 0).to(torch.int8), scales[:, 0], columns


def int8_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    threshold: float = 0.0,
    matmul: Callable[[Tensor, Tensor], Tensor] = int8_matmul,
) -> Tensor:
    """LLM.int8's x Wᵀ + bias, with `matmul` for the exact product."""
    halves = x.half().float()
    codes, row_scales, outliers = int8_quantize(halves, threshold)
    y = matmul(codes, weight) * (row_scales[:, None] / 127)
    if threshold:
        columns = outliers.nonzero()[:, 0]
        y += halves[:, columns] @ weight[:, columns].float().T
    return (y * (scales / 127) + (0 if bias is None else bias)).to(x.dtype)
