# ruff: noqa: RET505 (Triton compiles what follows a return in a branch)
"""Between values and codes: the pieces that all kernels share, and the kernels that only encode or decode."""

import functools
import math
from typing import Any, cast

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..._coded import Coded
from ..._runtime import triton_launch
from ..._runtime.triton_launch import power_of_two, relaunch
from ..._tables import buckets, builtin, ranking

# The interpreter has no inline assembly, and gets bfloat16 wrong.
PTX = tl.constexpr(not triton.knobs.runtime.interpret)
INFINITY = tl.constexpr(0x7F800000)
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits


@triton.jit
def fetch(pointers):
    """Loads bytes or words from a table. Unlike `tl.load`, assembly takes whatever layout its operands have."""
    DTYPE: tl.constexpr = pointers.dtype.element_ty
    if not PTX:
        return tl.load(pointers)
    elif DTYPE.primitive_bitwidth == 8:
        return tl.inline_asm_elementwise(
            "ld.global.nc.u8 $0, [$1];", "=r,l", [pointers.to(tl.int64)], tl.int32, True, 1
        )
    else:
        word = tl.inline_asm_elementwise(
            "ld.global.nc.b32 $0, [$1];", "=r,l", [pointers.to(tl.int64)], tl.int32, True, 1
        )
        return word.to(DTYPE, bitcast=True)


@triton.jit
def put(pointers, bits, live):
    """Stores the scales of blocks from the threads that have them; `tl.store` would pass them through shared memory."""
    if PTX:
        store: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.b32 [$1], $2; mov.b32 $0, 0; }"
        tl.inline_asm_elementwise(
            store, "=r,l,r,r", [pointers.to(tl.int64), bits, live.to(tl.int32)], tl.int32, False, 1
        )
    else:
        tl.store(pointers, bits.to(tl.float32, bitcast=True), live)


