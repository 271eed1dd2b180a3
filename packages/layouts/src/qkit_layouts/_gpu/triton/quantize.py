"""MX encoding and decoding along the middle axis of contiguous tensors [outer, length, inner]."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._formats import (
    BLOCK,
    ELEMENTS,
    ceil_div,
    new_dequantized,
    new_quantized,
)
from ..._runtime.triton_launch import launch
from .numbers import bits_of, from_bits, narrow, scale_values, widen


@triton.jit
def _blocks(count, length, inner, BLOCKS: tl.constexpr, INNER: tl.constexpr, RAGGED: tl.constexpr):
    """A program's blocks, as columns. For each: its scale's place, its first element's place on the MX axis of all the
    outer axis, its place on the inner axis, and how many elements it has. `count` is the blocks of one inner place."""
    local = tl.arange(0, BLOCKS)[:, None]
    if INNER:  # neighbours in memory are different blocks
        tiles = tl.cdiv(inner, BLOCKS)
        block, lane = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * BLOCKS + local
        place, inside = block * inner + lane, lane < inner
    else:
        block, lane = tl.program_id(0).to(tl.int64) * BLOCKS + local, 0
        place, inside = block, block < count
    if RAGGED:
        row_blocks = tl.cdiv(length, 32)
        start, size = block // row_blocks * length + block % row_blocks * 32, length - block % row_blocks * 32
    else:
        start, size = block * 32, 32
    return place, inside, start, lane, size


@triton.jit
def _round(size, MANTISSA: tl.constexpr, EMIN: tl.constexpr, LARGEST: tl.constexpr, AWAY: tl.constexpr):
    """The nearest element to a scaled magnitude, as its code and as its value."""
    size = tl.minimum(size, LARGEST)
    if AWAY:  # a midpoint's last bit is 0, and setting it moves no other value across one
        size = from_bits(bits_of(size) | 1)
    exponent = tl.maximum(bits_of(size) & 0x7F800000, (127 + EMIN) << 23)
    # Adding a number whose last place is the element's step makes the adder round, and counts the steps in its low
    # bits. Those start from minus the exponent's bias, so that adding the exponent completes the code.
    magic = from_bits(exponent + (((23 - MANTISSA) << 23) + (-((127 + EMIN) << MANTISSA) & 255)))
    total = size + magic
    return (bits_of(total) + (exponent >> (23 - MANTISSA))) & 255, total - magic


@triton.jit
def quantize_kernel(
    x, data, scales, count, length, inner,
    BLOCKS: tl.constexpr, INNER: tl.constexpr, RAGGED: tl.constexpr, PER_BYTE: tl.constexpr, MANTISSA: tl.constexpr,
    EMIN: tl.constexpr, EMAX: tl.constexpr, LARGEST: tl.constexpr, MODE: tl.constexpr, AWAY: tl.constexpr,
):  # fmt: skip
    place, inside, start, lane, size = _blocks(count, length, inner, BLOCKS, INNER, RAGGED)
    element = tl.arange(0, 32)[None, :]
    bits = bits_of(widen(tl.load(x + (start + element) * inner + lane, mask=inside & (element < size), other=0.0)))
    # Magnitudes order like their bit patterns, with NaN on top; a float max can drop NaN.
    amax, magnitude = tl.max(bits & 0x7FFFFFFF, 1, keep_dims=True), tl.abs(from_bits(bits))
    EDGE: tl.constexpr = int((LARGEST / (1 << EMAX) - 1) * (1 << 23))  # the mantissa of the largest element
    scale = (amax >> 23) - EMAX
    if MODE == "down":
        scale -= ((amax & 0x7FFFFF) < EDGE).to(tl.int32)
    elif MODE != "floor":
        scale += ((amax & 0x7FFFFF) > EDGE).to(tl.int32)
    scale = tl.maximum(scale, 0)
    scaled = magnitude * from_bits((254 - scale) << 23)
    codes, a = _round(scaled, MANTISSA, EMIN, LARGEST, AWAY)
    if MODE == "mse":
        other, b = _round(2 * scaled, MANTISSA, EMIN, LARGEST, AWAY)
        # Where a and b differ, the product is exact in float64, and the sum decides as the reference's does.
        gain = tl.sum((0.5 * b - a).to(tl.float64) * (2 * scaled - (a + 0.5 * b)).to(tl.float64), 1, keep_dims=True)
        better = (gain > 0) & (scale > 0)
        codes, scale = tl.where(better, other, codes), scale - better.to(tl.int32)
    finite = amax < 0x7F800000
    tl.store(scales + place, tl.where(finite, scale, 255), mask=inside)
    if PER_BYTE == 2:
        low, high = tl.split(tl.reshape(codes | ((bits >> 28) & 8), (BLOCKS, 16, 2)))
        codes = low + 16 * high
    else:
        codes |= (bits >> 24) & 128
    byte = tl.arange(0, 32 // PER_BYTE)[None, :]
    wanted = inside & (byte < size // PER_BYTE)
    tl.store(data + (start // PER_BYTE + byte) * inner + lane, tl.where(finite, codes, 0), mask=wanted)


@triton.jit
def _element_values(codes, MANTISSA: tl.constexpr, EMIN: tl.constexpr, SIGN: tl.constexpr):
    """A code's bits, put at a float32's lowest exponents, stand for its value times a power of two."""
    size = codes & ((1 << SIGN) - 1)
    values = from_bits((size << (23 - MANTISSA)) | (codes >> SIGN << 31)) * 2.0 ** (126 + EMIN)
    if MANTISSA == 3:
        values = tl.where(size == 127, float("nan"), values)
    elif MANTISSA == 2:
        values = tl.where(size > 124, float("nan"), tl.where(size == 124, values * float("inf"), values))
    return values


@triton.jit
def dequantize_kernel(
    data, scales, out, count, length, inner,
    BLOCKS: tl.constexpr, INNER: tl.constexpr, RAGGED: tl.constexpr, PER_BYTE: tl.constexpr, MANTISSA: tl.constexpr,
    EMIN: tl.constexpr,
):  # fmt: skip
    place, inside, start, lane, size = _blocks(count, length, inner, BLOCKS, INNER, RAGGED)
    byte, element = tl.arange(0, 32 // PER_BYTE)[None, :], tl.arange(0, 32)[None, :]
    wanted = inside & (byte < size // PER_BYTE)
    codes = tl.load(data + (start // PER_BYTE + byte) * inner + lane, mask=wanted, other=0).to(tl.int32)
    if PER_BYTE == 2:
        codes = tl.reshape(tl.join(codes & 15, codes >> 4), (BLOCKS, 32))
    factors = scale_values(tl.load(scales + place, mask=inside, other=0))
    values = narrow(_element_values(codes, MANTISSA, EMIN, 8 // PER_BYTE - 1) * factors, out.dtype.element_ty)
    tl.store(out + (start + element) * inner + lane, values, mask=inside & (element < size))


# Blocks and warps of a program. A block that is not contiguous would be spread over the warps, so those get just one.
_BLOCKS, _STRIDED_BLOCKS = (128, 4), (64, 1)


def _over_blocks(
    kernel: Any, tile: tuple[int, int], tensors: tuple[Tensor, ...], shape: torch.Size, *constants: Any
) -> None:
    (outer, length, inner), (step, warps) = shape, tile
    count = outer * ceil_div(length, BLOCK)
    step = step if inner == 1 else min(max(1 << (inner - 1).bit_length(), 4), step)
    programs = ceil_div(count, step) if inner == 1 else count * ceil_div(inner, step)
    sizes = count, length, inner, step, inner > 1, length % BLOCK != 0
    launch(kernel, programs, *tensors, *sizes, *constants, num_warps=warps)


def quantize(x: Tensor, elem: str, scale_mode: str, ties: str) -> tuple[Tensor, Tensor]:
    out, e, tile = new_quantized(x, elem), ELEMENTS[elem], _BLOCKS if x.shape[2] == 1 else _STRIDED_BLOCKS
    constants = e.per_byte, e.mantissa_bits, e.emin, e.emax, e.largest, scale_mode, ties == "away"
    _over_blocks(quantize_kernel, tile, (x.contiguous(), *out), x.shape, *constants)
    return out


def dequantize(data: Tensor, scales: Tensor, elem: str, dtype: torch.dtype) -> Tensor:
    out, e = new_dequantized(data, scales, elem, dtype), ELEMENTS[elem]
    tensors = data.contiguous(), scales.contiguous(), out
    _over_blocks(dequantize_kernel, _BLOCKS, tensors, out.shape, e.per_byte, e.mantissa_bits, e.emin)
    return out
