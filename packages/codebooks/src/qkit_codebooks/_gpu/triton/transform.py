"""The transform on tensor cores, with the scales and bias of a layer fused in.

A vector of n values is a matrix X of height A and width B, and M_n x is (left · X · right) / sqrt(n), where `right`
is Sylvester's matrix of order B and `left` is the rest of the Kronecker product. Both products take float16 operands
and sum in float32. X is first scaled by a power of two that suits float16, so any finite input works. For float32
results each operand is split into a high and a low half.
"""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime import cards
from ..._runtime.triton_launch import launch, wait_for_earlier_kernels
from ...factors import LARGEST_DENSE, factor_order, left_factor, sylvester_matrix
from .. import outside_graph_pools

# The best of ten settings on an H200. Up to _FEW_ROWS rows, 16 rows of `left` per program spread one row's work.
_WIDTH, _TILE, _WARPS, _PROGRAMS_PER_PROCESSOR, _FEW_ROWS = 128, 64, 4, 4, 32


@triton.jit
def _unit(peak):
    """The power of two that brings `peak` into [16, 32): sums of 1024 such values still fit float16."""
    exponent = tl.minimum(tl.maximum(peak.to(tl.int32, bitcast=True) >> 23, 12), 254)
    return ((258 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _load(x, pre, start, A: tl.constexpr, B: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr):
    a, b = start + tl.arange(0, DEPTH)[:, None], tl.arange(0, WIDTH)[None, :]
    tile = tl.load(x + a * B + b, mask=(a < A) & (b < B), other=0.0).to(tl.float32)
    if pre is not None:
        tile *= tl.load(pre + a * B + b, mask=(a < A) & (b < B), other=0.0).to(tl.float32)
    return tile


@triton.jit
def _left_product(high, low, tile, EXACT: tl.constexpr):
    peak = tl.max(tl.abs(tile))
    unit = _unit(peak)
    tile *= unit
    half = tile.to(tl.float16)
    product = tl.dot(high, half)
    if EXACT:
        product += tl.dot(low, half, tl.dot(high, (tile - half.to(tl.float32)).to(tl.float16)))
    return product, unit


@triton.jit(do_not_specialize=["rows"])
def transform_kernel(
    x, pre, post, bias, row_scale, out, left, right, rows, out_stride, experts, tokens,
    A: tl.constexpr, B: tl.constexpr, SHARDS: tl.constexpr, NORM: tl.constexpr, PITCH: tl.constexpr,
    HEIGHT: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr,
    EXACT: tl.constexpr, NORMALISE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    N: tl.constexpr = A * B
    a, b = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    shard = tl.program_id(2) * N
    left += a * PITCH + tl.arange(0, DEPTH)[None, :]
    first_high, first_low = tl.load(left), tl.load(left + PITCH * PITCH)
    sylvester = tl.load(right + tl.arange(0, WIDTH)[:, None] * WIDTH + b)
    wait_for_earlier_kernels(PDL)

    for index in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        whole = x + row * (N * SHARDS)
        whole_pre, own_pre, whole_post, whole_bias = pre, pre, post, bias
        if tokens is not None:
            token = tl.load(tokens + row)
            whole = x + tl.maximum(token, 0).to(tl.int64) * (N * SHARDS)
        if experts is not None:
            expert = tl.load(experts + row)
            stacked = tl.maximum(expert, 0).to(tl.int64) * (N * SHARDS)
            if pre is not None:
                whole_pre = pre + stacked
            if post is not None:
                whole_post = post + stacked
            if bias is not None:
                whole_bias = bias + stacked
        if pre is not None:
            own_pre = whole_pre + shard
        middle, unit = _left_product(first_high, first_low, _load(whole + shard, own_pre, 0, A, B, DEPTH, WIDTH), EXACT)
        for start in range(DEPTH, A, DEPTH):
            tile = _load(whole + shard, own_pre, start, A, B, DEPTH, WIDTH)
            more, its_unit = _left_product(tl.load(left + start), tl.load(left + PITCH * PITCH + start), tile, EXACT)
            common = tl.minimum(unit, its_unit)
            middle, unit = middle * (common / unit) + more * (common / its_unit), common
        half = middle.to(tl.float16)
        y = tl.dot(half, sylvester)
        if EXACT:
            y += tl.dot((middle - half.to(tl.float32)).to(tl.float16), sylvester)

        inside, place = (a < A) & (b < B), shard + a * B + b
        if NORMALISE:
            # Leave the row with its largest input in [0.5, 1), so that the matmul after it cannot overflow float16.
            common = unit
            if SHARDS > 1:
                for start in range(0, A * SHARDS, DEPTH):
                    others = _load(whole, whole_pre, start, A * SHARDS, B, DEPTH, WIDTH)
                    common = tl.minimum(common, _unit(tl.max(tl.abs(others))))
            y *= common / unit * (NORM / 32)
            divisor = 32 / common
            if tokens is not None:
                divisor = tl.where(token < 0, float("nan"), divisor)
            tl.store(row_scale + row, divisor, mask=tl.program_id(1) + tl.program_id(2) == 0)
        elif row_scale is not None:
            y *= NORM / unit * tl.load(row_scale + row)
        else:
            y *= NORM / unit
        if post is not None:
            y *= tl.load(whole_post + place, mask=inside).to(tl.float32)
        if bias is not None:
            y += tl.load(whole_bias + place, mask=inside).to(tl.float32)
        if experts is not None:
            y = tl.where(expert < 0, 0.0, y)
        tl.store(out + row * out_stride + place, y, mask=inside)


def _sides(n: int) -> tuple[int, int]:
    width = min(n // factor_order(n), _WIDTH if n > 4096 else 64)
    return n // width, width


def covers(n: int) -> bool:
    return _sides(n)[0] <= LARGEST_DENSE


@functools.cache
def constants(n: int, shards: int, few_rows: bool, exact: bool) -> dict[str, Any]:
    A, B = _sides(n)
    tile = min(max(triton.next_power_of_2(A), 16), _TILE)
    # A height of 64 selects Hopper's wgmma. With a narrow tile (n = 1376), Triton 3.6 gave wrong results.
    height = 16 if few_rows else tile if B >= 64 else min(tile, 32)
    return {
        "A": A, "B": B, "SHARDS": shards, "NORM": 1 / math.sqrt(n), "PITCH": triton.cdiv(A, tile) * tile,
        "HEIGHT": height, "DEPTH": tile, "WIDTH": max(B, 16), "EXACT": exact,
    }  # fmt: skip


@functools.cache
def _matrices(n: int, transpose: bool, pitch: int, device: torch.device) -> tuple[Tensor, Tensor]:
    def make() -> tuple[Tensor, Tensor]:
        B = _sides(n)[1]
        left = left_factor(n, B, transpose, pitch)
        halves = torch.stack([left, left - left.half().double()]).half()
        return halves.to(device), sylvester_matrix(max(B, 16)).half().to(device)

    return outside_graph_pools(make)


def transform(
    x: Tensor,
    out: Tensor,
    transpose: bool,
    shards: int = 1,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
    row_scale: Tensor | None = None,
    experts: Tensor | None = None,
    tokens: Tensor | None = None,
) -> None:
    """out = scales ⊙ M x + bias, each row times its `row_scale`; or, if transposed, Mᵀ (scales ⊙ x).

    The latter is a layer's first step. It writes `row_scale`, which then holds what each row was divided by.
    `experts` and `tokens` come from a `Schedule`. The first picks each row's scales and bias from stacks, and makes
    a row of no expert zero. The second picks its row of x, and makes the `row_scale` of a row of no token NaN.
    """
    rows, n, normalise = len(out), x.shape[1] // shards, transpose and scales is not None
    x, scales, bias = x.contiguous(), *(None if t is None else t.contiguous() for t in (scales, bias))
    pre, post = (scales, None) if normalise else (None, scales)
    fixed = constants(n, shards, rows <= _FEW_ROWS, out.dtype == torch.float32)
    left, right = _matrices(n, transpose, fixed["PITCH"], x.device)
    programs = _PROGRAMS_PER_PROCESSOR * cards.card_of(x.device).processors
    grid = min(rows, programs), fixed["PITCH"] // fixed["HEIGHT"], shards
    launch(
        transform_kernel, grid, x, pre, post, bias, row_scale, out, left, right, rows, out.stride(0), experts, tokens,
        **fixed, NORMALISE=normalise, num_warps=_WARPS, num_stages=1,
    )  # fmt: skip
