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


def gathered(x: Tensor, gather: Tensor | None) -> Tensor:
    """The rows of x that `gather` names, and zeros where it names none."""
    if gather is None:
        return x
    valid = (gather >= 0) & (gather < len(x))
    return x.index_select(0, gather * valid).masked_fill_(~valid[:, None], 0)


def grouped_matmul_4bit(
    x: Tensor,
    w: Coded,
    offsets: Tensor,
    gather: Tensor | None = None,
    bias: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """`matmul_4bit` of rows offsets[e] up to offsets[e + 1] with expert e of a stack. Other rows are 0."""
    rows, weights = gathered(x, gather).float(), decode(w) if transposed else decode(w).mT
    y = rows.new_zeros(len(rows), weights.shape[2])
    for expert, (begin, end) in enumerate(itertools.pairwise(offsets.tolist())):
        y[begin:end] = rows[begin:end] @ weights[expert] + (0 if bias is None else bias[expert])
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
