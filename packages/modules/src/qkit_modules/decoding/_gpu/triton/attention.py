"""Attention over the static cache. Every size that a call can change is a run-time value, so none compiles anew.

Scores are in units of log 2. D is a head's width, and W that rounded up to a power of two.
"""

import triton
import triton.language as tl

from .steps import begin

LOWEST = tl.constexpr(-1e30)  # for the running maximum: -inf would give NaN before a row's first key
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _rotated(heads, live, norm, angles, eps, D: tl.constexpr, W: tl.constexpr):
    """The heads that start at the addresses [rows, 1], normed and rotated by the angles at theirs."""
    d = tl.arange(0, W)[None, :]
    live &= d < D
    partner, pair = (d + D // 2) % D, d % (D // 2)
    own = tl.load(heads + d, mask=live, other=0.0).to(tl.float32)
    other = tl.load(heads + partner, mask=live, other=0.0).to(tl.float32)
    if norm is not None:
        unit = tl.rsqrt(tl.sum(own * own, 1) / D + eps)[:, None]
        own *= unit * tl.load(norm + d % D).to(tl.float32)
        other *= unit * tl.load(norm + partner).to(tl.float32)
    turned = own * tl.load(angles + pair) + tl.where(d < D // 2, -other, other) * tl.load(angles + D // 2 + pair)
    return turned.to(heads.dtype.element_ty)


@triton.jit
def _absorb(q, keys, values, slot, end, visible, scale, peak, mass, sums, D: tl.constexpr, W: tl.constexpr):
    """One tile of the running softmax."""
    d = tl.arange(0, W)[None, :]
    at, live = slot[:, None] * D + d, (slot[:, None] < end) & (d < D)
    k, v = tl.load(keys + at, mask=live, other=0.0), tl.load(values + at, mask=live, other=0.0)
    scores = tl.where(visible, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, -float("inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    shares, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    sums = tl.dot(shares.to(v.dtype), v, sums * fade[:, None], input_precision="ieee")
    return higher, mass * fade + tl.sum(shares, 1), sums


@triton.jit(do_not_specialize=["tokens", "capacity"])
def store_kernel(
    qkv, keys, values, angles, filled, padding, k_norm, eps, tokens, capacity,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, W: tl.constexpr, ROWS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    owner = tl.program_id(0).to(tl.int64)  # a sequence's key head
    sequence, token = owner // KV_HEADS, tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    begin(EARLY)
    slot, d = tl.load(filled) + tl.minimum(token, tokens - 1), tl.arange(0, W)[None, :]
    heads = qkv + ((sequence * tokens + token) * (HEADS + 2 * KV_HEADS) + HEADS + owner % KV_HEADS) * D
    turn = angles + tl.maximum(slot - tl.load(padding + sequence), 0) * D
    at, live = (owner * capacity + slot) * D + d, (token < tokens) & (d < D)
    tl.store(keys + at, _rotated(heads, live, k_norm, turn, eps, D, W), mask=live)
    tl.store(values + at, tl.load(heads + KV_HEADS * D + d, mask=live), mask=live)


@triton.jit(do_not_specialize=["tokens", "capacity", "window"])
def prefill_kernel(
    qkv, out, keys, values, angles, filled, padding, sinks, q_norm, eps, scale, tokens, capacity, window,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, W: tl.constexpr, ROWS: tl.constexpr,
    TILE: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS tokens of one head, after `store_kernel`. The last tokens see most, so they go first."""
    sequence, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * ROWS
    token, d = first + tl.arange(0, ROWS)[:, None], tl.arange(0, W)[None, :]
    begin(EARLY)
    before, start = tl.load(filled), tl.load(padding + sequence)
    own, live = before + tl.minimum(token, tokens - 1), (token < tokens) & (d < D)
    heads = qkv + ((sequence * tokens + token) * (HEADS + 2 * KV_HEADS) + head) * D
    q = _rotated(heads, live, q_norm, angles + tl.maximum(own - start, 0) * D, eps, D, W)
    base = (sequence * KV_HEADS + head // (HEADS // KV_HEADS)) * capacity * D

    peak, mass = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        peak, mass = mass + tl.load(sinks + head).to(tl.float32) * LOG2_E, mass + 1
    sums, end = tl.zeros([ROWS, W], tl.float32), before + tl.minimum(first + ROWS, tokens)
    oldest = tl.minimum(tl.maximum(start, own - window + 1), own)  # padding sees only itself
    for tile in range(tl.minimum(tl.maximum(start, before + first - window + 1), before + first), end, TILE):
        slot = tile + tl.arange(0, TILE)
        visible = (slot[None, :] >= oldest) & (slot[None, :] <= own)
        peak, mass, sums = _absorb(q, keys + base, values + base, slot, end, visible, scale, peak, mass, sums, D, W)
    tl.store(out + ((sequence * tokens + token) * HEADS + head) * D + d, sums / mass[:, None], mask=live)


@triton.jit(do_not_specialize=["capacity", "window"])
def decode_kernel(
    qkv, out, keys, values, angles, filled, padding, sinks, q_norm, k_norm, partial, arrivals,
    eps, scale, capacity, window,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, W: tl.constexpr, MEMBERS: tl.constexpr,
    TILE: tl.constexpr, SPLITS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """One new token a sequence, in one launch. A program takes the queries of one key head over one span of the past.

    The first span's also stores the new key and value, and starts from them. The last to finish adds up the spans, in
    a fixed order. `partial` is [programs, MEMBERS, W + 4]: the sums, the maximum and the mass.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    ROWS: tl.constexpr = max(MEMBERS, 16)
    owner, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sequence, kv_head = owner // KV_HEADS, owner % KV_HEADS
    member, d = tl.arange(0, ROWS), tl.arange(0, W)[None, :]
    begin(EARLY)
    own, start = tl.load(filled), tl.load(padding + sequence)
    oldest = tl.minimum(tl.maximum(start, own - window + 1), own)
    span = tl.maximum(tl.cdiv(own - oldest, tl.num_programs(1) * TILE), 1) * TILE
    spans = tl.maximum(tl.cdiv(own - oldest, span), 1)
    if split < spans:
        row, turn = qkv + sequence * (HEADS + 2 * KV_HEADS) * D, angles + tl.maximum(own - start, 0) * D
        live, base = (member[:, None] < GROUP) & (d < D), owner * capacity * D
        q = _rotated(row + (kv_head * GROUP + member[:, None]) * D, live, q_norm, turn, eps, D, W)
        k = _rotated(row + (HEADS + kv_head) * D, d < D, k_norm, turn, eps, D, W)
        v = tl.load(row + (HEADS + KV_HEADS + kv_head) * D + d, mask=d < D, other=0.0)
        score = tl.sum(q.to(tl.float32) * k.to(tl.float32), 1) * scale
        sink = tl.full([ROWS], LOWEST, tl.float32)
        if sinks is not None:
            sink = tl.load(sinks + kv_head * GROUP + member % GROUP).to(tl.float32) * LOG2_E
        peak = tl.maximum(score, sink)
        share = tl.where(split == 0, tl.exp2(score - peak), 0.0)
        mass, sums = share + tl.where(split == 0, tl.exp2(sink - peak), 0.0), share[:, None] * v.to(tl.float32)

        end = tl.minimum(oldest + (split + 1) * span, own)
        for tile in range(oldest + split * span, end, TILE):
            slot = tile + tl.arange(0, TILE)
            visible = slot[None, :] < end
            peak, mass, sums = _absorb(q, keys + base, values + base, slot, end, visible, scale, peak, mass, sums, D, W)
        if split == 0:
            tl.store(keys + base + own * D + d, k, mask=d < D)
            tl.store(values + base + own * D + d, v, mask=d < D)

        if spans == 1:
            tl.store(out + (owner * GROUP + member[:, None]) * D + d, sums / mass[:, None], mask=live)
        else:
            all_spans = partial + owner * tl.num_programs(1) * MEMBERS * (W + 4)
            mine = all_spans + (split * MEMBERS + member) * (W + 4)
            tl.store(mine[:, None] + d, sums, mask=member[:, None] < GROUP)
            tl.store(mine + W, peak, mask=member < GROUP)
            tl.store(mine + W + 1, mass, mask=member < GROUP)
            tl.debug_barrier()
            if tl.atomic_add(arrivals + owner, 1, sem="acq_rel") == spans - 1:
                tl.store(arrivals + owner, 0)
                _add_spans(all_spans, spans, out + owner * GROUP * D, GROUP, D, W, MEMBERS, SPLITS)


@triton.jit
def _add_spans(
    partial, spans, out, GROUP: tl.constexpr, D: tl.constexpr, W: tl.constexpr, MEMBERS: tl.constexpr,
    SPLITS: tl.constexpr,
):  # fmt: skip
    split, member, d = tl.arange(0, SPLITS)[:, None], tl.arange(0, MEMBERS), tl.arange(0, W)[None, :]
    each, live = partial + (split * MEMBERS + member[None, :]) * (W + 4), (split < spans) & (member[None, :] < GROUP)
    sums = tl.load(each[:, :, None] + d[None, :, :], mask=live[:, :, None], other=0.0, cache_modifier=".cg")
    peak = tl.load(each + W, mask=live, other=LOWEST, cache_modifier=".cg")
    mass = tl.load(each + W + 1, mask=live, other=0.0, cache_modifier=".cg")
    fade = tl.exp2(peak - tl.max(peak, 0)[None, :])
    result = tl.sum(sums * fade[:, :, None], 0) / tl.sum(mass * fade, 0)[:, None]
    tl.store(out + member[:, None] * D + d, result, mask=(member[:, None] < GROUP) & (d < D))
