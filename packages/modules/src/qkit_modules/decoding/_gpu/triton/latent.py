"""DeepSeek's attention over the cache of latent vectors. C is their rank, and R the rotated features that follow each.

CW and RW are those rounded up to powers of two. Scores are in units of log 2.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime import cards
from ...._runtime.triton_launch import launch, power_of_two, wait_for_earlier_kernels
from ...parts import Cache, Latent
from .attention import LOWEST, rotated_heads

_HEADS, _MOST_SPLITS = 16, 16  # heads in a program, and spans of the past in a decoding step


@triton.jit(do_not_specialize=["tokens", "capacity"])
def store_latent_kernel(
    kv, states, angles, slots, filled, padding, norm, eps, tokens, capacity,
    C: tl.constexpr, CW: tl.constexpr, R: tl.constexpr, RW: tl.constexpr, TURNS: tl.constexpr, PAIRED: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    row, c, r = tl.program_id(0).to(tl.int64), tl.arange(0, CW)[None, :], tl.arange(0, RW)[None, :]
    wait_for_earlier_kernels(PDL)
    sequence, source = row // tokens, kv + row * (C + R)
    position = tl.load(filled + sequence) + row % tokens
    turn = angles + tl.maximum(position - tl.load(padding + sequence), 0) * TURNS
    place = states + (tl.load(slots + sequence).to(tl.int64) * capacity + position) * (C + R)
    tl.store(place + c, rotated_heads(source, c < C, norm, turn, eps, C, CW, 0, False), mask=c < C)
    tl.store(place + C + r, rotated_heads(source + C, r < R, None, turn, eps, R, RW, R, PAIRED), mask=r < R)


@triton.jit(do_not_specialize=["rows", "tokens", "capacity"])
def latent_kernel(
    absorbed, q, states, angles, slots, filled, padding, out, weights, scale, rows, tokens, capacity,
    C: tl.constexpr, CW: tl.constexpr, R: tl.constexpr, RW: tl.constexpr, TURNS: tl.constexpr, PAIRED: tl.constexpr,
    HEADS: tl.constexpr, D: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes GROUP heads of one token over one span of the past. `weights` gets each span's log-sum."""
    GROUPS: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    row, split = rows - 1 - (tl.program_id(0) // GROUPS).to(tl.int64), tl.program_id(1)
    head = tl.program_id(0) % GROUPS * GROUP + tl.arange(0, GROUP)[:, None]
    c, r, sequence = tl.arange(0, CW)[None, :], tl.arange(0, RW)[None, :], row // tokens
    wait_for_earlier_kernels(PDL)
    position, start = tl.load(filled + sequence) + (row % tokens).to(tl.int32), tl.load(padding + sequence)
    own, live = head.to(tl.int64) * rows + row, (head < HEADS) & (c < C)
    q_main = tl.load(absorbed + own * C + c, mask=live, other=0.0)
    turn = angles + tl.maximum(position - start, 0) * TURNS
    q_end = rotated_heads(
        q + (row * HEADS + head + 1) * D - R, (head < HEADS) & (r < R), None, turn, 0.0, R, RW, R, PAIRED
    )

    oldest, past = tl.minimum(start, position), states + tl.load(slots + sequence).to(tl.int64) * capacity * (C + R)
    span = tl.cdiv(position + 1 - oldest, tl.num_programs(1) * TILE) * TILE
    end = tl.minimum(oldest + (split + 1) * span, position + 1)
    row_max, row_sum = tl.full([GROUP], LOWEST, tl.float32), tl.zeros([GROUP], tl.float32)
    sums = tl.zeros([GROUP, CW], tl.float32)
    for tile in range(oldest + split * span, end, TILE):
        slot = tile + tl.arange(0, TILE)
        at, is_there = past + slot[:, None].to(tl.int64) * (C + R), slot[:, None] < end
        main = tl.load(at + c, mask=is_there & (c < C), other=0.0)
        ends = tl.load(at + C + r, mask=is_there & (r < R), other=0.0)
        scores = tl.dot(q_main, tl.trans(main), input_precision="ieee")
        scores = tl.dot(q_end, tl.trans(ends), scores, input_precision="ieee")
        scores = tl.where(slot[None, :] < end, scores * scale, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        shares, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        sums = tl.dot(shares.to(main.dtype), main, sums * rescale[:, None], input_precision="ieee")
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(shares, 1)
    own, row_sum = own * tl.num_programs(1) + split, tl.maximum(row_sum, 1.0)  # only an empty span's is less
    tl.store(out + own * C + c, sums / row_sum[:, None], mask=live)
    if weights is not None:
        tl.store(weights + own, (row_max + tl.log2(row_sum))[:, None], mask=head < HEADS)


@triton.jit(do_not_specialize=["splits"])
def join_spans_kernel(
    means, weights, out, splits, C: tl.constexpr, CW: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr
):
    own, split, c = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, CW)
    wait_for_earlier_kernels(PDL)
    logs = tl.load(weights + own * splits + split, mask=split < splits, other=LOWEST)
    live, shares = (split[:, None] < splits) & (c[None, :] < C), tl.exp2(logs - tl.max(logs))
    parts = tl.load(means + (own * splits + split[:, None]) * C + c[None, :], mask=live, other=0.0)
    tl.store(out + own * C + c, tl.sum(parts * shares[:, None], 0) / tl.sum(shares), mask=c < C)


def attend_latent(absorbed: Tensor, q: Tensor, kv: Tensor, latent: Latent, states: Tensor, cache: Cache) -> Tensor:
    (heads, batch, tokens, rank), capacity, absorbed = absorbed.shape, states.shape[1], absorbed.contiguous()
    rows, out, cached = batch * tokens, torch.empty_like(absorbed), (states, *cache[1:5])
    padded = [size for each in (rank, latent.rotated) for size in (each, max(power_of_two(each), 16))]
    sizes = *padded, cache.angles.shape[1], latent.paired
    launch(store_latent_kernel, rows, kv.contiguous(), *cached, latent.norm, latent.eps, tokens, capacity, *sizes)

    programs, (tile, stages) = rows * -(-heads // _HEADS), (32, 2) if q.itemsize == 2 else (16, 1)
    means, weights, splits = out, None, 1
    if tokens == 1:
        splits = max(min(cards.card_of(q.device).processors // programs, -(-capacity // tile), _MOST_SPLITS), 1)
        means, weights = (q.new_empty(heads * rows, splits, size, dtype=torch.float32) for size in (rank, 1))
    numbers = latent.scale * math.log2(math.e), rows, tokens, capacity, *sizes, heads, q.shape[3], _HEADS, tile
    tensors = absorbed, q.contiguous(), *cached, means, weights
    launch(latent_kernel, (programs, splits), *tensors, *numbers, num_stages=stages)
    if weights is not None:
        launch(join_spans_kernel, heads * rows, means, weights, out, splits, *padded[:2], _MOST_SPLITS)
    return out
