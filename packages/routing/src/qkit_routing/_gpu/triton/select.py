"""Choosing experts: top-k of logits, and the grouped routers."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import reference
from ..._runtime.triton_launch import power_of_two, relaunch, wait_for_earlier_kernels
from ..._runtime.warning import warn_slow

SOFTMAX_OF_CHOSEN = tl.constexpr(reference.SOFTMAX_OF_CHOSEN)
SOFTMAX_OF_ALL = tl.constexpr(reference.SOFTMAX_OF_ALL)
GIVEN = tl.constexpr(-1)  # a weighting for the sort alone: x holds the weights [T, k], and no logits


@triton.jit
def _keys(x, place, inside):
    """Distinct unsigned keys, smallest for the best: the value's rank above, and the place in the low 16 bits."""
    if x.dtype == tl.float32:
        bits = x.to(tl.int32, bitcast=True).to(tl.int64)
        TOP: tl.constexpr = 0x7FFFFFFF
        INFINITY: tl.constexpr = 0x7F800000
        KEY: tl.constexpr = tl.uint64
    else:
        bits = x.to(tl.int16, bitcast=True).to(tl.int32)
        TOP: tl.constexpr = 0x7FFF
        INFINITY: tl.constexpr = 0x7C00 if x.dtype == tl.float16 else 0x7F80
        KEY: tl.constexpr = tl.uint32
    size = bits & TOP
    rank = tl.where(size > INFINITY, 0, tl.where(bits < 0, size, -size) + TOP)
    return (tl.where(inside, rank, bits * 0 + TOP + TOP).to(KEY) << 16) | place.to(KEY)


@triton.jit
def _best(keys, K: tl.constexpr, K_PAD: tl.constexpr):
    """The places of each row's K smallest keys, ascending, then 0xFFFF."""
    slot = tl.arange(0, K_PAD)[None, :]
    ids = tl.full((keys.shape[0], K_PAD), 0xFFFF, tl.int32)
    floor = tl.zeros((keys.shape[0], 1), keys.dtype)
    for j in tl.range(K, loop_unroll_factor=K if K <= 8 else 1):
        # Keys below the floor wrap round to the top, so nothing has to be struck out.
        floor += tl.min(keys - floor, 1, keep_dims=True)
        ids = tl.where(slot == j, (floor & 0xFFFF).to(tl.int32), ids)
        floor += 1
    if K > 1:
        ids = tl.sort(ids, 1)
    return ids