@triton.jit
def bits_of(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def magnitude(x):
    """Magnitudes order like their bit patterns, with NaN on top; a float maximum would drop NaN."""
    return bits_of(x) & 0x7FFFFFFF


@triton.jit
def to_bfloat(x, nudge):
    """Adds `nudge` below the last kept bit, and truncates."""
    return (tl.where(x != x, 0x7FC00000, bits_of(x) + nudge) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def narrow(x, DTYPE: tl.constexpr):
    if not PTX and tl.bfloat16 == DTYPE:
        return to_bfloat(x, 0x7FFF + (bits_of(x) >> 16 & 1))
    else:
        return x.to(DTYPE)


@triton.jit
def normalize(x, top):
    """x over its block's finite largest magnitude, as the format rounds it: x times the reciprocal, or the quotient if
    that overflows."""
    tiny = top <= 0x200000  # 2^-128
    gain = tl.where(tiny, 2.0**64, 1.0)
    scale = tl.where(top == 0, 1.0, top.to(tl.float32, bitcast=True) * gain)
    inverse = tl.div_rn(tl.full(scale.shape, 1, tl.float32), scale)
    x *= gain
    u = x * inverse
    if PTX:  # with a divisor of 22 bits, one correction gives the rounded quotient; a branch would cost more
        return tl.fma(tl.fma(u, -scale, x), tl.where(tiny, inverse, 0.0), u)
    else:
        return tl.where(tiny, x / scale, u)


@triton.jit
def nearest(u, bounds, KIND: tl.constexpr):
    """The count of a table's midpoints below u.

    For the dynamic tables, `bounds` is `_tables.buckets` over magnitudes; otherwise -inf, the midpoints, and +inf.
    """
    if KIND == "signed":  # the table is symmetric about code 127, but ties go down on both sides
        sign = bits_of(u) >> 31
        key = (bits_of(u) - sign) & 0x7FFFFFFF
        size = (fetch(bounds + (key >> 17)) + key) >> 17
        return tl.maximum((size ^ sign) - sign + 127, 0)
    elif KIND == "unsigned":
        key = magnitude(u)
        return (fetch(bounds + (key >> 16)) + key) >> 16
    elif KIND == "nf4":  # this cubic is within 0.14 of i at midpoint i, which leaves two candidates
        below = bits_of(tl.fma(tl.fma(tl.fma(u, -4.57, 0.56), u, 11.48), u, 6.63) + ROUNDER) & 15
        return below + (u > fetch(bounds + 1 + below)).to(tl.int32)
    else:
        u = tl.minimum(tl.maximum(u, -1.0), 1.0)
        position = tl.zeros(u.shape, tl.int32)
        for bit in tl.static_range(3 if KIND == "fp4" else 7, -1, -1):
            position += tl.where(u > fetch(bounds + (1 << bit) + position), 1 << bit, 0)
        return position


@triton.jit
def _encode(values, top, bounds, order, KIND: tl.constexpr):
    code = nearest(tl.where(top < INFINITY, normalize(values, top), 0.0), bounds, KIND)
    return code if order is None else fetch(order + code).to(tl.int32)


@triton.jit
def encode_kernel(
    x, bounds, order, codes, absmax, count, byte_count,
    KIND: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS blocks. WIDTH is the power of two that holds one."""
    first = tl.program_id(0).to(tl.int64) * ROWS
    start, rows, columns = first * BLOCK, tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    at, left = rows * BLOCK + columns, tl.minimum(count - start, ROWS * BLOCK).to(tl.int32)
    live = at < left
    if BLOCK < WIDTH:
        live &= columns < BLOCK
    values = tl.load(x + start + at, live, 0.0).to(tl.float32)
    top = tl.max(magnitude(values), 1)
    put(absmax + first + tl.arange(0, ROWS), top, tl.arange(0, ROWS) * BLOCK < left)
    code = _encode(values, top[:, None], bounds, order, KIND)
    if KIND == "nf4" or KIND == "fp4":
        HALF: tl.constexpr = BLOCK // 2
        high, low = tl.split(tl.reshape(code, ROWS, HALF, 2))
        byte = rows * HALF + tl.arange(0, HALF)[None, :]
        byte = tl.max_contiguous(byte, [1, 64 // x.dtype.element_ty.primitive_bitwidth])  # the layout of the values
        bytes_left = tl.minimum(byte_count - first * HALF, ROWS * HALF).to(tl.int32)
        tl.store(codes + first * HALF + byte, (high * 16 + low).to(tl.uint8), byte < bytes_left)
    else:
        tl.store(codes + start + at, code.to(tl.uint8), live)


@triton.jit
def encode_long_kernel(x, bounds, order, codes, absmax, count, blocksize, KIND: tl.constexpr, WIDTH: tl.constexpr):
    """A program goes twice through one block of 8-bit codes."""
    begin, at = tl.program_id(0).to(tl.int64) * blocksize, tl.arange(0, WIDTH)
    end = tl.minimum(begin + blocksize, count)
    top = tl.zeros((), tl.int32)
    for start in range(begin, end, WIDTH):
        top = tl.maximum(top, tl.max(magnitude(tl.load(x + start + at, at < end - start, 0.0).to(tl.float32))))
    tl.store(absmax + tl.program_id(0), top.to(tl.float32, bitcast=True))
    for start in range(begin, end, WIDTH):
        live = at < end - start
        values = tl.load(x + start + at, live, 0.0).to(tl.float32)
        tl.store(codes + start + at, _encode(values, top + tl.zeros_like(at), bounds, order, KIND).to(tl.uint8), live)


@triton.jit
def decode_runs(
    codes, table, absmax, nested_absmax, nested_table, offset, first, live, count,
    BITS: tl.constexpr, BLOCK: tl.constexpr, NESTED_BLOCK: tl.constexpr, LOW_FIRST: tl.constexpr, RUN: tl.constexpr,
    VECTOR: tl.constexpr,
):  # fmt: skip
    """The float32 values [runs, RUN] from each element `first` on. A run starts at a multiple of RUN, within one block.

    Runs that are not `live`, and values from `count` on if there is one, are not read and come out as junk.
    """
    first, live = first[:, None], live[:, None]
    block = (tl.where(live, first, 0).to(tl.uint64) // BLOCK).to(tl.int64)
    scale = fetch(absmax + block)
    if offset is not None:
        group = (block.to(tl.uint64) // NESTED_BLOCK).to(tl.int64)
        scale = fetch(nested_table + scale.to(tl.int32)) * fetch(nested_absmax + group) + tl.load(offset)
    if BITS == 4 and RUN == 1:
        byte = tl.load(codes + (first >> 1), live, 0).to(tl.int32)
        code = tl.where((first & 1) == LOW_FIRST, byte >> 4, byte & 15)
    else:
        BYTES: tl.constexpr = RUN * BITS // 8
        at = tl.multiple_of(first >> (BITS == 4), [BYTES, BYTES]) + tl.arange(0, BYTES)[None, :]
        at = tl.max_contiguous(at, [1, min(BYTES, VECTOR * BITS // 8)])
        if count is not None:
            live &= at < count
        code = tl.load(codes + at, live, 0).to(tl.int32)
        if BITS == 4:
            code = tl.interleave(code & 15, code >> 4) if LOW_FIRST else tl.interleave(code >> 4, code & 15)
    return fetch(table + code) * scale


@triton.jit
def decode_kernel(
    codes, table, absmax, nested_absmax, nested_table, offset, out, count, byte_count,
    BITS: tl.constexpr, BLOCK: tl.constexpr, NESTED_BLOCK: tl.constexpr, LOW_FIRST: tl.constexpr, RUN: tl.constexpr,
    RUNS: tl.constexpr,
):  # fmt: skip
    first = (tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)) * RUN
    VECTOR: tl.constexpr = 128 // out.dtype.element_ty.primitive_bitwidth
    values = decode_runs(
        codes,
        table,
        absmax,
        nested_absmax,
        nested_table,
        offset,
        first,
        first < count,
        byte_count,
        BITS,
        BLOCK,
        NESTED_BLOCK,
        LOW_FIRST,
        RUN,
        VECTOR,
    )
    at = first[:, None] + tl.arange(0, RUN)
    tl.store(out + at, narrow(values, out.dtype.element_ty), at < count)


def launch(kernel: Any, programs: int, warps: int, *arguments: Any, stages: int = 1) -> None:
    """The formats round each product and each sum, so nothing is fused unasked."""
    triton_launch.launch(kernel, programs, *arguments, num_warps=warps, num_stages=stages, enable_fp_fusion=False)


# Values that a program holds at a time, and its warps: the fastest of those tried on an H100.
ENCODE_TILES = {"signed": (4096, 2), "nf4": (4096, 4)}
DECODE_TILE = 4096, 4
LONGEST_BLOCK = 8192  # that registers hold


def _search(table: Tensor) -> tuple[Tensor, Tensor]:
    midpoints, order = ranking(table)
    return F.pad(F.pad(midpoints, (1, 0), value=-math.inf), (0, 1), value=math.inf), order.to(torch.uint8)


@functools.cache
def builtin_search(kind: str, device: torch.device) -> tuple[Tensor, Tensor | None]:
    bounds, order = _search(builtin(kind, torch.device("cpu")))
    if kind in ("signed", "unsigned"):  # buckets as wide as each table allows, so that a warp reads few cache lines
        keys = bounds[bounds > 0][:-1].view(torch.int32).long().numpy()
        bounds = cast(Tensor, buckets(keys, 31, 17 if kind == "signed" else 16))
    return bounds.to(device), order.to(device) if kind == "fp4" else None


def encode(x: Tensor, table: Tensor, blocksize: int, kind: str) -> tuple[Tensor, Tensor]:
    count, blocks = x.numel(), -(-x.numel() // blocksize)
    codes = x.new_empty((count + 1) // 2 if len(table) == 16 else count, dtype=torch.uint8)
    absmax = x.new_empty(blocks, dtype=torch.float32)
    common = x, *(_search(table) if kind == "custom" else builtin_search(kind, x.device)), codes, absmax, count
    if blocksize > LONGEST_BLOCK:
        launch(encode_long_kernel, blocks, 8, *common, blocksize, kind, 4096)
    else:
        (tile, warps), width = ENCODE_TILES.get(kind, (2048, 4)), power_of_two(blocksize)
        warps *= max(width // tile, 1)
        rows = max(min(tile // width, 256), 1)
        launch(encode_kernel, -(-blocks // rows), warps, *common, len(codes), kind, blocksize, rows, width)
    return codes, absmax


def block_layout(w: Coded) -> tuple[int, int, bool]:
    return w.blocksize, w.nested_blocksize, w.low_first


def decode(w: Coded, dtype: torch.dtype) -> Tensor:
    out = w.codes.new_empty(w.shape, dtype=dtype)
    (tile, warps), run = DECODE_TILE, math.gcd(w.blocksize, 256)
    tile, size = min(tile, 512 * run), out.numel()
    numbers = size, w.codes.numel(), w.bits, *block_layout(w), run, tile // run
    relaunch(decode_kernel, -(-size // tile), (*w[:6], out), (), numbers, warps)
    return out
