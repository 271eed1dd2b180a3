"""The portable matmul, and the transposed one that gradients need. A program has one tile of one expert's rows."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import _formats
from ..._formats import (
    BLOCK,
    ceil_div,
)
from ..._runtime import cards
from ..._runtime.experts import as_int32
from ..._runtime.triton_launch import launch
from .decode import decode_words
from .numbers import INTERPRETED, narrow, next_plane, widen
from .swizzle import as_words, scale_place

PLAIN, HALVES = tl.constexpr(_formats.PLAIN), tl.constexpr(_formats.HALVES)


@triton.jit
def _find(counts, tile, rows, experts, TOKENS: tl.constexpr, EXPERTS: tl.constexpr):
    """A tile's expert (`experts` for the rows that none has), its rows, and which of them exist."""
    if counts is None:
        expert, first, end = 0, tile.to(tl.int64) * TOKENS, rows
    else:
        every = tl.arange(0, EXPERTS)
        loaded = tl.maximum(tl.load(counts + every, mask=every < experts, other=rows), 0).to(tl.int64)
        total = tl.cumsum(loaded, 0)
        starts, ends = tl.minimum(total - loaded, rows), tl.minimum(total, rows)
        tiles = (ends - starts + TOKENS - 1) // TOKENS
        left = tile - (tl.cumsum(tiles, 0) - tiles)
        mine = (left >= 0) & (left < tiles)
        expert, end = tl.sum(tl.where(mine, every, 0), 0), tl.sum(tl.where(mine, ends, 0), 0)
        first = tl.sum(tl.where(mine, starts + left * TOKENS, 0), 0)
    row = first + tl.arange(0, TOKENS)
    return tl.cast(expert, tl.int64), row, row < end, first < end


