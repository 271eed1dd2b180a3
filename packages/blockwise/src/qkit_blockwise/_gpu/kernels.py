"""The functions of `reference`, on a GPU: chooses among the kernels."""

import functools
import math
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from .._coded import Coded
from .._rules import BLOCK, Batch
from .._runtime import cards
from .._tables import buckets, builtin, ranking
from .cuda import few_rows, many_rows
from .triton.codes import decode, encode
from .triton.int8 import int8_linear, int8_matmul, int8_quantize
from .triton.matmul import TALL_ROWS, multiply
from .triton.step import step, step_squares

# Up to these rows of x, `few_rows` is faster than `many_rows`, and each of those than decoding all of W for cuBLAS.
FEW_ROWS, FUSED_ROWS, RING_ROWS = 32, 96, 1024
RING_ROWS_BY_MMA = 256  # reckoned from an A100's rates, since no card without wgmma was at hand
FEW_FOR_AN_EXPERT = 12
# With this many rows, a weight of more elements than this is decoded in halves, each of which still fills the GPU.
_MANY_ROWS, _LARGE = 1024, 1 << 26


def _in_halves(x: Tensor, w: Coded, bias: Tensor | None) -> Tensor:
    y, height = x.new_empty(len(x), w.shape[0]), w.shape[0] // 2
    for i, out in enumerate(y.chunk(2, 1)):
        half = w._replace(codes=w.codes.view(2, -1)[i], absmax=w.absmax.view(2, -1)[i], shape=(height, w.shape[1]))
        if bias is None:
            torch.mm(x, decode(half, x.dtype).T, out=out)
        else:
            torch.addmm(bias.view(2, -1)[i], x, decode(half, x.dtype).T, out=out)
    return y


def _unnested(w: Coded) -> Coded:
    if w.offset is None or w.nested_table is None or w.nested_absmax is None:
        return w
    scales = Coded(w.absmax, w.nested_table, w.nested_absmax, None, None, None, w.absmax.shape, w.nested_blocksize)
    return Coded(w.codes, w.table, decode(scales, torch.float32).add_(w.offset), None, None, None, *w[6:])


def matmul_4bit(x: Tensor, w: Coded, bias: Tensor | None, transposed: bool) -> Tensor:
    is_many = FEW_ROWS < x.shape[0] <= (RING_ROWS if cards.card_of(x.device).is_hopper else RING_ROWS_BY_MMA)
    if not transposed and is_many and (tiling := many_rows.tiling_for(x, w, len(x), 1)):
        return many_rows.matmul(tiling, x, _unnested(w), bias, None, None, 1)
    if not transposed and x.shape[0] <= FUSED_ROWS and few_rows.takes(x, w):
        return few_rows.matmul(x, w, bias, None, None, 1)
    if not transposed and x.shape[0] <= 2:
        return multiply(x, w, bias, None, None, 1, False)
    halves_are_whole = w.offset is None and w.shape[0] % 16 == 0 and w.size % (8 * w.blocksize) == 0
    if not transposed and x.shape[0] >= _MANY_ROWS and w.size > _LARGE and halves_are_whole:
        return _in_halves(x, w, bias)
    weight = decode(w, x.dtype)
    return x.mm(weight) if transposed and bias is None else F.linear(x, weight.T if transposed else weight, bias)


def grouped_matmul_4bit(
    x: Tensor, w: Coded, counts: Tensor, gather: Tensor | None, top_k: int, bias: Tensor | None, transposed: bool
) -> Tensor:
    rows, experts = len(x if gather is None else gather), len(counts)
    if not transposed and rows > FEW_FOR_AN_EXPERT * experts and (tiling := many_rows.tiling_for(x, w, rows, experts)):
        return many_rows.matmul(tiling, x, _unnested(w), bias, counts, gather, top_k)
    if not transposed and rows <= TALL_ROWS * experts and few_rows.takes(x, w):
        return few_rows.matmul(x, w, bias, counts, gather, top_k)
    return multiply(x, w, bias, counts, gather, top_k, transposed)
