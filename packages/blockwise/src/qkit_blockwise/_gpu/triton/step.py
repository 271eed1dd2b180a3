# ruff: noqa: RET505 (Triton compiles what follows a return in a branch)
"""Optimizer steps on many tensors in one launch. `_rules.py` names the numbers and lays out the slots."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import _rules
from ..._rules import Batch
from ..._tables import builtin
from .codes import builtin_search, fetch, launch, magnitude, narrow, nearest, normalize, put, to_bfloat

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
def _read(address, scales, table, tile, ALIGNED: tl.constexpr, ZERO: tl.constexpr):
    """A state's values; 0 where they are not live. ZERO is the code of 0."""
    _, _, live, blocks, _ = tile
    if table is None:
        return tl.load(_pointers(address, tile, tl.float32, ALIGNED), live, 0.0)
    else:
        codes = tl.load(_pointers(address, tile, tl.uint8, ALIGNED), live, ZERO).to(tl.int32)
        scale = fetch(scales.to(tl.pointer_type(tl.float32)) + blocks)
        return fetch(table + codes) * scale[:, None]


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


@triton.jit
def _find_slot(slots, count, program):
    """The last slot whose first program is not after this one."""
    index = tl.zeros((), tl.int32)
    while count > 1:
        half = count // 2
        index += tl.where(tl.load(slots + (index + half) * 9 + 8) <= program, half, 0)
        count -= half
    return index


