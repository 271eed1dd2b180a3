# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""Optimizer steps on many tensors in one launch. `_rules.py` names the numbers and lays out the slots."""

import triton
import triton.language as tl

from .. import _rules
from .triton_codes import fetch, magnitude, narrow, nearest, normalize, put, to_bfloat

ADAM, ADEMAMIX, MOMENTUM, LION, BLOCK = map(
    tl.constexpr, (_rules.ADAM, _rules.ADEMAMIX, _rules.MOMENTUM, _rules.LION, _rules.BLOCK)
)


@triton.jit
def _advance(g, m, v, slow, c, RULE: tl.constexpr):
    """The direction w, and the next states. A rule with one state has only m."""
    _, _, _, _, eps, keep1, take1, keep2, take2, keep3, take3, mix = c
    if RULE <= ADEMAMIX:
        m, v = keep1 * m + take1 * g, keep2 * v + take2 * (g * g)
        if RULE == ADEMAMIX:
            slow = keep3 * slow + take3 * g
        w = (m + mix * slow if RULE == ADEMAMIX else m) / (tl.sqrt(v) + eps)
    elif RULE == MOMENTUM:
        m = keep1 * m + take1 * g
        w = keep2 * m + take2 * g
    elif RULE == LION:
        blend = keep1 * m + take1 * g
        m = keep2 * m + take2 * g
        w = (
            tl.where(blend > 0, 1.0, tl.where(blend < 0, -1.0, 0.0)) + blend * 0
        )  # the last term passes NaN and infinity on
    else:
        m = keep1 * m + take1 * (g * g)
        w = g / (tl.sqrt(m) + eps)
    return w, m, v, slow


@triton.jit
def _pointers(address, tile, DTYPE: tl.constexpr, ALIGNED: tl.constexpr):
    base = address.to(tl.pointer_type(DTYPE))
    if ALIGNED:
        base = tl.multiple_of(base, 16)
    return base + tile[0] + tile[1]


@triton.jit
def _read(address, scales, table, tile, ALIGNED: tl.constexpr):
    """A state's values; 0 where they are not live."""
    _, _, live, blocks, _ = tile
    if table is None:
        return tl.load(_pointers(address, tile, tl.float32, ALIGNED), live, 0.0)
    else:
        codes = tl.load(_pointers(address, tile, tl.uint8, ALIGNED), live, 0).to(tl.int32)
        scale = fetch(scales.to(tl.pointer_type(tl.float32)) + blocks)
        return tl.where(live, fetch(table + codes) * scale[:, None], 0.0)


@triton.jit
def _write(values, address, scales, bounds, tile, ALIGNED: tl.constexpr, KIND: tl.constexpr):
    _, _, live, blocks, live_blocks = tile
    if bounds is None:
        tl.store(_pointers(address, tile, tl.float32, ALIGNED), values, live)
    else:
        top = tl.max(magnitude(values), 1)
        codes = nearest(normalize(values, top[:, None]), bounds, KIND)
        if KIND == "unsigned":  # a positive v never becomes 0, or m would be divided by eps alone
            codes = tl.maximum(codes, (values > 0).to(tl.int32))
        tl.store(_pointers(address, tile, tl.uint8, ALIGNED), codes.to(tl.uint8), live)
        put(scales.to(tl.pointer_type(tl.float32)) + blocks, top, live_blocks)


@triton.jit
def _noise(seed, index):
    h = index.to(tl.uint32) * 0x9E3779B1 + seed.to(tl.uint32)
    h = (h ^ h >> 16) * 0x85EBCA6B
    return ((h ^ h >> 13) * 0xC2B2AE35 >> 16).to(tl.int32)


@triton.jit
def _locate(first, count, ROWS: tl.constexpr, VECTOR: tl.constexpr, ALIGNED: tl.constexpr):
    """A tile: its first element, its offsets from there, which are live, its blocks, and which of those are live."""
    left, rows = tl.minimum(count - first, ROWS * BLOCK).to(tl.int32), tl.arange(0, ROWS)
    if ALIGNED:
        left = left // 16 * 16  # it is a multiple already, and this tells the compiler
    at = tl.max_contiguous(rows[:, None] * BLOCK + tl.arange(0, BLOCK), [1, VECTOR])
    return first, at, at < left, first // BLOCK + tl.minimum(rows, (left - 1) // BLOCK), rows * BLOCK < left


