"""Products with 4-bit weights, for any shape and dtype."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._coded import Coded
from ..._runtime.triton_launch import power_of_two
from ..cuda.few_rows import count_tiles
from .codes import PTX, block_layout, decode_runs, launch, narrow


@triton.jit
def _find_tile(counts, experts, rows, tile, TILE: tl.constexpr, SEGMENTS: tl.constexpr):
    """The expert and the range of rows of a tile. The rows after all experts count as one more."""
    expert = tl.arange(0, SEGMENTS)
    sizes = tl.minimum(tl.maximum(tl.load(counts + expert, expert < experts, rows), 0), rows).to(tl.int64)
    through = tl.cumsum(sizes, 0)
    begin, end = tl.minimum(through - sizes, rows).to(tl.int32), tl.minimum(through, rows).to(tl.int32)
    tiles = (end - begin + TILE - 1) // TILE
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    mine = ((within >= 0) & (within < tiles)).to(tl.int32)
    return tl.sum(mine * expert), tl.sum(mine * (begin + within * TILE)), tl.sum(mine * end)


@triton.jit(do_not_specialize=["rows", "x_rows", "experts", "top_k"])
def matmul_kernel(
    codes, table, absmax, nested_absmax, nested_table, offset, x, bias, counts, gather, y, rows, x_rows, experts, top_k,
    N, K,
    BLOCK: tl.constexpr, NESTED_BLOCK: tl.constexpr, LOW_FIRST: tl.constexpr, RUN: tl.constexpr,
    TRANSPOSED: tl.constexpr, SEGMENTS: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """y = x Wᵀ, or x W if TRANSPOSED, for W [N, K]. RUN divides K. A tile of W is always read as it is stored."""
    width, depth = (K, N) if TRANSPOSED else (N, K)
    TILE_OUT: tl.constexpr = TILE_K if TRANSPOSED else TILE_N
    TILE_IN: tl.constexpr = TILE_N if TRANSPOSED else TILE_K
    DTYPE: tl.constexpr = x.dtype.element_ty
    strips = tl.cdiv(width, TILE_OUT)
    column, tile = tl.program_id(0) % strips * TILE_OUT, tl.program_id(0) // strips
    if counts is None:
        expert, begin, end, real = tl.zeros((), tl.int32), tile * TILE_M, rows, True
    else:
        expert, begin, end = _find_tile(counts, experts, rows, tile, TILE_M, SEGMENTS)
        real = (begin < end) & (expert < experts)
    row, columns = begin + tl.arange(0, TILE_M), column + tl.arange(0, TILE_OUT)
    source = row if gather is None else tl.load(gather + row, row < end, -1)
    wanted = (row < end) & (source >= 0) & (source // top_k < x_rows)
    source //= top_k
    run = tl.arange(0, TILE_N * TILE_K // RUN)
    sums = tl.zeros((TILE_N, TILE_K) if TILE_M == 1 else (TILE_M, TILE_OUT), tl.float32)
    for start in range(0, tl.where(real, depth, 0), TILE_IN):
        n = (start if TRANSPOSED else column) + run // (TILE_K // RUN)
        k = (column if TRANSPOSED else start) + run % (TILE_K // RUN) * RUN
        live = (n < N) & (k < K)
        w = decode_runs(
            codes,
            table,
            absmax,
            nested_absmax,
            nested_table,
            offset,
            (expert.to(tl.int64) * N + n) * K + k,
            live,
            None,
            4,
            BLOCK,
            NESTED_BLOCK,
            LOW_FIRST,
            RUN,
            32,
        )
        w = tl.reshape(tl.where(live[:, None], w, 0.0), TILE_N, TILE_K)
        along = start + tl.arange(0, TILE_IN)
        inputs = tl.load(
            x + source.to(tl.int64)[:, None] * depth + along, wanted[:, None] & (along < depth)[None, :], 0.0
        )
        if TILE_M == 1:
            sums = tl.fma(w, inputs.to(tl.float32), sums)
        elif PTX and tl.float32 != DTYPE:
            sums = tl.dot(inputs, w.to(DTYPE) if TRANSPOSED else w.to(DTYPE).T, sums)
        else:
            sums = tl.dot(inputs.to(tl.float32), w if TRANSPOSED else w.T, sums, input_precision="ieee")
    if TILE_M == 1:
        sums = tl.sum(sums, 1)[None, :]
    if gather is not None:
        sums += tl.where(wanted, 0.0, tl.where(real, float("nan"), 0.0))[:, None]
    if bias is not None:
        sums += tl.load(bias + expert.to(tl.int64) * width + columns, columns < tl.where(real, width, 0), 0.0).to(
            tl.float32
        )
    tl.store(
        y + row.to(tl.int64)[:, None] * width + columns,
        narrow(sums, DTYPE),
        (row < end)[:, None] & (columns < width)[None, :],
    )


TALL_ROWS = 112  # for each expert: with more, Triton's tall tiles are faster


def matmul_tiling(rows: int, matrices: int, run: int, dtype: torch.dtype, transposed: bool) -> tuple[int, ...]:
    """Tile sizes along the rows of x and the rows and columns of W, warps and stages."""
    if rows <= max(matrices, 2) and not transposed:
        return 1, 8, 512 if run == 32 else 128, 4, 1
    if rows > TALL_ROWS * matrices and run == 32 and dtype != torch.float32:
        return (128, 64, 64, 4, 3) if transposed else (128, 128, 64, 8, 3)
    return 16 if rows <= 16 * matrices or dtype == torch.float32 else 64, 64, 64, 4, 1


def multiply(
    x: Tensor, w: Coded, bias: Tensor | None, counts: Tensor | None, gather: Tensor | None, top_k: int, transposed: bool
) -> Tensor:
    (N, K), experts = w.shape[-2:], 0 if counts is None else w.shape[0]
    rows = len(x if gather is None else gather)
    y = x.new_empty(rows, K if transposed else N)
    run = math.gcd(K, 32)
    *tile, warps, stages = matmul_tiling(rows, max(experts, 1), run, x.dtype, transposed)
    programs = -(-y.shape[1] // tile[2 if transposed else 1]) * count_tiles(rows, tile[0], experts)
    tensors, sizes = (*w.tensors, x, bias, counts, gather, y), (rows, len(x), experts, top_k, N, K)
    constants = *block_layout(w), run, transposed, max(power_of_two(experts + 1), 32), *tile
    launch(matmul_kernel, programs, warps, *tensors, *sizes, *constants, stages=stages)
    return y
