"""Attention over a dense cache. Every size that a call can change is a run-time value, so none compiles anew.

Scores are in units of log 2. D is a head's width, and W that rounded up to a power of two. A token's input is ROW
heads long, with its keys from head K_AT and its values from V_AT. R features turn, by a row of TURNS angles.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime import cards
from ...._runtime.triton_launch import launch, power_of_two, wait_for_earlier_kernels
from ...parts import Attention, Cache

LOWEST = tl.constexpr(-1e30)  # for the running maximum: -inf would give NaN before a row's first key
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def rotated_heads(
    heads, live, norm, angles, eps, D: tl.constexpr, W: tl.constexpr, R: tl.constexpr, PAIRED: tl.constexpr
):
    """The heads that start at the addresses [rows, 1], normed and rotated by the angles at theirs."""
    d = tl.arange(0, W)[None, :]
    live &= d < D
    value = tl.load(heads + d, mask=live, other=0.0).to(tl.float32)
    if norm is not None:
        unit = tl.rsqrt(tl.sum(value * value, 1) / D + eps)[:, None]
        value *= unit * tl.load(norm + d % D).to(tl.float32)
    if R > 0:
        if PAIRED:
            partner, pair, is_low = (d ^ 1) % R, d % R // 2, d % 2 == 0
        else:
            partner, pair, is_low = (d + R // 2) % R, d % (R // 2), d < R // 2
        other = tl.load(heads + partner, mask=live, other=0.0).to(tl.float32)
        if norm is not None:
            other *= unit * tl.load(norm + partner).to(tl.float32)
        turned = value * tl.load(angles + pair) + tl.where(is_low, -other, other) * tl.load(angles + R // 2 + pair)
        value = tl.where(d < R, turned, value)
    return value.to(heads.dtype.element_ty)


@triton.jit
def normed_values(at, live, eps, D: tl.constexpr, NORMS: tl.constexpr):
    v = tl.load(at, mask=live, other=0.0)
    if NORMS:
        wide = v.to(tl.float32)
        v = (wide * tl.rsqrt(tl.sum(wide * wide, 1) / D + eps)[:, None]).to(v.dtype)
    return v


@triton.jit
def store_result(out, result, queries, live, D: tl.constexpr, GATED: tl.constexpr):
    if GATED:
        result *= tl.sigmoid(tl.load(queries + D, mask=live, other=0.0).to(tl.float32))
    tl.store(out, result, mask=live)


@triton.jit
def _first_place(slots, row, kv_head, capacity, KV_HEADS: tl.constexpr):
    return (tl.load(slots + row).to(tl.int64) * KV_HEADS + kv_head) * capacity


@triton.jit
def places_of(first, places, TILE: tl.constexpr, WRAPS: tl.constexpr):
    """Of TILE positions from `first` on, in a ring of that many places. It WRAPS only if there is a window."""
    place = (first % places if WRAPS else first) + tl.arange(0, TILE)
    return tl.where(place < places, place, place - places) if WRAPS else place


@triton.jit
def _attend_tile(
    q, keys, values, place, is_there, visible, scale, row_max, row_sum, sums, D: tl.constexpr, W: tl.constexpr
):
    """One tile of the running softmax."""
    d = tl.arange(0, W)[None, :]
    at, live = place[:, None] * D + d, is_there[:, None] & (d < D)
    k, v = tl.load(keys + at, mask=live, other=0.0), tl.load(values + at, mask=live, other=0.0)
    scores = tl.where(visible, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, -float("inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
    sums = tl.dot(weights.to(v.dtype), v, sums * rescale[:, None], input_precision="ieee")
    return new_max, row_sum * rescale + tl.sum(weights, 1), sums


@triton.jit(do_not_specialize=["tokens", "capacity"])
def store_kernel(
    qkv, keys, values, angles, slots, filled, padding, k_norm, eps, tokens, capacity,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, W: tl.constexpr, ROW: tl.constexpr,
    K_AT: tl.constexpr, V_AT: tl.constexpr, R: tl.constexpr, TURNS: tl.constexpr, PAIRED: tl.constexpr,
    GATED: tl.constexpr, NORMS: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    owner = tl.program_id(0).to(tl.int64)  # a sequence's key head
    sequence, token = owner // KV_HEADS, tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    wait_for_earlier_kernels(PDL)
    slot, d = tl.load(filled + sequence) + tl.minimum(token, tokens - 1), tl.arange(0, W)[None, :]
    heads = qkv + ((sequence * tokens + token) * ROW + owner % KV_HEADS) * D
    turn = angles + tl.maximum(slot - tl.load(padding + sequence), 0) * TURNS
    at, live = (
        (_first_place(slots, sequence, owner % KV_HEADS, capacity, KV_HEADS) + slot % capacity) * D + d,
        (token < tokens) & (d < D),
    )
    tl.store(keys + at, rotated_heads(heads + K_AT * D, live, k_norm, turn, eps, D, W, R, PAIRED), mask=live)
    tl.store(values + at, normed_values(heads + V_AT * D + d, live, eps, D, NORMS), mask=live)


@triton.jit(do_not_specialize=["tokens", "capacity", "window"])
def prefill_kernel(
    qkv, out, keys, values, angles, slots, filled, padding, sinks, q_norm, eps, scale, tokens, capacity, window,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, W: tl.constexpr, ROW: tl.constexpr,
    K_AT: tl.constexpr, V_AT: tl.constexpr, R: tl.constexpr, TURNS: tl.constexpr, PAIRED: tl.constexpr,
    GATED: tl.constexpr, NORMS: tl.constexpr, WRAPS: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS tokens of one head, after `store_kernel`. The last tokens see most, so they go first."""
    sequence, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * ROWS
    token, d = first + tl.arange(0, ROWS)[:, None], tl.arange(0, W)[None, :]
    wait_for_earlier_kernels(PDL)
    before, start = tl.load(filled + sequence), tl.load(padding + sequence)
    position, live = before + tl.minimum(token, tokens - 1), (token < tokens) & (d < D)
    heads = qkv + ((sequence * tokens + token) * ROW + head * (2 if GATED else 1)) * D
    q = rotated_heads(heads, live, q_norm, angles + tl.maximum(position - start, 0) * TURNS, eps, D, W, R, PAIRED)
    base = _first_place(slots, sequence, head // (HEADS // KV_HEADS), capacity, KV_HEADS) * D

    row_max, row_sum = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        row_max, row_sum = row_sum + tl.load(sinks + head).to(tl.float32) * LOG2_E, row_sum + 1
    sums, end = tl.zeros([ROWS, W], tl.float32), before + tl.minimum(first + ROWS, tokens)
    oldest = tl.minimum(tl.maximum(start, position - window + 1), position)  # padding sees only itself
    for tile in range(tl.minimum(tl.maximum(start, before + first - window + 1), before + first), end, TILE):
        slot, at = tile + tl.arange(0, TILE), places_of(tile, capacity, TILE, WRAPS)
        visible = (slot[None, :] >= oldest) & (slot[None, :] <= position)
        row_max, row_sum, sums = _attend_tile(
            q, keys + base, values + base, at, slot < end, visible, scale, row_max, row_sum, sums, D, W
        )
    place = out + ((sequence * tokens + token) * HEADS + head) * D + d
    store_result(place, sums / row_sum[:, None], heads + d, live, D, GATED)


@triton.jit(do_not_specialize=["capacity", "window"])
def decode_kernel(
    qkv, out, keys, values, angles, slots, filled, padding, sinks, q_norm, k_norm, partial, arrivals,
    eps, scale, capacity, window,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, W: tl.constexpr, ROW: tl.constexpr,
    K_AT: tl.constexpr, V_AT: tl.constexpr, R: tl.constexpr, TURNS: tl.constexpr, PAIRED: tl.constexpr,
    GATED: tl.constexpr, NORMS: tl.constexpr, WRAPS: tl.constexpr, STORES: tl.constexpr, MEMBERS: tl.constexpr,
    TILE: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One new token a sequence, in one launch. A program takes the queries of one key head over one span of the past.

    The first span's also stores the new key and value, and starts from them. The last to finish adds up the spans, in
    a fixed order. `partial` is [programs, MEMBERS, W + 4]: the weighted values, `row_max` and `row_sum`.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    STRIDE: tl.constexpr = 2 * D if GATED else D
    ROWS: tl.constexpr = max(MEMBERS, 16)
    owner, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sequence, kv_head = owner // KV_HEADS, owner % KV_HEADS
    member, d = tl.arange(0, ROWS), tl.arange(0, W)[None, :]
    wait_for_earlier_kernels(PDL)
    position, start = tl.load(filled + sequence), tl.load(padding + sequence)
    base = _first_place(slots, sequence, kv_head, capacity, KV_HEADS) * D
    oldest = tl.minimum(tl.maximum(start, position - window + 1), position)
    stored = position if STORES else position + 1
    span = tl.maximum(tl.cdiv(stored - oldest, tl.num_programs(1) * TILE), 1) * TILE
    spans = tl.maximum(tl.cdiv(stored - oldest, span), 1)
    if split < spans:
        row, turn = qkv + sequence * ROW * D, angles + tl.maximum(position - start, 0) * TURNS
        live = (member[:, None] < GROUP) & (d < D)
        queries = row + kv_head * GROUP * STRIDE
        q = rotated_heads(queries + member[:, None] * STRIDE, live, q_norm, turn, eps, D, W, R, PAIRED)
        if STORES:
            k = rotated_heads(row + (K_AT + kv_head) * D, d < D, k_norm, turn, eps, D, W, R, PAIRED)
            v = normed_values(row + (V_AT + kv_head) * D + d, d < D, eps, D, NORMS)
            score = tl.sum(q.to(tl.float32) * k.to(tl.float32), 1) * scale
        else:  # the first stored key outweighs it altogether
            v, score = tl.zeros([1, W], tl.float32), tl.full([ROWS], LOWEST, tl.float32)
        sink = tl.full([ROWS], LOWEST, tl.float32)
        if sinks is not None:
            sink = tl.load(sinks + kv_head * GROUP + member % GROUP).to(tl.float32) * LOG2_E
        row_max = tl.maximum(score, sink)
        weight = tl.where(split == 0, tl.exp2(score - row_max), 0.0)
        row_sum, sums = weight + tl.where(split == 0, tl.exp2(sink - row_max), 0.0), weight[:, None] * v.to(tl.float32)

        end = tl.minimum(oldest + (split + 1) * span, stored)
        for tile in range(oldest + split * span, end, TILE):
            is_there, at = tile + tl.arange(0, TILE) < end, places_of(tile, capacity, TILE, WRAPS)
            row_max, row_sum, sums = _attend_tile(
                q, keys + base, values + base, at, is_there, is_there[None, :], scale, row_max, row_sum, sums, D, W
            )
        if STORES:  # noqa: SIM102 (the first is decided as the kernel is compiled)
            if split == 0:
                tl.store(keys + base + position % capacity * D + d, k, mask=d < D)
                tl.store(values + base + position % capacity * D + d, v, mask=d < D)

        if spans == 1:
            place = out + (owner * GROUP + member[:, None]) * D + d
            store_result(place, sums / row_sum[:, None], queries + member[:, None] * STRIDE + d, live, D, GATED)
        else:
            all_spans = partial + owner * tl.num_programs(1) * MEMBERS * (W + 4)
            mine = all_spans + (split * MEMBERS + member) * (W + 4)
            tl.store(mine[:, None] + d, sums, mask=member[:, None] < GROUP)
            tl.store(mine + W, row_max, mask=member < GROUP)
            tl.store(mine + W + 1, row_sum, mask=member < GROUP)
            tl.debug_barrier()
            if tl.atomic_add(arrivals + owner, 1, sem="acq_rel") == spans - 1:
                tl.store(arrivals + owner, 0)
                _add_spans(all_spans, spans, out + owner * GROUP * D, queries, GROUP, D, W, MEMBERS, SPLITS, GATED)


@triton.jit
def _add_spans(
    partial, spans, out, queries, GROUP: tl.constexpr, D: tl.constexpr, W: tl.constexpr, MEMBERS: tl.constexpr,
    SPLITS: tl.constexpr, GATED: tl.constexpr,
):  # fmt: skip
    split, member, d = tl.arange(0, SPLITS)[:, None], tl.arange(0, MEMBERS), tl.arange(0, W)[None, :]
    each, live = partial + (split * MEMBERS + member[None, :]) * (W + 4), (split < spans) & (member[None, :] < GROUP)
    sums = tl.load(each[:, :, None] + d[None, :, :], mask=live[:, :, None], other=0.0, cache_modifier=".cg")
    row_max = tl.load(each + W, mask=live, other=LOWEST, cache_modifier=".cg")
    row_sum = tl.load(each + W + 1, mask=live, other=0.0, cache_modifier=".cg")
    rescale = tl.exp2(row_max - tl.max(row_max, 0)[None, :])
    result = tl.sum(sums * rescale[:, :, None], 0) / tl.sum(row_sum * rescale, 0)[:, None]
    at, is_real = member[:, None] * D + d, (member[:, None] < GROUP) & (d < D)
    store_result(out + at, result, queries + member[:, None] * D + at, is_real, D, GATED)


# Keys in a tile, warps and stages, for 16-bit heads up to 128 wide. The prefill's tiles are of PREFILL_ROWS tokens.
DECODE, PREFILL, PREFILL_ROWS = (64, 4, 2), (64, 4, 3), 64
PROGRAMS_PER_PROCESSOR = 2
# For a cache so short that a processor gets one such tile at most. Waiting for memory once beats a pipeline there.
SHORT_DECODE = 256, 8, 1


def _fitted(tiling: tuple[int, int, int], head_bytes: int) -> tuple[int, dict[str, int]]:
    """The keys in a tile, and Triton's options. Wider heads take smaller tiles, which keeps their sums in registers."""
    tile, warps, stages = tiling
    if head_bytes > 256:
        tile, stages = max(tile * 256 // head_bytes, 16), min(stages, 2 if head_bytes <= 1024 else 1)
    return tile, {"num_warps": warps, "num_stages": stages}


def attend(qkv: Tensor, attention: Attention, states: Tensor, cache: Cache) -> Tensor:
    heads, kv_heads, width, scale, window, sinks, q_norm, k_norm, eps = attention[:9]
    (batch, tokens, _), qkv, capacity = qkv.shape, qkv.contiguous(), states.shape[3]
    out, padded = qkv.new_empty(batch, tokens, heads * width), max(power_of_two(width), 16)
    rotated, stores = attention.turning, attention.shares is None
    cached = *states, cache.angles[:, attention.table :], cache.slots, cache.filled, cache.padding
    layout = heads, kv_heads, width, padded, qkv.shape[2] // width, *attention.places, rotated, cache.angles.shape[1]
    sizes = *layout, attention.paired, attention.gated, attention.norms_values
    scale *= math.log2(math.e)
    if tokens > 1:
        grid, numbers = (batch * kv_heads, -(-tokens // 16)), (tokens, capacity)
        if stores:
            launch(store_kernel, grid, qkv, *cached, k_norm, eps, *numbers, *sizes, 16, num_stages=1)
        tile, options = _fitted(PREFILL, padded * qkv.itemsize)
        rows = PREFILL_ROWS if qkv.itemsize == 2 and padded <= 256 else 16
        arguments = qkv, out, *cached, sinks, q_norm, eps, scale, *numbers, window, *sizes, attention.slides, rows, tile
        launch(prefill_kernel, (batch * heads, -(-tokens // rows)), *arguments, **options)
        return out
    card, members = cards.card_of(qkv.device), power_of_two(heads // kv_heads)
    most = max(min(8192 // (members * padded), 16), 1)  # whose sums one program can hold
    tile, options = _fitted(SHORT_DECODE, padded * qkv.itemsize)
    splits = -(-capacity // tile)
    if qkv.itemsize > 2 or members > 16 or splits > min(card.processors // (batch * kv_heads), most):
        tile, options = _fitted(DECODE, padded * qkv.itemsize)
        splits = max(min(PROGRAMS_PER_PROCESSOR * card.processors // (batch * kv_heads), most), 1)
        if batch * kv_heads * splits <= card.processors and padded * qkv.itemsize <= 512:
            options["num_stages"] = 3  # a lone program on a processor needs more loads in flight
    partial = qkv.new_empty(batch * kv_heads * splits, members, padded + 4, dtype=torch.float32)
    tensors = qkv, out, *cached, sinks, q_norm, k_norm, partial, cache.arrivals
    arguments = *tensors, eps, scale, capacity, window, *sizes, attention.slides, stores, members, tile, most
    launch(decode_kernel, (batch * kv_heads, splits), *arguments, **options)
    return out
