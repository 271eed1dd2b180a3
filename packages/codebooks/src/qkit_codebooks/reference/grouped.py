"""Stacked experts, each on its own run of rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..spec import MatrixSpec
from .layer import decode_matrix, trellis_linear, trellis_matmul


def each_expert(
    run: Callable[[Tensor, int], Tensor], x: Tensor, counts: Tensor, gather: Tensor | None, top_k: int, width: int
) -> Tensor:
    """`run(its rows of x, expert)` for every expert that has rows, and zeros after the last."""
    y, end = x.new_zeros(len(x if gather is None else gather), width), 0
    tokens = None if gather is None else gather.long() // top_k
    for expert, count in enumerate(counts.tolist()):
        if count:
            rows, end = slice(end, end + count), end + count
            y[rows] = run(x[rows] if tokens is None else x.index_select(0, tokens[rows]), expert)
    return y


def grouped_trellis_matmul(
    x: Tensor,
    trellis: Tensor,
    tlut: Tensor | None,
    counts: Tensor,
    spec: MatrixSpec,
    gather: Tensor | None = None,
    top_k: int = 1,
) -> Tensor:
    """`trellis_matmul` of each row with the matrix of its expert."""

    def run(rows: Tensor, e: int) -> Tensor:
        return trellis_matmul(rows, trellis[e], tlut, spec)

    return each_expert(run, x, counts, gather, top_k, spec.out_features)


def grouped_transposed_matmul(
    y: Tensor, trellis: Tensor, tlut: Tensor | None, counts: Tensor, spec: MatrixSpec
) -> Tensor:
    """y D for each row of y [rows, out_features] and the matrix of its expert: the gradient of the product."""
    wide = torch.promote_types(y.dtype, torch.float32)

    def run(rows: Tensor, e: int) -> Tensor:
        return (rows.to(wide) @ decode_matrix(trellis[e], tlut, spec).to(wide)).to(y.dtype)

    return each_expert(run, y, counts, None, 1, spec.in_features)


def grouped_trellis_linear(
    x: Tensor,
    trellis: Tensor,
    tlut: Tensor | None,
    SU: Tensor,
    SV: Tensor,
    bias: Tensor | None,
    counts: Tensor,
    spec: MatrixSpec,
    gather: Tensor | None = None,
    top_k: int = 1,
) -> Tensor:
    """`trellis_linear` of each row with the tensors of its expert."""

    def run(rows: Tensor, e: int) -> Tensor:
        return trellis_linear(rows, trellis[e], tlut, SU[e], SV[e], None if bias is None else bias[e], spec)

    return each_expert(run, x, counts, gather, top_k, spec.out_features)