@triton.jit(do_not_specialize=["first_slot", "slot_count", "first_tile"])
def step_kernel(
    slots,
    first_slot,
    slot_count,
    first_tile,
    c,
    lr,
    lr_at,
    clips,
    squares,
    signed,
    unsigned,
    signed_bounds,
    unsigned_bounds,
    RULE: tl.constexpr,
    P: tl.constexpr,
    G: tl.constexpr,
    SKIP_ZEROS: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    """A program takes ROWS blocks of one slot. With `squares`, it only writes their Σp² and Σw².

    The tables and their bounds are None for float32 states. ALIGNED says that addresses and counts are multiples of 16.
    """
    program, index = first_tile + tl.program_id(0), first_slot
    if SLOTS > 1:
        others = tl.arange(0, SLOTS)
        starts = tl.load(slots + (first_slot + tl.minimum(others, slot_count - 1)) * 9 + 8).to(tl.int32)
        index += tl.sum(((others < slot_count) & (starts <= program)).to(tl.int32)) - 1
    slot = slots + index * 9
    state1, state2, absmax1, absmax2 = tl.load(slot + 2), tl.load(slot + 3), tl.load(slot + 4), tl.load(slot + 5)
    count = tl.load(slot + 6)
    # All arrays get the layout of the widest, so that no value passes through shared memory.
    VECTOR: tl.constexpr = 4 if signed is None else 128 // P.primitive_bitwidth
    tile = _locate((program - tl.load(slot + 8)) * (ROWS * BLOCK), count, ROWS, VECTOR, ALIGNED)
    first, at, live, _, _ = tile
    TWO: tl.constexpr = RULE <= ADEMAMIX

    weights = _pointers(tl.load(slot), tile, P, ALIGNED)
    p = tl.load(weights, live, 0.0).to(tl.float32)
    grad = tl.load(_pointers(tl.load(slot + 1), tile, G, ALIGNED), live, 0.0).to(tl.float32)
    old_m = _read(state1, absmax1, signed, tile, ALIGNED)
    old_v = _read(state2, absmax2, unsigned, tile, ALIGNED) if TWO else tl.zeros_like(p)
    state3, absmax3 = state1 + count * (4 if signed is None else 1), absmax1 + tl.cdiv(count, BLOCK) * 4
    old_slow = _read(state3, absmax3, signed, tile, ALIGNED) if RULE == ADEMAMIX else tl.zeros_like(p)
    w, m, v, slow = _advance(c[0] * grad + c[1] * p, old_m, old_v, old_slow, c, RULE)

    if squares is not None:
        p, w = p.to(tl.float64), tl.where(live & (grad != 0) if SKIP_ZEROS else live, w, 0.0).to(tl.float64)
        tl.store(squares + 2 * program, tl.sum(p * p))
        tl.store(squares + 2 * program + 1, tl.sum(w * w))
    else:
        rate = lr if lr_at is None else tl.load(lr_at)
        moved = p * (1 - rate * c[2]) - rate * c[3] * (1.0 if clips is None else tl.load(clips + index)) * w
        if signed is not None:  # one state that is not finite would ruin its block's scale
            kept = (tl.abs(m) < float("inf")) & (tl.abs(v) < float("inf")) & (tl.abs(slow) < float("inf"))
            m, v, slow = tl.where(kept, m, 0.0), tl.where(kept, v, 0.0), tl.where(kept, slow, 0.0)
        if SKIP_ZEROS:
            skip = grad == 0
            moved, m = tl.where(skip, p, moved), tl.where(skip, old_m, m)
            v, slow = tl.where(skip, old_v, v), tl.where(skip, old_slow, slow)
        tl.store(
            weights, to_bfloat(moved, _noise(tl.load(slot + 7), first + at)) if STOCHASTIC else narrow(moved, P), live
        )
        _write(m, state1, absmax1, signed_bounds, tile, ALIGNED, "signed")
        if TWO:
            _write(v, state2, absmax2, unsigned_bounds, tile, ALIGNED, "unsigned")
        if RULE == ADEMAMIX:
            _write(slow, state3, absmax3, signed_bounds, tile, ALIGNED, "signed")


@triton.jit(do_not_specialize=["v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7"])
def slot_kernel(
    row, v0: tl.int64, v1: tl.int64, v2: tl.int64, v3: tl.int64, v4: tl.int64, v5: tl.int64, v6: tl.int64, v7: tl.int64
):
    """Writes one slot from its arguments, which unlike a copy from the host a CUDA graph keeps."""
    values = (v0, v1, v2, v3, v4, v5, v6, v7, 0)
    for i in tl.static_range(9):
        tl.store(row + i, values[i])


@triton.jit(do_not_specialize=["slot_count", "tiles"])
def sum_squares_kernel(slots, slot_count, tiles, squares, totals, WIDTH: tl.constexpr):
    """Adds up one slot's tiles, in a fixed order."""
    index, pair = tl.program_id(0), tl.arange(0, 2)
    begin, end = tl.load(slots + index * 9 + 8), tl.load(slots + index * 9 + 17, index + 1 < slot_count, tiles)
    sums = tl.zeros((WIDTH, 2), tl.float64)
    for start in range(begin, end, WIDTH):
        tile = start + tl.arange(0, WIDTH)[:, None]
        sums += tl.load(squares + 2 * tile + pair, tile < end, 0.0)
    tl.store(totals + 2 * index + pair, tl.sum(sums, 0))
