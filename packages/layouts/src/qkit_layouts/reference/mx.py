"""MX encoding and decoding, along the middle axis of a tensor [outer, length, inner]. Codes and scales are uint8."""

import itertools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .._formats import BLOCK, ELEMENTS, Element, ceil_div

PANEL = 1 << 20  # elements at a time, so that temporaries stay small
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def scale_values(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e8m0fnu).float()


def element_values(codes: Tensor, element: Element) -> Tensor:
    """float32, from one code in each byte."""
    if element.per_byte == 1:
        return codes.view(element.dtype).float()
    table = torch.tensor([*_MAGNITUDES, *(-m for m in _MAGNITUDES)], dtype=torch.float32, device=codes.device)
    return table[codes.int()]


def _codes(blocks: Tensor, scales: Tensor, element: Element, ties: str) -> Tensor:
    scaled = blocks * scale_values(254 - scales)
    if element.per_byte == 1:
        return scaled.clamp(-element.largest, element.largest).to(element.dtype).view(torch.uint8)
    size, codes = scaled.abs(), blocks.signbit().to(torch.uint8) * 8
    for lower, (a, b) in enumerate(itertools.pairwise(_MAGNITUDES)):
        codes += size >= (a + b) / 2 if ties == "away" or lower % 2 else size > (a + b) / 2
    return codes


def _encode(blocks: Tensor, element: Element, scale_mode: str, ties: str) -> tuple[Tensor, Tensor]:
    amax = blocks.abs().amax(-1, keepdim=True)
    finite = amax.isfinite()
    blocks, (fraction, exponent) = blocks.where(finite, 0), torch.frexp(amax)
    exponent, edge = exponent - 1 - element.emax, math.frexp(element.largest)[0]
    if scale_mode != "floor":
        exponent += -(fraction < edge).int() if scale_mode == "down" else fraction > edge
    scales = (exponent + 127).where(finite & (amax > 0), 0).clamp(0, 254).to(torch.uint8)
    codes = _codes(blocks, scales, element, ties)
    if scale_mode == "mse":  # a larger scale has no finer step, and a quarter clips more than 31 others can gain
        half = scales.clamp(min=1) - 1
        other = _codes(blocks, half, element, ties)
        a, b = (element_values(c, element).double() * scale_values(s) for c, s in ((codes, scales), (other, half)))
        better = ((b - a) * (2 * blocks.double() - a - b)).sum(-1, keepdim=True) > 0  # (x - a)² - (x - b)², exactly
        codes, scales = other.where(better, codes), half.where(better, scales)
    return codes, scales.where(finite, 255)


def _panels(outer: int, length: int, inner: int) -> Iterator[tuple[slice, int, int]]:
    """Slices of the outer axis, each with a range of blocks."""
    blocks = ceil_div(length, BLOCK)
    if outer * blocks * inner:
        run = min(max(PANEL // (BLOCK * inner), 1), blocks)
        rows = max(PANEL // (BLOCK * inner * run), 1)
        for row, block in itertools.product(range(0, outer, rows), range(0, blocks, run)):
            yield slice(row, row + rows), block, block + run


def quantize(x: Tensor, elem: str, scale_mode: str, ties: str) -> tuple[Tensor, Tensor]:
    (outer, length, inner), element = x.shape, ELEMENTS[elem]
    data = x.new_empty(outer, length // element.per_byte, inner, dtype=torch.uint8)
    scales, step = data.new_empty(outer, ceil_div(length, BLOCK), inner), BLOCK // element.per_byte
    for rows, start, end in _panels(outer, length, inner):
        part = x[rows, BLOCK * start : BLOCK * end].mT.float()
        size = part.shape[-1]
        codes, shared = _encode(F.pad(part, (0, -size % BLOCK)).unflatten(-1, (-1, BLOCK)), element, scale_mode, ties)
        codes = codes.flatten(-2)[..., :size]
        if element.per_byte == 2:
            codes = codes[..., ::2] | codes[..., 1::2] << 4
        data[rows, step * start : step * end], scales[rows, start:end] = codes.mT, shared[..., 0].mT
    return data, scales


def dequantize(data: Tensor, scales: Tensor, elem: str, dtype: torch.dtype) -> Tensor:
    (outer, size, inner), element = data.shape, ELEMENTS[elem]
    out, step = data.new_empty(outer, size * element.per_byte, inner, dtype=dtype), BLOCK // element.per_byte
    for rows, start, end in _panels(*out.shape):
        codes = data[rows, step * start : step * end]
        if element.per_byte == 2:
            codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1, 2)
        factors = scale_values(scales[rows, start:end]).repeat_interleave(BLOCK, 1)[:, : codes.shape[1]]
        out[rows, BLOCK * start : BLOCK * end] = element_values(codes, element) * factors
    return out
