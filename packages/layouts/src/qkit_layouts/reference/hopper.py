"""The Hopper swizzles of uint8 matrices [batch, rows, columns], whose columns run along the MX axis."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._formats import ceil_div, swizzled_scale_shape, swizzled_value_shape
from .mx import PANEL

# For each of four codes, where its bits m, e0, e1 and s go in their 16-bit half.
_PLACES = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14))
_MOVES = [(code, bit, place) for code, places in enumerate(_PLACES) for bit, place in enumerate(places)]


def _interleave(fours: Tensor) -> Tensor:
    nibbles = torch.stack([fours & 15, fours >> 4], -2)
    out = torch.zeros_like(fours).unflatten(-1, (2, 2))
    for code, bit, place in _MOVES:
        out[..., place // 8] |= (nibbles[..., code] >> bit & 1) << place % 8
    return out


def separate(halves: Tensor) -> Tensor:
    """The four codes [..., 4] in the two bytes [..., 2] of each half."""
    codes = halves.new_zeros(*halves.shape[:-1], 4)
    for code, bit, place in _MOVES:
        codes[..., code] |= (halves[..., place // 8] >> place % 8 & 1) << bit
    return codes


def _groups_at_a_time(chunks: int) -> int:
    return max(PANEL // (512 * max(chunks, 1)), 1)


def swizzle_values(data: Tensor, mma_version: int) -> Tensor:
    batch, rows, columns = data.shape
    out, run = data.new_empty(batch, *swizzled_value_shape(rows, columns)), 4 if mma_version == 2 else 1
    chunks = ceil_div(columns, 32)
    step = _groups_at_a_time(chunks)
    for matrix, target in zip(data, out, strict=True) if out.numel() else ():
        for part, lines in zip(matrix.split(16 * step), target.split(4 * step), strict=True):
            part = F.pad(part, (0, -columns % 32, 0, -len(part) % 16)).reshape(-1, 2, 4, 2, chunks, 8 // run, 4, run)
            lines[:] = _interleave(torch.einsum("gapocqtu->gpcotqau", part).reshape(-1, 4)).view_as(lines)
    return out


def unswizzle_values(data: Tensor, rows: int, columns: int, mma_version: int) -> Tensor:
    out, run, chunks = data.new_empty(len(data), rows, columns), 4 if mma_version == 2 else 1, ceil_div(columns, 32)
    step = _groups_at_a_time(chunks)
    for matrix, target in zip(data, out, strict=True) if out.numel() else ():
        for lines, part in zip(matrix.split(4 * step), target.split(16 * step), strict=True):
            low, high = separate(lines.reshape(-1, 2, 2)).unbind(1)
            moved = torch.einsum("gpcotqau->gapocqtu", (low | high << 4).view(-1, 4, chunks, 2, 4, 8 // run, 2, run))
            part[:] = moved.reshape(-1, 32 * chunks)[: len(part), :columns]
    return out


def swizzle_scales(scales: Tensor, warps: int) -> Tensor:
    batch, rows, blocks = scales.shape
    padded = F.pad(scales, (0, blocks % 2, 0, -rows % (32 * warps)))
    parts = padded.reshape(batch, ceil_div(rows, 32 * warps), 2, warps, 2, 8, ceil_div(blocks, 2), 2)
    shape = swizzled_scale_shape(rows, blocks, warps)
    return torch.einsum("bthnalcg->btnchlga", parts).clone(memory_format=torch.contiguous_format).view(batch, *shape)


def unswizzle_scales(scales: Tensor, rows: int, blocks: int, warps: int) -> Tensor:
    batch, tiles, chunks = len(scales), ceil_div(rows, 32 * warps), ceil_div(blocks, 2)
    parts = torch.einsum("btnchlga->bthnalcg", scales.reshape(batch, tiles, warps, chunks, 2, 8, 2, 2))
    padded = parts.reshape(batch, 32 * warps * tiles, 2 * chunks)
    return padded[:, :rows, :blocks].clone(memory_format=torch.contiguous_format)
