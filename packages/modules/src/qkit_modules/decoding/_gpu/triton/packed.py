"""Attention over a packed cache, as `storage.py` lays it out, in three launches. Names are as in `attention.py`.

The first stores the new tokens, and gives the queries the keys' spread and rotation. So the second multiplies the codes
as they are, and the scales go to the scores and the shares. The third adds up the spans, and turns the values back.

An owner is one key head of one sequence, and its rows are the queries that read it, token by token.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime import cards
from ...._runtime.triton_launch import launch, power_of_two, wait_for_earlier_kernels
from ... import storage
from ...parts import Attention, Cache
from .attention import LOG2_E, LOWEST, normed_values, places_of, rotated_heads, store_result

# Each makes four bf16 from a register of codes. Four bits land in the mantissa of 64, and seven in that of 128.
_NIBBLES = """{{
    .reg .b32 t, one, middle;
    mov.b32 one, 0x3F803F80; mov.b32 middle, 0xC28FC28F;
    {} t, $2, {}; lop3.b32 t, t, 0x1E1E1E1E, 0x80808080, 0xEA;
    prmt.b32 $0, t, 0x42, 0x4140; prmt.b32 $1, t, 0x42, 0x4342;
    fma.rn.bf16x2 $0, $0, one, middle; fma.rn.bf16x2 $1, $1, one, middle;
}}"""
_LOW, _HIGH = tl.constexpr(_NIBBLES.format("shl.b32", 1)), tl.constexpr(_NIBBLES.format("shr.b32", 3))
_BYTES = tl.constexpr("""{
    .reg .b32 a, b, s, t, one;
    mov.b32 one, 0x3F803F80;
    prmt.b32 a, $2, 0x43, 0x4140; prmt.b32 b, $2, 0x43, 0x4342;
    lop3.b32 s, a, 0x00800080, 0xC380C380, 0x6A; lop3.b32 t, b, 0x00800080, 0xC380C380, 0x6A;
    and.b32 a, a, 0xFF7FFF7F; and.b32 b, b, 0xFF7FFF7F;
    fma.rn.bf16x2 $0, a, one, s; fma.rn.bf16x2 $1, b, one, t;
}""")


@triton.jit
def _head(states, side, slots, owner, quads, heads, KV_HEADS: tl.constexpr, BYTES: tl.constexpr):
    """Where the codes and the scales of an owner's keys start, or with side 1 those of its values."""
    head = tl.load(slots + owner // KV_HEADS).to(tl.int64) * KV_HEADS + owner % KV_HEADS
    codes = states + (side * heads + head) * quads * (4 * BYTES + 16)
    return codes, (codes + quads.to(tl.int64) * (4 * BYTES)).to(tl.pointer_type(tl.float32))


@triton.jit
def _rotated(x, signs, M: tl.constexpr):
    """Times the root of the Hadamard matrix's size. `signs` [M, M] has that matrix along its diagonal."""
    matrix = tl.load(signs + tl.arange(0, M)[:, None] * M + tl.arange(0, M)[None, :])
    parts = tl.reshape(x.to(matrix.dtype), (x.numel // M, M))
    return tl.reshape(tl.dot(parts, matrix, input_precision="tf32x3"), x.shape)


@triton.jit(do_not_specialize=["tokens", "quads", "heads"])
def enter_kernel(
    qkv, queries, offsets, states, angles, slots, filled, padding, q_norm, k_norm, balance, signs, eps, unit, tokens,
    quads, heads,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, W: tl.constexpr, ROW: tl.constexpr,
    K_AT: tl.constexpr, V_AT: tl.constexpr, R: tl.constexpr, TURNS: tl.constexpr, PAIRED: tl.constexpr,
    GATED: tl.constexpr, NORMS: tl.constexpr, BITS: tl.constexpr, MIDDLE: tl.constexpr, STEP: tl.constexpr,
    M: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS tokens of one of an owner's queries, of its keys, or of its values.

    `offsets` gets what a row's scores lack: its product with the usual key, and what the first token's adds to that.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    BYTES: tl.constexpr = D * BITS // 8
    owner, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    sequence, kv_head, part, d = owner // KV_HEADS, owner % KV_HEADS, tl.program_id(2), tl.arange(0, W)[None, :]
    wait_for_earlier_kernels(PDL)
    spread, usual, first = (
        tl.load(balance + kv_head * D + d, mask=d < D, other=1.0),
        tl.load(balance + (KV_HEADS + kv_head) * D + d, mask=d < D, other=0.0),
        tl.load(balance + (2 * KV_HEADS + kv_head) * D + d, mask=d < D, other=0.0),
    )
    slot, start = tl.load(filled + sequence) + tl.minimum(token, tokens - 1), tl.load(padding + sequence)
    row, live = qkv + (sequence * tokens + token) * ROW * D, (token < tokens) & (d < D)
    turn, own = angles + tl.maximum(slot - start, 0) * TURNS, (owner * tokens + token) * GROUP + part
    if part < GROUP:
        query = row + (kv_head * GROUP + part) * (2 * D if GATED else D)
        q = rotated_heads(query, live, q_norm, turn, eps, D, W, R, PAIRED).to(tl.float32)
        tl.store(offsets + 2 * own, tl.sum(q * usual, 1)[:, None], mask=token < tokens)
        tl.store(offsets + 2 * own + 1, tl.sum(q * (first - usual), 1)[:, None], mask=token < tokens)
        x = q * spread
    elif part == GROUP:
        k = rotated_heads(row + (K_AT + kv_head) * D, live, k_norm, turn, eps, D, W, R, PAIRED)
        x = (k.to(tl.float32) - tl.where(slot == start, first, usual)) / spread
    else:
        x = normed_values(row + (V_AT + kv_head) * D + d, live, eps, D, NORMS).to(tl.float32)
    x = _rotated(x, signs, M) * unit
    if part < GROUP:
        tl.store(queries + own * D + d, x, mask=live)
    else:
        largest = tl.max(tl.abs(x), 1)[:, None]
        x /= tl.maximum(largest, 1e-30)
        codes = tl.clamp(tl.floor(x / STEP + (MIDDLE + 0.5)), 0.0, 2.0**BITS - 1)
        levels = tl.where(d < D, codes - MIDDLE, 0.0)
        above, below = tl.where(part == GROUP, x, levels), tl.sum(tl.where(part == GROUP, x, levels) * levels, 1)
        scale = (tl.sum(above * x, 1) / tl.maximum(below, 1e-30))[:, None] * largest
        to_codes, to_scales = _head(states, part - GROUP, slots, owner, quads, heads, KV_HEADS, BYTES)
        place = slot % (4 * quads)
        if BITS == 4:
            codes += 16 * tl.gather(codes, tl.broadcast_to((d + BYTES) % W, ROWS, W), 1)
        tl.store(to_codes + place * BYTES + d, codes.to(tl.int32).to(tl.uint8), mask=(token < tokens) & (d < BYTES))
        tl.store(to_scales + place, scale, mask=token < tokens)


@triton.jit
def _levels(codes, BITS: tl.constexpr, HIGH: tl.constexpr, MIDDLE: tl.constexpr, DTYPE: tl.constexpr):
    if tl.bfloat16 == DTYPE:
        CODE: tl.constexpr = _BYTES if BITS == 8 else _HIGH if HIGH else _LOW
        levels = tl.inline_asm_elementwise(CODE, "=&r,=&r,r", [codes], tl.bfloat16, is_pure=True, pack=4)
    else:
        levels = (codes >> 4 if HIGH else codes & (2**BITS - 1)).to(tl.float32) - MIDDLE
    return levels


@triton.jit(do_not_specialize=["tokens", "quads", "heads", "window"])
def codes_kernel(
    queries, offsets, means, logs, states, slots, filled, padding, scale, tokens, quads, heads, window,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, BITS: tl.constexpr, MIDDLE: tl.constexpr,
    COLUMNS: tl.constexpr, WRAPS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS rows over one span of their past. It leaves their means, and the logarithms of their sums.

    At 4 bits, each half of the features has its own products. COLUMNS is BYTES, rounded up to a power of two.
    """
    BYTES: tl.constexpr = D * BITS // 8
    DTYPE: tl.constexpr = queries.dtype.element_ty
    owner, rows, split = tl.program_id(0).to(tl.int64), tokens * GROUP, tl.program_id(2)
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * ROWS  # the last rows see most, so they go first
    row, c = first + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    own, live = owner * rows + row, (row < rows) & (c < BYTES)
    wait_for_earlier_kernels(PDL)
    before, start = tl.load(filled + owner // KV_HEADS), tl.load(padding + owner // KV_HEADS)
    keys, key_scales = _head(states, 0, slots, owner, quads, heads, KV_HEADS, BYTES)
    values, value_scales = _head(states, 1, slots, owner, quads, heads, KV_HEADS, BYTES)
    q, sums = tl.load(queries + own * D + c, mask=live, other=0.0), tl.zeros([ROWS, COLUMNS], tl.float32)
    if BITS == 4:
        q_high, high_sums = tl.load(queries + own * D + BYTES + c, mask=live, other=0.0), sums
    at_start = tl.load(offsets + 2 * own + 1, mask=row < rows, other=0.0) * scale

    position, earliest = before + tl.minimum(row, rows - 1) // GROUP, before + first // GROUP
    oldest = tl.minimum(tl.maximum(start, position - window + 1), position)  # padding sees only itself
    begin, end = tl.minimum(tl.maximum(start, earliest - window + 1), earliest), tl.max(position) + 1
    span = tl.cdiv(end - begin, tl.num_programs(2) * TILE) * TILE
    end = tl.minimum(begin + (split + 1) * span, end)
    row_max, row_sum = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    for tile in tl.range(begin + split * span, end, TILE, num_stages=STAGES):
        slot, place = tile + tl.arange(0, TILE), places_of(tile, 4 * quads, TILE, WRAPS)
        at, is_there = place[:, None] * BYTES + c, (slot[:, None] < end) & (c < BYTES)
        k, v = tl.trans(tl.load(keys + at, mask=is_there)), tl.load(values + at, mask=is_there)
        scores = tl.dot(q, _levels(k, BITS, False, MIDDLE, DTYPE), input_precision="tf32x3")
        if BITS == 4:
            scores = tl.dot(q_high, _levels(k, BITS, True, MIDDLE, DTYPE), scores, input_precision="tf32x3")
        scores *= tl.load(key_scales + place, mask=slot < end, other=0.0)[None, :] * scale
        scores += tl.where(slot[None, :] == start, at_start, 0.0)
        scores = tl.where((slot[None, :] >= oldest) & (slot[None, :] <= position), scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
        shares = (weights * tl.load(value_scales + place, mask=slot < end, other=0.0)[None, :]).to(DTYPE)
        sums = tl.dot(shares, _levels(v, BITS, False, MIDDLE, DTYPE), sums * rescale[:, None], input_precision="tf32x3")
        if BITS == 4:
            high = _levels(v, BITS, True, MIDDLE, DTYPE)
            high_sums = tl.dot(shares, high, high_sums * rescale[:, None], input_precision="tf32x3")

    row_sum, result = (
        tl.maximum(row_sum, 1.0)[:, None],
        own * tl.num_programs(2) + split,
    )  # only an empty span's is less
    tl.store(means + result * D + c, sums / row_sum, mask=live)
    if BITS == 4:
        tl.store(means + result * D + BYTES + c, high_sums / row_sum, mask=live)
    tl.store(logs + result, row_max[:, None] + tl.log2(row_sum), mask=row < rows)


@triton.jit(do_not_specialize=["tokens", "splits"])
def leave_kernel(
    means, logs, offsets, qkv, out, sinks, signs, scale, unit, tokens, splits,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, W: tl.constexpr, ROW: tl.constexpr,
    GATED: tl.constexpr, M: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    owner, rows, d = tl.program_id(0).to(tl.int64), tokens * GROUP, tl.arange(0, W)[None, :]
    row, split = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, SPLITS)[None, :]
    own, head, is_real = owner * rows + row, owner % KV_HEADS * GROUP + row % GROUP, (row < rows) & (split < splits)
    spans, is_span = tl.reshape(own * splits + split, (ROWS * SPLITS, 1)), tl.reshape(is_real, (ROWS * SPLITS, 1))
    wait_for_earlier_kernels(PDL)
    parts = _rotated(tl.load(means + spans * D + d, mask=is_span & (d < D), other=0.0), signs, M)
    weights = tl.load(logs + own * splits + split, mask=is_real, other=LOWEST)
    highest = tl.max(weights, 1)[:, None]
    shares = tl.exp2(weights - highest)
    total = tl.sum(shares, 1)[:, None]
    if sinks is not None:
        usual = tl.load(offsets + 2 * own, mask=row < rows, other=0.0) * scale
        total += tl.exp2(tl.load(sinks + head).to(tl.float32) * LOG2_E - usual - highest)
    result = tl.sum(tl.reshape(parts, (ROWS, SPLITS, W)) * (shares * unit / total)[:, :, None], 1)
    token = owner // KV_HEADS * tokens + row // GROUP
    gates = qkv + (token * ROW + 2 * head) * D + d
    store_result(out + (token * HEADS + head) * D + d, result, gates, (row < rows) & (d < D), D, GATED)


# Rows and keys in a tile, warps and stages, for 16-bit heads up to 128 wide.
DECODE, PREFILL = (16, 64, 2, 3), (64, 64, 4, 3)
PROGRAMS_PER_PROCESSOR, MOST_SPLITS = 4, 64


@functools.cache
def _signs(width: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    block = storage.rotated_together(width)
    return torch.block_diag(*[storage.hadamard_signs(block, device)] * (size // block)).to(dtype)


def attend(qkv: Tensor, attention: Attention, states: Tensor, cache: Cache) -> Tensor:
    heads, kv_heads, width, scale, window, sinks, q_norm, k_norm, eps = attention[:9]
    (batch, tokens, _), qkv, bits, group = qkv.shape, qkv.contiguous(), attention.bits, heads // kv_heads
    # A share times a scale could fall below float16's range. Triton's interpreter gets bfloat16 wrong.
    dtype = torch.bfloat16 if qkv.itemsize == 2 and not qkv.is_cpu else torch.float32
    owners, rows, padded = batch * kv_heads, tokens * group, max(power_of_two(width), 16)
    size, unit = max(storage.rotated_together(width), 16), storage.rotated_together(width) ** -0.5
    signs, counters = _signs(width, size, dtype, qkv.device), (cache.slots, cache.filled, cache.padding)
    queries, offsets = (
        qkv.new_empty(owners, rows, width, dtype=dtype),
        qkv.new_empty(owners, rows, 2, dtype=torch.float32),
    )
    sizes, layout = (
        (tokens, states.shape[3] // 4, states.shape[1] * kv_heads),
        (heads, kv_heads, width, padded, qkv.shape[2] // width),
    )
    shrink, scale = max(padded * dtype.itemsize // 256, 1), scale * math.log2(math.e)

    tensors = (
        qkv,
        queries,
        offsets,
        states,
        cache.angles[:, attention.table :],
        *counters,
        q_norm,
        k_norm,
        attention.balance,
        signs,
    )
    turns = attention.turning, cache.angles.shape[1], attention.paired, attention.gated, attention.norms_values
    height = max(64 // shrink, 16) if tokens > 1 else 16
    entering = *layout, *attention.places, *turns, bits, storage.MIDDLE[bits], storage.STEP[bits], size, height
    grid = owners, -(-tokens // height), group + 2 * (attention.shares is None)
    launch(enter_kernel, grid, *tensors, eps, unit, *sizes, *entering, num_stages=1)

    height, tile, warps, stages = PREFILL if tokens > 1 else DECODE
    height, tile, most = max(height // shrink, 16), max(tile // shrink, 16), max(MOST_SPLITS // shrink, 16)
    wanted = PROGRAMS_PER_PROCESSOR * cards.card_of(qkv.device).processors // owners if tokens == 1 else 1
    splits = max(min(wanted, most), 1)
    means, logs = queries.new_empty(owners, rows, splits, width), offsets.new_empty(owners, rows, splits)
    columns = max(power_of_two(width * bits // 8), 16)
    constants = group, kv_heads, width, bits, storage.MIDDLE[bits], columns, attention.slides, height, tile, stages
    arguments = queries, offsets, means, logs, states, *counters, scale, *sizes, window, *constants
    launch(codes_kernel, (owners, -(-rows // height), splits), *arguments, num_warps=warps)

    out, (height, spans) = qkv.new_empty(batch, tokens, heads * width), (1, most) if splits > 1 else (most, 1)
    leaving = means, logs, offsets, qkv, out, sinks, signs, scale, unit, tokens, splits, *layout, attention.gated
    launch(leave_kernel, (owners, -(-rows // height)), *leaving, size, height, spans, num_stages=1)
    return out
