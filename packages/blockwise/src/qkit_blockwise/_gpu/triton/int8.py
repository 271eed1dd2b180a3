# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""The int8 product, and LLM.int8's steps before and after it."""

import triton
import triton.language as tl

from .codes import INFINITY, ROUNDER, bits_of, magnitude, narrow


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
