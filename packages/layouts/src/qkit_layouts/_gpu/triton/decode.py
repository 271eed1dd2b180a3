"""Decoding a swizzled tile inside a Triton kernel."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from .numbers import INTERPRETED, bits_of, from_bits, narrow, scale_values
from .swizzle import words_of


@triton.jit
def _pair(tiny, scale, NATIVE: tl.constexpr):
    """Two bf16 that are 2^-126 of their elements, times a float32 scale, along a new last axis."""
    if NATIVE:
        low, high = tl.inline_asm_elementwise(
            """{
            .reg .b32 v, s;
            mov.b32 s, 0x7E807E80;
            mul.rn.bf16x2 v, $2, s;
            prmt.b32 s, $3, 0, 0x3232;
            mul.rn.bf16x2 v, v, s;
            mov.b32 {$0, $1}, v;
            }""",
            "=h,=h,r,r",
            [tiny, bits_of(scale)],
            (tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=1,
        )
    else:
        low = narrow(from_bits(tiny << 16) * 2.0**126 * scale, tl.bfloat16)
        high = narrow(from_bits(tiny & 0xFFFF0000) * 2.0**126 * scale, tl.bfloat16)
    return tl.join(low, high)


@triton.jit
def decode_words(words, scales, NATIVE: tl.constexpr):
    """bfloat16 [R, K] from swizzled uint32 [R / 4, K / 2] and uint8 scales [R, K / 32]."""
    GROUPS: tl.constexpr = words.shape[0] // 4
    CHUNKS: tl.constexpr = words.shape[1] // 32
    words = tl.reshape(words, (GROUPS, 4, CHUNKS, 2, 4, 2, 2))  # group, p, chunk, o, t, block, step
    scales = tl.reshape(scale_values(scales), (GROUPS, 2, 4, 2, CHUNKS, 2, 1, 1))
    upper, lower = tl.split(tl.permute(scales, (0, 2, 4, 3, 6, 5, 7, 1)))
    upper, lower = tl.broadcast_to(upper, words.shape), tl.broadcast_to(lower, words.shape)
    last = ((words << 1) & 0x80008000) | ((words >> 3) & 0x01800180) | ((words >> 7) & 0x00400040)
    values = tl.join(
        tl.join(_pair(words & 0x81C081C0, upper, NATIVE), _pair((words << 3) & 0x81C081C0, lower, NATIVE)),
        tl.join(_pair((words << 6) & 0x81C081C0, upper, NATIVE), _pair(last, lower, NATIVE)),
    )  # ..., nibble, a, half of the step
    return tl.reshape(tl.permute(values, (0, 8, 1, 3, 2, 5, 6, 9, 4, 7)), (16 * GROUPS, 64 * CHUNKS))


@triton.jit
def decode_tile(x, scale, mx_axis: tl.constexpr, NATIVE: tl.constexpr):
    tl.static_assert(mx_axis == 0 or mx_axis == 1, "mx_axis must be 0 or 1")
    tl.static_assert(len(x.shape) == 2 and len(scale.shape) == 2, "x and scale must each have 2 axes")
    tl.static_assert(x.dtype == tl.uint8 and scale.dtype == tl.uint8, "x and scale must be uint8")
    if mx_axis == 0:
        x, scale = tl.trans(x), tl.trans(scale)
    tl.static_assert(
        x.shape[0] % 4 == 0 and x.shape[1] % 128 == 0, "x must hold whole tiles: 128 bytes along mx_axis by 4 across"
    )
    tl.static_assert(
        scale.shape[0] == 4 * x.shape[0] and 64 * scale.shape[1] == x.shape[1],
        "scale must have the result's shape, with one entry for every 32 along mx_axis",
    )
    values = decode_words(words_of(x), scale, NATIVE)
    return tl.trans(values) if mx_axis == 0 else values


@triton.jit
def mxfp4_to_bf16_triton(x, scale, mx_axis: tl.constexpr):
    """Decodes a tile of `HopperMXValueLayout` (mma version 3) with its unswizzled scales, both uint8, to bfloat16.

    With mx_axis=1, x is [R / 4, 2K], scale [R, K / 32] and the result [R, K]. With mx_axis=0, all three are transposed.
    R is a multiple of 16, and K of 64. Before Hopper and in the interpreter, this is `mxfp4_to_bf16_portable`.
    """
    return decode_tile(x, scale, mx_axis, not INTERPRETED and cuda_capability_geq(9))


@triton.jit
def mxfp4_to_bf16_portable(x, scale, mx_axis: tl.constexpr):
    """`mxfp4_to_bf16_triton` without inline assembly. It gives the same bits."""
    return decode_tile(x, scale, mx_axis, False)
