# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""Optimizer steps on many tensors in one launch. `_rules.py` names the numbers and lays out the slots."""

import triton
import triton.language as tl

from .. import _rules
from .triton_codes import fetch, is_awkward, magnitude, narrow, nearest, normalize, to_bfloat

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
def _pointers(address, first, at, DTYPE: tl.constexpr, WHOLE: tl.constexpr):
    base = address.to(tl.pointer_type(DTYPE)) + first
    if WHOLE:
        base = tl.multiple_of(base, 16)
    return base + at


@triton.jit
def _load(pointers, live):
    return tl.load(pointers) if live is None else tl.load(pointers, live, 0)


@triton.jit
def _read(address, scales, table, first, block, at, live):
    """A state's values; 0 where they are not live."""
    if table is None:
        return _load(_pointers(address, first, at, tl.float32, live is None), live)
    else:
        codes = _load(_pointers(address, first, at, tl.uint8, live is None), live).to(tl.int32)
        rows = tl.arange(0, at.shape[0])[:, None]
        pointers = scales.to(tl.pointer_type(tl.float32)) + block + rows
        if live is None:
            return fetch(table + codes) * tl.load(pointers)
        else:
            scale = tl.load(pointers, tl.max(live.to(tl.int32), 1, keep_dims=True) > 0, 0.0)
            return tl.where(live, fetch(table + codes) * scale, 0.0)


@triton.jit
def _write(values, top, awkward, address, scales, bounds, first, block, at, live, KIND: tl.constexpr):
    if bounds is None:
        tl.store(_pointers(address, first, at, tl.float32, live is None), values, live)
    else:
        codes = nearest(normalize(values, top, awkward), bounds, KIND)
        if KIND == "unsigned":  # a positive v never becomes 0, or m would be divided by eps alone
            codes = tl.maximum(codes, (values > 0).to(tl.int32))
        tl.store(_pointers(address, first, at, tl.uint8, live is None), codes.to(tl.uint8), live)
        pointers = scales.to(tl.pointer_type(tl.float32)) + block + tl.arange(0, at.shape[0])[:, None]
        used = None if live is None else tl.max(live.to(tl.int32), 1, keep_dims=True) > 0
        tl.store(pointers, top.to(tl.float32, bitcast=True), used)


@triton.jit
def _noise(seed, index):
    h = index.to(tl.uint32) * 0x9E3779B1 + seed.to(tl.uint32)
    h = (h ^ h >> 16) * 0x85EBCA6B
    return ((h ^ h >> 13) * 0xC2B2AE35 >> 16).to(tl.int32)


