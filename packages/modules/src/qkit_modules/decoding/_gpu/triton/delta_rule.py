"""Gated DeltaNet: a short convolution, and then the delta rule, a token at a time with a head's matrix in registers.

K and V are the widths of a key and a value, and KW and VW those rounded up to powers of two. A sequence's states are
SIZE numbers. The convolution has F features.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._runtime.triton_launch import launch, power_of_two, wait_for_earlier_kernels
from ...parts import Cache, DeltaRule

_FEATURES, _TOKENS = 64, 16  # of the convolution's tile


@triton.jit
def _input(column, past, token, live, first, WIDE: tl.constexpr, F: tl.constexpr, TAPS: tl.constexpr):
    """For tokens [count, 1], of which the negative ones came in earlier calls. Those before `first` are padding."""
    live &= token >= first
    new = tl.load(column + token.to(tl.int64) * WIDE, mask=live & (token >= 0), other=0.0)
    return new.to(tl.float32) + tl.load(past + (TAPS - 1 + token) * F, mask=live & (token < 0), other=0.0)


@triton.jit(do_not_specialize=["tokens"])
def convolve_kernel(
    wide, out, states, slots, filled, padding, order, taps, tokens,
    WIDE: tl.constexpr, SIZE: tl.constexpr, F: tl.constexpr, TAPS: tl.constexpr, KEPT: tl.constexpr,
    FEATURES: tl.constexpr, TOKENS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    sequence, f = tl.program_id(0).to(tl.int64), tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)[None, :]
    wait_for_earlier_kernels(PDL)
    column = wide + sequence * tokens * WIDE + tl.load(order + f, mask=f < F, other=0)
    past = states + (tl.load(slots + sequence).to(tl.int64) + 1) * SIZE - (TAPS - 1) * F + f
    first = tl.load(padding + sequence) - tl.load(filled + sequence)
    for tile in range(0, tokens, TOKENS):
        token, sums = tile + tl.arange(0, TOKENS)[:, None], tl.zeros([TOKENS, FEATURES], tl.float32)
        live = (token < tokens) & (f < F)
        for i in tl.static_range(TAPS):
            x = _input(column, past, token + i + 1 - TAPS, live, first, WIDE, F, TAPS)
            sums += x * tl.load(taps + f * TAPS + i, mask=f < F, other=0.0).to(tl.float32)
        tl.store(out + (sequence * tokens + token) * F + f, sums * tl.sigmoid(sums), mask=live)
    kept = tl.arange(0, KEPT)[:, None]
    is_kept = (kept < TAPS - 1) & (f < F)
    last = _input(column, past, tokens + 1 - TAPS + kept, is_kept, first, WIDE, F, TAPS)
    tl.debug_barrier()
    tl.store(past + kept * F, last, mask=is_kept)


@triton.jit
def _unit(at, live):
    x = tl.load(at, mask=live, other=0.0)
    return x * tl.rsqrt(tl.sum(x * x) + 1e-6)


@triton.jit(do_not_specialize=["tokens"])
def delta_kernel(
    mixed, wide, narrow, out, states, slots, filled, order, rates, step_bias, norm, eps, tokens,
    WIDE: tl.constexpr, SIZE: tl.constexpr, F: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    K: tl.constexpr, KW: tl.constexpr, V: tl.constexpr, VW: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    sequence, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    i, j, key_head = tl.arange(0, KW), tl.arange(0, VW), head // (HEADS // KEY_HEADS)
    wait_for_earlier_kernels(PDL)
    place = states + tl.load(slots + sequence).to(tl.int64) * SIZE + (head * K + i[:, None]) * V + j[None, :]
    live = (i[:, None] < K) & (j[None, :] < V)
    matrix = tl.load(place, mask=live, other=0.0)
    matrix = tl.where(tl.load(filled + sequence) > 0, matrix, 0.0)
    gates = tl.load(order + F + head * V + j, mask=j < V, other=0)
    strengths, steps = tl.load(order + WIDE + head), tl.load(order + WIDE + HEADS + head)
    weight = tl.load(norm + j, mask=j < V, other=0.0).to(tl.float32)
    rate, bias = tl.load(rates + head), tl.load(step_bias + head)
    for token in range(tokens):
        row = sequence * tokens + token
        q = _unit(mixed + row * F + key_head * K + i, i < K) * K**-0.5
        k = _unit(mixed + row * F + (KEY_HEADS + key_head) * K + i, i < K)
        v = tl.load(mixed + row * F + 2 * KEY_HEADS * K + head * V + j, mask=j < V, other=0.0)
        gate = tl.load(wide + row * WIDE + gates, mask=j < V, other=0.0).to(tl.float32)
        strength = tl.sigmoid(tl.load(narrow + row * 2 * HEADS + strengths).to(tl.float32))
        step = tl.load(narrow + row * 2 * HEADS + steps).to(tl.float32) + bias
        matrix *= tl.exp(-rate * (tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))))
        matrix += k[:, None] * (strength * (v - tl.sum(matrix * k[:, None], 0)))[None, :]
        y = tl.sum(matrix * q[:, None], 0)
        y *= tl.rsqrt(tl.sum(y * y) / V + eps) * weight * gate * tl.sigmoid(gate)
        tl.store(out + (row * HEADS + head) * V + j, y, mask=j < V)
    tl.store(place, matrix, mask=live)


def delta_rule(wide: Tensor, narrow: Tensor, rule: DeltaRule, states: Tensor, cache: Cache) -> Tensor:
    (batch, tokens, columns), (features, length), (heads, *widths) = wide.shape, rule.taps.shape, rule.matrices
    wide, sizes = wide.contiguous(), (tokens, columns, states.shape[1], features)
    mixed, out = (
        wide.new_empty(batch, tokens, features, dtype=torch.float32),
        wide.new_empty(batch, tokens, heads * widths[1]),
    )
    tensors = wide, mixed, states, cache.slots, cache.filled, cache.padding, rule.order, rule.taps.contiguous()
    tile = length, power_of_two(length), _FEATURES, _TOKENS
    launch(convolve_kernel, (batch, -(-features // _FEATURES)), *tensors, *sizes, *tile, num_stages=1)
    padded = [size for each in widths for size in (each, power_of_two(each))]
    inputs = mixed, wide, narrow.contiguous(), out, states, cache.slots, cache.filled, rule.order, rule.rates
    warps = min(max(math.prod(padded[1::2]) // 2048, 1), 16)
    arguments = *inputs, rule.step_bias, rule.norm, rule.eps, *sizes, heads, rule.key_heads, *padded
    launch(delta_kernel, batch * heads, *arguments, num_warps=warps, num_stages=1)
    return out
