"""Conversions between number formats that the kernels share."""

import triton
import triton.language as tl

# The interpreter cannot multiply bfloat16, and neither rounds to it nor widens its subnormals correctly.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def bits_of(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def widen(x):
    if INTERPRETED and x.dtype == tl.bfloat16:
        x = from_bits(x.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    return x.to(tl.float32)


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """Rounds float32 to the nearest `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = tl.where(x == x, bits_of(x), 0x7FC00000)
        x = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def scale_values(scales):
    """E8M0 as float32."""
    scales = scales.to(tl.int32)
    return from_bits(tl.where(scales == 255, 0x7FC00000, tl.maximum(scales << 23, 0x00400000)))


@triton.jit
def next_plane(x):
    """Splits float32 into what a bfloat16 holds of it and the exact rest. A float16 has two planes, a float32 three."""
    head = tl.where(x == x, from_bits(bits_of(x) & -0x10000), x)
    return head, tl.where(head == x, 0.0, x - head)