@triton.jit
def _step_tile(
    slot,
    first,
    at,
    live,
    c,
    lr,
    clip,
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
):
    p_at, g_at, state1, state2, absmax1, absmax2, count, seed = slot
    TWO: tl.constexpr = RULE <= ADEMAMIX
    block = first // BLOCK
    slow_first, slow_block = first + count, block + tl.cdiv(count, BLOCK)  # the second half of state1
    weights = _pointers(p_at, first, at, P, live is None)
    p, grad = (
        _load(weights, live).to(tl.float32),
        _load(_pointers(g_at, first, at, G, live is None), live).to(tl.float32),
    )
    old_m = _read(state1, absmax1, signed, first, block, at, live)
    old_v = _read(state2, absmax2, unsigned, first, block, at, live) if TWO else old_m
    old_slow = _read(state1, absmax1, signed, slow_first, slow_block, at, live) if RULE == ADEMAMIX else old_m
    w, m, v, slow = _advance(c[0] * grad + c[1] * p, old_m, old_v, old_slow, c, RULE)
    if not TWO:
        v = m
    if RULE != ADEMAMIX:
        slow = m
    if squares is not None:
        if SKIP_ZEROS:
            w = tl.where(grad == 0, 0.0, w)
        if live is not None:
            w = tl.where(live, w, 0.0)
        p, w = p.to(tl.float64), w.to(tl.float64)
        tl.store(squares, tl.sum(p * p))
        tl.store(squares + 1, tl.sum(w * w))
    else:
        moved = p * (1 - lr * c[2]) - lr * c[3] * clip * w
        if signed is not None:  # one state that is not finite would ruin its block's scale
            kept = (tl.abs(m) < float("inf")) & (tl.abs(v) < float("inf")) & (tl.abs(slow) < float("inf"))
            m, v, slow = tl.where(kept, m, 0.0), tl.where(kept, v, 0.0), tl.where(kept, slow, 0.0)
        if SKIP_ZEROS:
            skip = grad == 0
            moved, m = tl.where(skip, p, moved), tl.where(skip, old_m, m)
            v, slow = tl.where(skip, old_v, v), tl.where(skip, old_slow, slow)
        top_m = tl.max(magnitude(m), 1, keep_dims=True)
        top_v = tl.max(magnitude(v), 1, keep_dims=True) if TWO else top_m
        top_slow = tl.max(magnitude(slow), 1, keep_dims=True) if RULE == ADEMAMIX else top_m
        # Across warps this is also a barrier: all have read the old scales before any writes a new one.
        awkward = tl.max((is_awkward(top_m) | is_awkward(top_v) | is_awkward(top_slow)).to(tl.int32)) > 0
        tl.store(weights, to_bfloat(moved, _noise(seed, first + at)) if STOCHASTIC else narrow(moved, P), live)
        _write(m, top_m, awkward, state1, absmax1, signed_bounds, first, block, at, live, "signed")
        if TWO:
            _write(v, top_v, awkward, state2, absmax2, unsigned_bounds, first, block, at, live, "unsigned")
        if RULE == ADEMAMIX:
            _write(slow, top_slow, awkward, state1, absmax1, signed_bounds, slow_first, slow_block, at, live, "signed")


@triton.jit(do_not_specialize=["first_slot", "slot_count", "first_tile"], do_not_specialize_on_alignment=["slots"])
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
):
    """A program takes ROWS blocks of one slot. With `squares`, it only writes their Σp² and Σw².

    The tables and their bounds are None for float32 states.
    """
    tile, index = first_tile + tl.program_id(0), first_slot
    if SLOTS > 1:
        others = tl.arange(0, SLOTS)
        starts = tl.load(slots + (first_slot + tl.minimum(others, slot_count - 1)) * 9 + 8).to(tl.int32)
        index += tl.sum(((others < slot_count) & (starts <= tile)).to(tl.int32)) - 1
    row = slots + index * 9
    slot = (
        tl.load(row),
        tl.load(row + 1),
        tl.load(row + 2),
        tl.load(row + 3),
        tl.load(row + 4),
        tl.load(row + 5),
        tl.load(row + 6),
        tl.load(row + 7),
    )
    first, count = (tile - tl.load(row + 8)) * (ROWS * BLOCK), slot[6]
    clip = 1.0 if clips is None else tl.load(clips + index)
    if lr_at is not None:
        lr = tl.load(lr_at)
    if squares is not None:
        squares += 2 * tile
    # All arrays get the layout of the widest, so that no value passes through shared memory.
    VECTOR: tl.constexpr = 4 if signed is None else 128 // P.primitive_bitwidth
    at = tl.max_contiguous(tl.arange(0, ROWS)[:, None] * BLOCK + tl.arange(0, BLOCK), [1, VECTOR])
    aligned = (slot[0] | slot[1] | slot[2] | slot[3] | (count if RULE == ADEMAMIX else 0)) & 15 == 0
    if aligned & (first + ROWS * BLOCK <= count):
        _step_tile(
            slot,
            first,
            at,
            None,
            c,
            lr,
            clip,
            squares,
            signed,
            unsigned,
            signed_bounds,
            unsigned_bounds,
            RULE,
            P,
            G,
            SKIP_ZEROS,
            STOCHASTIC,
        )
    else:
        live = at < tl.minimum(count - first, ROWS * BLOCK).to(tl.int32)
        _step_tile(
            slot,
            first,
            at,
            live,
            c,
            lr,
            clip,
            squares,
            signed,
            unsigned,
            signed_bounds,
            unsigned_bounds,
            RULE,
            P,
            G,
            SKIP_ZEROS,
            STOCHASTIC,
        )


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
