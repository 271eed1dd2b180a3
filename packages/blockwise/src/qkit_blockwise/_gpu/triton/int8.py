"""The int8 product, and LLM.int8's steps before and after it."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime import cards
from ..._runtime._compat import int_mm
from .codes import INFINITY, ROUNDER, bits_of, launch, magnitude, narrow


@triton.jit(do_not_specialize=["M"])
def int8_matmul_kernel(a, b, out, M, N, K, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):
    # Bands of eight tiles of rows are taken column by column, so that the tiles in flight share their operands in L2.
    across = tl.cdiv(N, TILE_N)
    band, within = tl.program_id(0) // (8 * across) * 8, tl.program_id(0) % (8 * across)
    height = tl.minimum(tl.cdiv(M, TILE_M) - band, 8)
    rows = ((band + within % height) * TILE_M + tl.arange(0, TILE_M)).to(tl.int64)[:, None]
    columns = (within // height * TILE_N + tl.arange(0, TILE_N)).to(tl.int64)[None, :]
    k = tl.arange(0, TILE_K)
    left, right = a + rows * K + k[None, :], b + columns * K + k[:, None]
    sums = tl.zeros((TILE_M, TILE_N), tl.int32)
    for start in range(0, K, TILE_K):
        live = k < K - start
        x, w = (
            tl.load(left + start, (rows < M) & live[None, :], 0),
            tl.load(right + start, (columns < N) & live[:, None], 0),
        )
        sums = tl.dot(x, w, sums, out_dtype=tl.int32)
    tl.store(out + rows * N + columns, sums, (rows < M) & (columns < N))


@triton.jit
def _load(pointers, live, HALVE: tl.constexpr):
    x = tl.load(pointers, live, 0.0).to(tl.float32)
    return x.to(tl.float16).to(tl.float32) if HALVE else x


@triton.jit
def int8_rows_kernel(x, codes, scales, outliers, K, threshold, HALVE: tl.constexpr, WIDTH: tl.constexpr):
    """One row. Writes its scale, unless there are both `codes` and `outliers`; and its codes, if there are `codes`.

    Without `codes` it marks outliers instead. HALVE rounds x to float16 first.
    """
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    if codes is None or outliers is None:
        tops = tl.zeros((WIDTH,), tl.int32)
        for start in range(0, K, WIDTH):
            values = _load(x + row * K + start + at, start + at < K, HALVE)
            if outliers is not None:
                large = (tl.abs(values) >= threshold) & (start + at < K)
                tl.store(outliers + start + at, 1, large)
                values = tl.where(large, 0.0, values)
            tops = tl.maximum(tops, magnitude(values))
        scale = tl.max(tops).to(tl.float32, bitcast=True)
        tl.store(scales + row, scale)
    else:
        scale = tl.load(scales + row)
    if codes is not None:
        factor = tl.div_rn(tl.full((), 1, tl.float32), scale) * 127
        for start in range(0, K, WIDTH):
            live = start + at < K
            values = _load(x + row * K + start + at, live, HALVE)
            scaled = values * factor
            if bits_of(factor) == INFINITY:
                scaled = tl.div_rn(values, tl.zeros_like(values) + scale) * 127
            code = tl.where((bits_of(scale) > 0) & (bits_of(scale) < INFINITY), bits_of(scaled + ROUNDER), 0)
            if outliers is not None:
                code = tl.where(tl.load(outliers + start + at, live, 0) != 0, 0, code)
            tl.store(codes + row * K + start + at, code.to(tl.int8), live)


@triton.jit
def int8_list_kernel(outliers, listed, K, WIDTH: tl.constexpr):
    """Writes the count of outlier columns, and then the columns."""
    count = 0
    for start in range(0, K, WIDTH):
        at = start + tl.arange(0, WIDTH)
        marks = tl.load(outliers + at, at < K, 0).to(tl.int32)
        tl.store(listed + count + tl.cumsum(marks, 0), at, marks != 0)
        count += tl.sum(marks)
    tl.store(listed, count)


@triton.jit(do_not_specialize=["M"])
def int8_finish_kernel(
    sums, x, weight, row_scales, scales, bias, listed, y, M, N, K, TILE_M: tl.constexpr, TILE_N: tl.constexpr
):
    across = tl.cdiv(N, TILE_N)
    rows = (tl.program_id(0) // across * TILE_M + tl.arange(0, TILE_M)).to(tl.int64)[:, None]
    columns = (tl.program_id(0) % across * TILE_N + tl.arange(0, TILE_N)).to(tl.int64)[None, :]
    at, live = rows * N + columns, (rows < M) & (columns < N)
    total = tl.load(sums + at, live, 0).to(tl.float32) * (tl.load(row_scales + rows, rows < M, 0.0) / 127)
    if listed is not None:
        for i in range(tl.load(listed)):
            k = tl.load(listed + 1 + i)
            total += _load(x + rows * K + k, rows < M, True) * tl.load(weight + columns * K + k, columns < N, 0).to(
                tl.float32
            )
    total *= tl.load(scales + columns, columns < N, 0.0) / 127
    if bias is not None:
        total += tl.load(bias + columns, columns < N, 0.0).to(tl.float32)
    tl.store(y + at, narrow(total, y.dtype.element_ty), live)


_HOPPER_INT8 = {
    64: (64, 64, 256, 4, 4),
    128: (128, 64, 256, 4, 4),
    256: (64, 128, 128, 4, 4),
    math.inf: (128, 128, 128, 4, 3),
}


def int8_tiling(M: int, N: int, K: int, card: cards.Card) -> tuple[int, int, int, int, int] | None:
    """Tile sizes along M, N and K, warps and stages; or None where cuBLAS takes the sizes and may be the faster."""
    if M <= 16:
        return 16, 32, 256, 4, 4
    tiling = next(tiling for most, tiling in _HOPPER_INT8.items() if most >= M)
    if (
        card.is_hopper and K % 16 == 0 and -(-M // tiling[0]) * -(-N // tiling[1]) >= card.processors - 20
    ):  # enough programs to fill it
        return tiling
    return None if N % 16 == K % 16 == 0 else (64, 64, 64, 4, 3)


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    (M, K), N = a.shape, len(b)
    if (tiling := int8_tiling(M, N, K, cards.card_of(a.device))) is None:
        a, b = (operand.clone() if operand.data_ptr() % 16 else operand for operand in (a, b))
        return int_mm(a, b.T)
    out, (*tile, warps, stages) = a.new_empty(M, N, dtype=torch.int32), tiling
    programs = -(-M // tile[0]) * -(-N // tile[1])
    launch(int8_matmul_kernel, programs, warps, a, b, out, M, N, K, *tile, stages=stages)
    return out


def int8_quantize(x: Tensor, threshold: float, halve: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    M, K = x.shape
    codes, scales = x.new_empty(M, K, dtype=torch.int8), x.new_empty(M, dtype=torch.float32)
    outliers = x.new_zeros(K, dtype=torch.uint8)
    for wanted, marks in ((None, outliers), (codes, outliers)) if threshold else ((codes, None),):
        launch(int8_rows_kernel, M, 8, x, wanted, scales, marks, K, float(threshold), halve, 4096)
    return codes, scales, outliers.view(torch.bool)


def int8_linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, threshold: float) -> Tensor:
    (M, K), N = x.shape, len(weight)
    codes, row_scales, outliers = int8_quantize(x, threshold, halve=True)
    y, listed = x.new_empty(M, N), x.new_empty(K + 1, dtype=torch.int32) if threshold else None
    if listed is not None:
        launch(int8_list_kernel, 1, 16, outliers.view(torch.uint8), listed, K, 4096)
    tensors = int8_matmul(codes, weight), x, weight, row_scales, scales, bias, listed, y
    height = 8 if M <= 8 else 64
    launch(int8_finish_kernel, -(-M // height) * -(-N // 64), 4, *tensors, M, N, K, height, 64)
    return y
