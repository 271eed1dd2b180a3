"""The exact int8 product, and LLM.int8: one scale a row, with outlier columns kept in floating point."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ._checks import FLOATS, check_tensor, deliver
from ._ops import OPS
from ._runtime.checks import check_choice

MAX_DEPTH = 2**17 - 1  # more products of -128 by -128 would overflow int32


def _rows(A: Tensor) -> Tensor:
    if A.dim() == 0:
        raise ValueError("A must have at least one dimension, got a scalar")
    return A.flatten(0, -2) if A.dim() > 1 else A[None]


def _check_threshold(threshold: float) -> None:
    if not threshold >= 0:
        raise ValueError(f"threshold must be 0 or more, got {threshold!r}")


def _check_weight(a: Tensor, b: Tensor) -> None:
    check_tensor("B", b, (torch.int8,), a.device)
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[1]:
        raise ValueError(f"B must have shape [out_features, {a.shape[-1]}], to match A, got {list(b.shape)}")
    if b.shape[1] > MAX_DEPTH:
        raise ValueError(f"B must have at most {MAX_DEPTH} columns for int32 sums to be exact, got {b.shape[1]}")


def _empty_sums(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[0], dtype=torch.int32)


def _run_matmul(kernels: ModuleType, a: Tensor, b: Tensor) -> Tensor:
    check_tensor("A", a, (torch.int8,))
    _check_weight(a, b)
    return kernels.int8_matmul(a.contiguous(), b.contiguous()) if a.numel() and b.numel() else _empty_sums(a, b).zero_()


matmul = OPS.define("int8_matmul", "(Tensor a, Tensor b) -> Tensor", _empty_sums, run=_run_matmul)


def _zero_codes(x: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    scales, outliers = x.new_zeros(x.shape[0], dtype=torch.float32), x.new_zeros(x.shape[1], dtype=torch.bool)
    return x.new_zeros(x.shape, dtype=torch.int8), scales, outliers


def _run_quantize(kernels: ModuleType, x: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, row scales, and a mask of the outlier columns."""
    check_tensor("A", x, FLOATS)
    check_choice("the number of A's dimensions", x.dim(), (2,))
    return kernels.int8_quantize(x.contiguous(), threshold) if x.numel() else _zero_codes(x, threshold)


quantize = OPS.define(
    "int8_quantize", "(Tensor x, float threshold) -> (Tensor, Tensor, Tensor)", _zero_codes, run=_run_quantize
)