@triton.jit(do_not_specialize=["slot_count"])
def step_kernel(
    slots, slot_count, c, lr, lr_at, clips, squares, signed, unsigned, signed_bounds, unsigned_bounds,
    RULE: tl.constexpr, P: tl.constexpr, G: tl.constexpr, SKIP_ZEROS: tl.constexpr, STOCHASTIC: tl.constexpr,
    ROWS: tl.constexpr, LAPS: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """A program takes LAPS tiles of ROWS blocks of one slot. With `squares`, it only writes their Σp² and Σw².

    The tables and their bounds are None for float32 states. ALIGNED says that addresses and counts are multiples of 16.
    """
    TWO: tl.constexpr = RULE <= ADEMAMIX
    # All arrays get the layout of the widest, so that no value passes through shared memory.
    VECTOR: tl.constexpr = 4 if signed is None else 128 // P.primitive_bitwidth
    program = tl.program_id(0).to(tl.int64)
    index = _find_slot(slots, slot_count, program)
    slot = slots + index * 9
    p_at, g_at, state1, state2 = tl.load(slot), tl.load(slot + 1), tl.load(slot + 2), tl.load(slot + 3)
    absmax1, absmax2, count, seed = tl.load(slot + 4), tl.load(slot + 5), tl.load(slot + 6), tl.load(slot + 7)
    state3, absmax3 = state1 + count * (4 if signed is None else 1), absmax1 + tl.cdiv(count, BLOCK) * 4
    rate = lr if lr_at is None else tl.load(lr_at)
    shrink, stride = 1 - rate * c[2], rate * c[3] * (1.0 if clips is None else tl.load(clips + index))
    begin = (program - tl.load(slot + 8)) * (LAPS * ROWS * BLOCK)
    p_squares, w_squares = tl.zeros((ROWS, BLOCK), tl.float64), tl.zeros((ROWS, BLOCK), tl.float64)

    for lap in range(tl.minimum(tl.cdiv(count - begin, ROWS * BLOCK), LAPS).to(tl.int32)):
        tile = _locate(begin + lap * (ROWS * BLOCK), count, ROWS, VECTOR, ALIGNED)
        first, at, live = tile[0], tile[1], tile[2]
        weights = _pointers(p_at, tile, P, ALIGNED)
        p = tl.load(weights, live, 0.0).to(tl.float32)
        grad = tl.load(_pointers(g_at, tile, G, ALIGNED), live, 0.0).to(tl.float32)
        old_m = _read(state1, absmax1, signed, tile, ALIGNED, 127)
        old_v = _read(state2, absmax2, unsigned, tile, ALIGNED, 0) if TWO else tl.zeros_like(p)
        old_slow = _read(state3, absmax3, signed, tile, ALIGNED, 127) if RULE == ADEMAMIX else tl.zeros_like(p)
        w, m, v, slow = _advance(c[0] * grad + c[1] * p, old_m, old_v, old_slow, c, RULE)
        if squares is not None:
            wide_p, wide_w = (
                p.to(tl.float64),
                tl.where(live & (grad != 0) if SKIP_ZEROS else live, w, 0.0).to(tl.float64),
            )
            p_squares, w_squares = tl.fma(wide_p, wide_p, p_squares), tl.fma(wide_w, wide_w, w_squares)
        else:
            moved = p * shrink - stride * w
            if SKIP_ZEROS:
                skip = grad == 0
                moved, m = tl.where(skip, p, moved), tl.where(skip, old_m, m)
                v, slow = tl.where(skip, old_v, v), tl.where(skip, old_slow, slow)
            if signed is not None:  # one state that is not finite would ruin its block's scale
                kept = (tl.abs(m) < float("inf")) & (tl.abs(v) < float("inf")) & (tl.abs(slow) < float("inf"))
                m, v, slow = tl.where(kept, m, 0.0), tl.where(kept, v, 0.0), tl.where(kept, slow, 0.0)
            tl.store(weights, to_bfloat(moved, _noise(seed, first + at)) if STOCHASTIC else narrow(moved, P), live)
            _write(m, state1, absmax1, signed_bounds, tile, ALIGNED, "signed")
            if TWO:
                _write(v, state2, absmax2, unsigned_bounds, tile, ALIGNED, "unsigned")
            if RULE == ADEMAMIX:
                _write(slow, state3, absmax3, signed_bounds, tile, ALIGNED, "signed")
    if squares is not None:
        tl.store(squares + 2 * program, tl.sum(p_squares))
        tl.store(squares + 2 * program + 1, tl.sum(w_squares))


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


# Values that a program holds at a time and its warps, and how many such tiles it takes in turn.
STEP_TILE, STEP_LAPS = (512, 2), 4
_TRITON_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def _step(batch: Batch, clips: Tensor | None, measure: bool) -> Tensor | None:
    (tile, warps), first = STEP_TILE, batch.slots.p[0]
    table, tiles = batch.tiled(tile * STEP_LAPS)
    device, count = first.device, len(table)
    if count == 1:
        launch(slot_kernel, 1, 1, slots := first.new_empty(9, dtype=torch.int64), *table[0, :8].tolist())
    else:  # from pinned memory, the host does not wait for the copy
        slots = torch.from_numpy(table)
        slots = slots.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else slots
    tables: list[Tensor | None] = [None] * 4
    if batch.slots.absmax1 is not None:
        kinds = "signed", "unsigned"
        tables = [*(builtin(kind, device) for kind in kinds), *(builtin_search(kind, device)[0] for kind in kinds)]
    squares = slots.new_empty(tiles, 2, dtype=torch.float64) if measure else None
    rates = (0.0, batch.lr) if isinstance(batch.lr, Tensor) else (float(batch.lr), None)
    common = tuple(batch.coefficients), *rates, clips, squares, *tables, batch.rule
    dtypes = _TRITON_TYPES[first.dtype], _TRITON_TYPES[batch.slots.g[0].dtype]
    constants = *dtypes, batch.skip_zeros, batch.slots.seeds is not None, tile // _rules.BLOCK, STEP_LAPS
    aligned = not np.bitwise_or.reduce(table[:, [0, 1, 2, 3, 6]], None) % 16
    launch(step_kernel, tiles, warps, slots, count, *common, *constants, aligned)
    if squares is None:
        return None
    totals = squares.new_empty(count, 2)
    launch(sum_squares_kernel, count, 8, slots, count, tiles, squares, totals, 2048)
    return totals


def step_squares(batch: Batch) -> Tensor | None:
    return _step(batch, None, True)


def step(batch: Batch, clips: Tensor | None) -> None:
    _step(batch, clips, False)