@triton.jit
def _weights(data, scales, group, chunk, n, k, WARPS: tl.constexpr, NATIVE: tl.constexpr, RAGGED: tl.constexpr):
    """bfloat16 [16 per group, 64]: one chunk of these groups. Padding never makes it infinite or NaN."""
    GROUPS: tl.constexpr = group.shape[0]
    chunks = tl.cdiv(k, 64)
    line = tl.reshape(4 * group[:, None] + tl.arange(0, 4)[None, :], (4 * GROUPS, 1))
    row = tl.reshape(16 * group[:, None] + tl.arange(0, 16)[None, :], (16 * GROUPS, 1))
    place = (line.to(tl.int64) * chunks + chunk) * 32 + tl.arange(0, 32)[None, :]
    words, block = tl.load(data + place, mask=line // 4 * 16 < n, other=0), 2 * chunk + tl.arange(0, 2)[None, :]
    loaded = tl.load(scales + scale_place(row, block, chunks, WARPS), mask=(row < n) & (32 * block < k), other=0)
    weights = decode_words(words.to(tl.uint32), loaded, NATIVE)
    if INTERPRETED:
        weights = widen(weights)
    if RAGGED:  # a padding code could overflow under its block's real scale
        weights = tl.where(64 * chunk + tl.arange(0, 64)[None, :] < k, weights, tl.zeros_like(weights))
    return weights


@triton.jit
def _accumulate(weights, x, sums):
    """Adds weights @ x. Tensor cores take bfloat16, so wider values go through them in planes."""
    if x.dtype == tl.bfloat16:
        sums = tl.dot(weights, widen(x) if INTERPRETED else x, sums)
    else:
        rest = x.to(tl.float32)
        for _ in tl.static_range(2 if x.dtype == tl.float16 else 3):
            plane, rest = next_plane(rest)
            sums = tl.dot(weights, plane.to(weights.dtype), sums)
    return sums


@triton.jit
def _activate(z, alpha, limit, ACTIVATION: tl.constexpr):
    if ACTIVATION == HALVES:
        z = tl.permute(tl.reshape(z, (z.shape[0], z.shape[1] // 32, 2, 16)), (0, 1, 3, 2))
    gate, up = tl.split(tl.reshape(z, (z.shape[0], z.numel // z.shape[0] // 2, 2)))
    gate, up = tl.where(gate > limit, limit, gate), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return gate / (1 + tl.exp(-alpha * gate)) * (up if ACTIVATION == HALVES else up + 1)


@triton.jit(do_not_specialize=["tokens", "rows", "experts", "top_k"])
def matmul_kernel(
    x, data, scales, counts, gather, bias, gate_weights, out, tokens, rows, experts, n, k, data_stride, scale_stride,
    top_k, alpha, limit,
    FEATURES: tl.constexpr, TOKENS: tl.constexpr, EXPERTS: tl.constexpr, WARPS: tl.constexpr, NATIVE: tl.constexpr,
    RAGGED: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(n, FEATURES)
    expert, row, real, busy = _find(counts, tl.program_id(0) // across, rows, experts, TOKENS, EXPERTS)
    data, scales = data + expert * data_stride, scales + expert * scale_stride
    if busy:
        tile, token, valid = tl.program_id(0) % across, row, real
        owned = real & (tl.zeros((TOKENS,), tl.int32) + expert < experts)
        if gather is not None:
            gate = tl.load(gather + row, mask=owned, other=0).to(tl.int64)
            token, valid = gate // top_k, (gate >= 0) & (gate // top_k < tokens)
        group = tile * (FEATURES // 16) + tl.arange(0, FEATURES // 16)
        if ACTIVATION == HALVES:  # groups of gates alternate with their groups of ups
            group = tl.where(16 * group < n, group % 2 * (n // 32) + group // 2, group)
        sums = tl.zeros((FEATURES, TOKENS), tl.float32)
        for chunk in range(tl.where(expert < experts, tl.cdiv(k, 64), 0)):
            column = 64 * chunk + tl.arange(0, 64)[:, None]
            inputs = tl.load(x + token[None, :] * k + column, mask=(owned & valid)[None, :] & (column < k), other=0.0)
            sums = _accumulate(_weights(data, scales, group, chunk, n, k, WARPS, NATIVE, RAGGED), inputs, sums)

        z, width = tl.trans(sums), n
        if bias is not None:
            feature = tl.reshape(16 * group[:, None] + tl.arange(0, 16)[None, :], (1, FEATURES))
            z += widen(tl.load(bias + expert * n + feature, mask=feature < tl.where(expert < experts, n, 0), other=0.0))
        if ACTIVATION != PLAIN:
            z, width = _activate(z, alpha, limit, ACTIVATION), n // 2
        if gate_weights is not None:
            z *= widen(tl.load(gate_weights + row, mask=owned, other=0.0))[:, None]
        z = tl.where(owned[:, None], tl.where(valid[:, None], z, float("nan")), 0.0)
        output = tile * z.shape[1] + tl.arange(0, z.shape[1])[None, :]
        tl.store(
            out + row[:, None] * width + output, narrow(z, out.dtype.element_ty), mask=real[:, None] & (output < width)
        )


@triton.jit(do_not_specialize=["rows", "experts"])
def transposed_kernel(
    y, data, scales, counts, out, rows, experts, n, k, data_stride, scale_stride,
    TOKENS: tl.constexpr, EXPERTS: tl.constexpr, WARPS: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    """The scales of padding rows read as 0, so those rows are finite, and they meet zeros of y."""
    chunks = tl.cdiv(k, 64)
    expert, row, real, busy = _find(counts, tl.program_id(0) // chunks, rows, experts, TOKENS, EXPERTS)
    data, scales = data + expert * data_stride, scales + expert * scale_stride
    if busy:
        chunk = tl.program_id(0) % chunks
        sums = tl.zeros((64, TOKENS), tl.float32)
        for start in range(0, tl.where(expert < experts, n, 0), 64):
            feature = start + tl.arange(0, 64)[:, None]
            inputs = tl.load(y + row[None, :] * n + feature, mask=real[None, :] & (feature < n), other=0.0)
            weights = _weights(data, scales, start // 16 + tl.arange(0, 4), chunk, n, k, WARPS, NATIVE, False)
            sums = _accumulate(tl.trans(weights), inputs, sums)
        column = 64 * chunk + tl.arange(0, 64)[:, None]
        tl.store(out + row[None, :] * k + column, sums, mask=real[None, :] & (column < k))


@triton.jit
def planes_kernel(x, out, k, PLANES: tl.constexpr, STEP: tl.constexpr):
    """Writes each row of x as PLANES rows of bfloat16 that add up to it."""
    across = tl.cdiv(k, STEP)
    row, column = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * STEP + tl.arange(0, STEP)
    rest = tl.load(x + row * k + column, mask=column < k).to(tl.float32)
    for i in tl.static_range(PLANES):
        plane, rest = next_plane(rest)
        tl.store(out + (row * PLANES + i) * k + column, narrow(plane, tl.bfloat16), mask=column < k)


def _tiling(rows: int, experts: int, grouped: bool) -> tuple[int, int, int]:
    """Rows in a tile, the most tiles, and the experts padded to a power of two that has room for one more."""
    step = 32 if rows <= 32 * experts else 64 if rows <= 64 * experts else 128  # Triton 3.6 got 16 wrong on Hopper
    tiles = min(rows, ceil_div(rows + grouped * experts * (step - 1), step))  # however the rows fall
    return step, tiles, 1 << experts.bit_length()


def as_planes(x: Tensor) -> Tensor:
    """bfloat16 [tokens, 3, K], which adds up to float32 x."""
    (tokens, k), planes = x.shape, 3
    out = x.new_empty(tokens, planes, k, dtype=torch.bfloat16)
    launch(planes_kernel, tokens * ceil_div(k, 1024), x, out, k, planes, 1024)
    return out


def matmul_transposed(y: Tensor, data: Tensor, scales: Tensor, counts: Tensor | None, k: int, warps: int) -> Tensor:
    (rows, n), experts = y.shape, len(data)
    out = y.new_empty(rows, k, dtype=torch.float32)
    if not out.numel() or not data.numel():
        return out.zero_()
    step, tiles, padded = _tiling(rows, experts, counts is not None)
    tensors = y.contiguous(), as_words(data), scales.contiguous(), as_int32(counts), out
    sizes = rows, experts, n, k, data[0].numel() // 4, scales[0].numel()
    constants = step, padded, warps, cards.card_of(y.device).arch >= 90
    launch(transposed_kernel, tiles * ceil_div(k, 64), *tensors, *sizes, *constants)
    return out


def multiply(x: Tensor, data: Tensor, scales: Tensor, rest: tuple[Any, ...], n: int, *settings: Any) -> None:
    """`rest` is the counts, the gather, the bias, the gate weights and the output, which this fills."""
    scale_warps, top_k, activation, alpha, limit = settings
    (tokens, k), rows, experts, counts = x.shape, len(rest[-1]), len(data), rest[0]
    step, tiles, padded = _tiling(rows, experts, counts is not None)
    features = 128 if step == 128 and x.dtype == torch.bfloat16 else 64
    sizes = tokens, rows, experts, n, k, data[0].numel() // 4, scales[0].numel(), top_k, alpha, limit
    constants = features, step, padded, scale_warps, cards.card_of(x.device).arch >= 90, k % BLOCK != 0, activation
    arguments = x, as_words(data), scales, *rest, *sizes, *constants
    launch(matmul_kernel, tiles * ceil_div(n, features), *arguments, num_warps=features // 16)