def _empty_output(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _run_linear(
    kernels: ModuleType, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, threshold: float
) -> Tensor:
    check_tensor("A", x, FLOATS)
    _check_weight(x, weight)
    check_tensor("stats", scales, (torch.float32,), x.device, shape=weight.shape[:1])
    if bias is not None:
        check_tensor("bias", bias, FLOATS, x.device, shape=weight.shape[:1])
        bias = bias.contiguous()
    if x.numel() == 0 or weight.numel() == 0:
        return _empty_output(x, weight).zero_().add_(0 if bias is None else bias)
    return kernels.int8_linear(x.contiguous(), weight.contiguous(), scales.contiguous(), bias, threshold)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_x = grad @ int8_vectorwise_dequant(*ctx.saved_tensors).to(grad.dtype) if ctx.needs_input_grad[0] else None
    return grad_x, None, None, grad.sum(0) if ctx.needs_input_grad[3] else None, None


linear = OPS.define(
    "int8_linear",
    "(Tensor x, Tensor weight, Tensor scales, Tensor? bias, float threshold) -> Tensor",
    _empty_output,
    _backward,
    _keep,
    run=_run_linear,
)


def int8_linear_matmul(A: Tensor, B: Tensor, out: Tensor | None = None, dtype: torch.dtype = torch.int32) -> Tensor:
    """A Bᵀ in int32, exactly, for int8 A [..., K] and B [N, K]."""
    check_tensor("A", A, (torch.int8,))
    check_tensor("B", B, (torch.int8,))
    check_choice("dtype", dtype, (torch.int32,))
    sums = matmul(_rows(A), B)
    return deliver(("out", out, sums.view(*A.shape[:-1], sums.shape[1])))[0]


def int8_vectorwise_quant(A: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
    """int8 codes in A's shape, the scale of each row, and the columns that hold a magnitude of `threshold` or more.

    Those columns get code 0, and their outliers do not count towards a scale. Listing them synchronises with a GPU,
    which `int8_linear` does not. With `threshold=0` there is no list.
    """
    check_tensor("A", A, FLOATS)
    _check_threshold(threshold)
    codes, scales, outliers = quantize(_rows(A.detach()), threshold)
    return codes.view(A.shape), scales, outliers.nonzero()[:, 0] if threshold else None


def int8_vectorwise_dequant(A: Tensor, stats: Tensor) -> Tensor:
    """The float32 values of int8 codes, given the scale of each row."""
    check_tensor("A", A, (torch.int8,))
    check_tensor("stats", stats, FLOATS, A.device, count=_rows(A).shape[0])
    scales = stats.float().reshape(*A.shape[:-1], 1)
    return A * scales / scales.new_full((), 127)  # a GPU would turn division by a plain number into a product


def int8_mm_dequant(
    A: Tensor, row_stats: Tensor, col_stats: Tensor, out: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """The float16 values of a result of `int8_linear_matmul`, given the scales of its two operands."""
    check_tensor("A", A, (torch.int32,))
    rows, columns = _rows(A).shape
    check_tensor("row_stats", row_stats, (torch.float32,), A.device, count=rows)
    check_tensor("col_stats", col_stats, (torch.float32,), A.device, count=columns)
    y = A * row_stats.reshape(*A.shape[:-1], 1) * (col_stats.flatten() / 127**2)
    if bias is not None:
        check_tensor("bias", bias, FLOATS, A.device, shape=(columns,))
        y = y + bias
    return deliver(("out", out, y.half()))[0]


def int8_double_quant(
    A: Tensor,
    col_stats: Tensor | None = None,
    row_stats: Tensor | None = None,
    out_col: Tensor | None = None,
    out_row: Tensor | None = None,
    threshold: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """Codes by row and by column, scales of rows and of columns, and the outlier columns.

    By row it is `int8_vectorwise_quant`. By column only the outliers themselves get code 0.
    """
    by_row, row_scales, outliers = int8_vectorwise_quant(A, threshold)
    x = _rows(A.detach())
    by_column, column_scales, _ = quantize(
        (x.masked_fill(x.float().abs() >= threshold, 0) if threshold else x).t(), 0.0
    )
    by_row, by_column, row_scales, column_scales = deliver(
        ("out_row", out_row, by_row),
        ("out_col", out_col, by_column.t().contiguous().view(A.shape)),
        ("row_stats", row_stats, row_scales),
        ("col_stats", col_stats, column_scales),
    )
    return by_row, by_column, row_scales, column_scales, outliers


def int8_linear(A: Tensor, B: Tensor, stats: Tensor, bias: Tensor | None = None, *, threshold: float = 0.0) -> Tensor:
    """LLM.int8's A Wᵀ + bias in A's dtype, where B and `stats` are `int8_vectorwise_quant` of W [out, in].

    A is rounded to float16 and quantized by row. Its outlier columns meet the decoded W instead; they are kept as a
    mask, so shapes are fixed and nothing synchronises. Gradients reach A, through the decoded W, and bias.
    """
    check_tensor("A", A, FLOATS)
    check_tensor("B", B, (torch.int8,))
    check_tensor("stats", stats, (torch.float32,))
    _check_threshold(threshold)
    y = linear(_rows(A), B, stats.detach(), bias, threshold)
    return y.view(*A.shape[:-1], y.shape[1])