@triton.jit
def _load_rows(starts, real, E: tl.constexpr, E_PAD: tl.constexpr):
    """[rows, E_PAD]. Loaded in parts, a row stays with few threads, and a reduction over it needs few shuffles."""
    PARTS: tl.constexpr = min(E_PAD // 32, 4)
    expert = tl.arange(0, PARTS)[None, :, None] * (E_PAD // PARTS) + tl.arange(0, E_PAD // PARTS)[None, None, :]
    logits = tl.load(starts[:, :, None] + expert, mask=real[:, :, None] & (expert < E), other=0.0)
    return tl.reshape(logits, (starts.shape[0], E_PAD))


@triton.jit
def tile_gates(
    x, given, expert_map, limit, n_rows, rows,
    E: tl.constexpr, K: tl.constexpr, E_PAD: tl.constexpr, K_PAD: tl.constexpr, MAPPED: tl.constexpr,
    WEIGHTING: tl.constexpr,
):  # fmt: skip
    """The float32 weights and int32 ids [rows, K_PAD] of a column of rows; 0 and -1 for every dropped gate."""
    real = rows < n_rows
    if limit is not None:
        real &= rows < tl.load(limit).to(tl.int64)
    slot = tl.arange(0, K_PAD)[None, :]
    live = real & (slot < K)
    if given is None or WEIGHTING == SOFTMAX_OF_ALL:
        expert = tl.arange(0, E_PAD)[None, :]
        logits = _load_rows(x + rows.to(tl.int64) * E, real, E, E_PAD)
    if given is None:
        ids = _best(_keys(logits, expert, expert < E), K, K_PAD)
    else:
        wide = tl.load(given + rows * K + slot, mask=live, other=0).to(tl.int64)
        if expert_map is not None:
            live &= (wide >= 0) & (wide < MAPPED)
            wide = tl.load(expert_map + wide, mask=live, other=0).to(tl.int64)
        live &= (wide >= 0) & (wide < E)
        ids = wide.to(tl.int32)

    if WEIGHTING == GIVEN:
        weights = tl.load(x + rows * K + slot, mask=live, other=0.0).to(tl.float32)
    else:
        weights = tl.load(x + rows.to(tl.int64) * E + ids, mask=live, other=0.0).to(tl.float32)
    if WEIGHTING >= SOFTMAX_OF_CHOSEN:
        if WEIGHTING == SOFTMAX_OF_ALL:
            pool = tl.where(expert < E, logits.to(tl.float32), float("-inf"))
        else:
            pool = tl.where(live, weights, float("-inf"))
        top = tl.max(pool, 1, keep_dims=True)
        weights = tl.exp(weights - top) / tl.sum(tl.exp(pool - top), 1, keep_dims=True)
    return tl.where(live, weights, 0.0), tl.where(live, ids, -1)


@triton.jit
def _either(a, b):
    return a | b


@triton.jit(do_not_specialize=["tokens", "n_rows"])
def topk_kernel(
    x, given, limit, weights_out, ids_out, words_out, tokens, n_rows,
    E: tl.constexpr, K: tl.constexpr, E_PAD: tl.constexpr, K_PAD: tl.constexpr, TOKENS: tl.constexpr,
    WEIGHTING: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(PDL)
    rows, slot = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, K_PAD)[None, :]
    weights, ids = tile_gates(x, given, None, limit, n_rows, rows, E, K, E_PAD, K_PAD, 0, WEIGHTING)
    tl.store(weights_out + rows * K + slot, weights, mask=(rows < tokens) & (slot < K))
    tl.store(ids_out + rows * K + slot, ids, mask=(rows < tokens) & (slot < K))
    WORDS: tl.constexpr = (E + 31) // 32
    word = tl.arange(0, E_PAD // 32)[None, :]
    bits = tl.where(ids[:, None, :] >> 5 == word[:, :, None], 1 << (ids[:, None, :] & 31), 0)
    tl.store(
        words_out + rows.to(tl.int64) * WORDS + word, tl.reduce(bits, 2, _either), mask=(rows < tokens) & (word < WORDS)
    )


@triton.jit
def _scores(logits, top, total, SIGMOID: tl.constexpr):
    return 1 / (1 + tl.exp(-logits)) if SIGMOID else tl.exp(logits - top) / total


@triton.jit(do_not_specialize=["tokens", "scale"])
def router_kernel(
    x, bias, weights_out, ids_out, tokens, scale,
    E: tl.constexpr, K: tl.constexpr, K_PAD: tl.constexpr, TOKENS: tl.constexpr,
    GROUPS: tl.constexpr, GROUPS_PAD: tl.constexpr, SIZE_PAD: tl.constexpr, KEPT: tl.constexpr,
    SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(PDL)
    SIZE: tl.constexpr = E // GROUPS
    rows, column = (
        tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None],
        tl.arange(0, GROUPS_PAD * SIZE_PAD)[None, :],
    )
    expert = column // SIZE_PAD * SIZE + column % SIZE_PAD
    inside = (column // SIZE_PAD < GROUPS) & (column % SIZE_PAD < SIZE)
    x += rows.to(tl.int64) * E
    logits = tl.where(
        inside, tl.load(x + expert, mask=(rows < tokens) & inside, other=0.0).to(tl.float32), float("-inf")
    )
    top = tl.max(logits, 1, keep_dims=True)
    total = tl.sum(tl.exp(logits - top), 1, keep_dims=True)
    choice = _scores(logits, top, total, SIGMOID)
    if bias is not None:
        choice += tl.load(bias + expert, mask=inside, other=0.0).to(tl.float32)

    if GROUPS > 1:
        members = tl.reshape(choice, (TOKENS, GROUPS_PAD, SIZE_PAD))
        keys = tl.reshape(_keys(choice, column, inside), members.shape)
        last = tl.min(keys, 2, keep_dims=True)
        if bias is not None and SIZE > 1:
            last += 1 + tl.min(keys - last - 1, 2, keep_dims=True)
        group = tl.arange(0, GROUPS_PAD)[None, :]
        worth = _keys(tl.sum(tl.where(keys <= last, members, 0.0), 2), group, group < GROUPS)
        better = tl.sum((worth[:, None, :] < worth[:, :, None]).to(tl.int32), 2, keep_dims=True)
        choice = tl.reshape(tl.where(better < KEPT, members, float("-inf")), choice.shape)

    slot = tl.arange(0, K_PAD)[None, :]
    ids, wanted = _best(_keys(choice, expert, inside), K, K_PAD), (rows < tokens) & (slot < K)
    weights = tl.where(
        wanted, _scores(tl.load(x + ids, mask=wanted, other=0.0).to(tl.float32), top, total, SIGMOID), 0.0
    )
    if RENORMALIZE:
        weights /= tl.sum(weights, 1, keep_dims=True) + 1e-20
    tl.store(weights_out + rows * K + slot, weights * scale, mask=wanted)
    tl.store(ids_out + rows * K + slot, ids, mask=wanted)


@triton.jit(do_not_specialize=["tokens", "sentinel"])
def compact_kernel(
    values, ids, words, values_out, ids_out, tokens, sentinel,
    K: tl.constexpr, K_PAD: tl.constexpr, TOKENS: tl.constexpr, WORDS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(PDL)
    rows, slot = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, K_PAD)[None, :]
    inside = (rows < tokens) & (slot < K)
    expert = tl.load(ids + rows * K + slot, mask=inside, other=-1).to(tl.int64)
    word = tl.load(
        words + rows.to(tl.int64) * WORDS + (expert >> 5), mask=(expert >= 0) & (expert < 32 * WORDS), other=0
    )
    kept = (word >> (expert & 31).to(tl.int32)) & 1
    # Dropped entries go, in their order, behind the kept ones, so that every slot is written exactly once.
    before = tl.cumsum(kept, 1) - kept
    place = rows * K + tl.where(kept == 1, before, tl.sum(kept, 1, keep_dims=True) + slot - before)
    value = tl.load(values + rows * K + slot, mask=inside)
    if value.dtype.is_floating():
        value = tl.where(kept == 1, value.to(tl.float32), sentinel.to(tl.float32))
    else:
        value = tl.where(kept == 1, value, sentinel)
    tl.store(values_out + place, value, mask=inside)
    tl.store(ids_out + place, tl.where(kept == 1, expert, sentinel), mask=inside)


# A token's logits, and its gates, must fit a program's registers.
MOST_EXPERTS, MOST_SLOTS = 2048, 128
TILE_GATES, _TILE_LOGITS = 128, 8192
WARPS = 4


def covers(experts: int, k: int) -> bool:
    if experts > MOST_EXPERTS or k > MOST_SLOTS:
        warn_slow(f"the kernels take up to {MOST_EXPERTS} experts and k={MOST_SLOTS}: {experts} and k={k} use PyTorch")
        return False
    return True


def contiguous(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple([t if t is None else t.contiguous() for t in tensors])


@functools.cache
def tiling_for(experts: int, k: int) -> tuple[int, int, int, int, int]:
    """E, K, E_PAD, K_PAD and TOKENS. None depends on the number of tokens, so that batch sizes share builds."""
    wide, slots = max(power_of_two(experts), 32), power_of_two(k)
    return experts, k, wide, slots, max(min(TILE_GATES // slots, _TILE_LOGITS // wide), 1)


def topk(
    x: Tensor, given: Tensor | None, limit: Tensor | None, n_rows: int, k: int, weighting: int
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, experts = x.shape
    if not covers(experts, k):
        return reference.topk(x, given, limit, n_rows, k, weighting)
    tiling, words = tiling_for(experts, k), x.new_empty(tokens, (experts + 31) // 32, dtype=torch.int32)
    out = x.new_empty(tokens, k), x.new_empty(tokens, k, dtype=torch.int16), words
    tensors = *contiguous(x, given, limit), *out
    relaunch(topk_kernel, -(-tokens // tiling[4]), tensors, (tokens, n_rows), (*tiling, weighting), WARPS)
    return out


def compact(values: Tensor, ids: Tensor, words: Tensor, sentinel: int) -> tuple[Tensor, Tensor]:
    tokens, k = ids.shape
    if not k or not covers(1, k):
        return reference.compact(values, ids, words, sentinel)
    out, slots = (values.new_empty(tokens, k), ids.new_empty(tokens, k)), power_of_two(k)
    constants = k, slots, TILE_GATES // slots, words.shape[1]
    relaunch(
        compact_kernel,
        -(-tokens // constants[2]),
        (*contiguous(values, ids, words), *out),
        (tokens, sentinel),
        constants,
        WARPS,
    )
    return out


def select(
    logits: Tensor,
    bias: Tensor | None,
    k: int,
    sigmoid: bool,
    n_group: int,
    topk_group: int,
    renormalize: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    if n_group > MOST_SLOTS:  # groups are ranked pair by pair
        warn_slow(f"the kernel takes up to {MOST_SLOTS} groups: {n_group} use PyTorch")
    if n_group > MOST_SLOTS or not covers(experts, k):
        return reference.select(logits, bias, k, sigmoid, n_group, topk_group, renormalize, scale)
    groups, size = power_of_two(n_group), power_of_two(experts // n_group)
    step = max(1024 // (groups * max(size, groups)), 1)
    out = logits.new_empty(tokens, k, dtype=torch.float32), logits.new_empty(tokens, k, dtype=torch.int32)
    constants = experts, k, power_of_two(k), step, n_group, groups, size, topk_group, sigmoid, renormalize
    relaunch(
        router_kernel, -(-tokens // step), (*contiguous(logits, bias), *out), (tokens, float(scale)), constants, WARPS
    )
    return out
