"""The Hopper swizzles. Axes are named as in docs/mx-format.md.

Codes are handled as 32-bit words. Four words that hold the same one of the four interleaved bytes of four different
results take the bit moves together, so that each move serves sixteen bytes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._formats import (
    ceil_div,
    swizzled_scale_shape,
    swizzled_value_shape,
)
from ..._runtime.nvrtc import aligned
from ..._runtime.triton_launch import launch


@triton.jit
def _interleave(b0, b1, b2, b3):
    """The low and the high byte of the half that holds these bytes' low nibbles."""
    low = (b0 << 6 & 0xC0C0C0C0) | (b1 << 3 & 0x38383838) | (b2 & 0x07070707)
    signs = (b0 << 4 & 0x80808080) | (b3 << 3 & 0x40404040) | (b1 << 1 & 0x10101010) | (b2 >> 2 & 0x02020202)
    return low, signs | (b3 << 5 & 0x20202020) | (b3 << 1 & 0x0C0C0C0C) | (b0 >> 2 & 0x01010101)


@triton.jit
def _separate(low, high):
    return (
        (low >> 6 & 0x03030303) | (high << 2 & 0x04040404) | (high >> 4 & 0x08080808),
        (low >> 3 & 0x07070707) | (high >> 1 & 0x08080808),
        (low & 0x07070707) | (high << 2 & 0x08080808),
        (high >> 5 & 0x01010101) | (high >> 1 & 0x06060606) | (high >> 3 & 0x08080808),
    )


@triton.jit
def _transpose(w0, w1, w2, w3):
    """Byte i of result j is byte j of word i."""
    w0, w1 = (w0 & 0x00FF00FF) | (w1 << 8 & 0xFF00FF00), (w0 >> 8 & 0x00FF00FF) | (w1 & 0xFF00FF00)
    w2, w3 = (w2 & 0x00FF00FF) | (w3 << 8 & 0xFF00FF00), (w2 >> 8 & 0x00FF00FF) | (w3 & 0xFF00FF00)
    return (
        (w0 & 0xFFFF) | w2 << 16,
        (w1 & 0xFFFF) | w3 << 16,
        w0 >> 16 | (w2 & 0xFFFF0000),
        w1 >> 16 | (w3 & 0xFFFF0000),
    )


@triton.jit
def _tile(rows, columns, GROUPS: tl.constexpr, CHUNKS: tl.constexpr):
    """A program's matrix, first group of 16 rows, and first chunk of 32 bytes; and its words of the swizzled tensor."""
    groups, chunks = tl.cdiv(rows, 16), tl.cdiv(columns, 32)
    across, down, tile = tl.cdiv(chunks, CHUNKS), tl.cdiv(groups, GROUPS), tl.program_id(0)
    matrix, group, chunk = (tile // across // down).to(tl.int64), tile // across % down * GROUPS, tile % across * CHUNKS
    line, word = 4 * group + tl.arange(0, 4 * GROUPS)[:, None], 32 * chunk + tl.arange(0, 32 * CHUNKS)[None, :]
    place = (matrix * 4 * groups + line) * 32 * chunks + word
    return matrix, group, chunk, place, (line < 4 * groups) & (word < 32 * chunks)


@triton.jit
def _upper_rows(group, GROUPS: tl.constexpr):
    """The rows with a = 0."""
    local = tl.arange(0, 8 * GROUPS)[:, None]
    return (16 * (group + local // 8) + local % 8).to(tl.int64)


@triton.jit
def words_of(data):
    """uint32 [R, C / 4] from uint8 [R, C]."""
    even, odd = tl.split(tl.reshape(data.to(tl.uint32), (data.shape[0], data.shape[1] // 4, 2, 2)))
    low, high = tl.split(even | (odd << 8))
    return low | (high << 16)


@triton.jit
def _load_pairs(data, row, rows, columns, row_stride, column_stride, chunk, CHUNKS: tl.constexpr):
    """The even and the odd words of these rows. Sizes and strides count elements of `data`: bytes or words."""
    UNITS: tl.constexpr = 32 if data.dtype.element_ty == tl.uint8 else 8
    column = (UNITS * chunk + tl.arange(0, UNITS * CHUNKS)[None, :]).to(tl.int64)
    words = tl.load(data + row * row_stride + column * column_stride, mask=(row < rows) & (column < columns), other=0)
    if UNITS == 32:
        words = words_of(words)
    return tl.split(tl.reshape(words.to(tl.uint32), (row.shape[0], 4 * CHUNKS, 2)))


@triton.jit
def _store_pairs(out, even, odd, row, rows, columns, chunk, CHUNKS: tl.constexpr):
    UNITS: tl.constexpr = 32 if out.dtype.element_ty == tl.uint8 else 8
    values, column = tl.join(even, odd), UNITS * chunk + tl.arange(0, UNITS * CHUNKS)[None, :]
    if UNITS == 32:
        values = tl.join(tl.join(values, values >> 16), tl.join(values >> 8, values >> 24)).to(tl.uint8)
    values = tl.reshape(values, (row.shape[0], UNITS * CHUNKS))
    tl.store(out + row * columns + column, values, mask=(row < rows) & (column < columns))


@triton.jit
def swizzle_values_kernel(
    data, out, rows, columns, matrix_stride, row_stride, column_stride,
    RUN: tl.constexpr, GROUPS: tl.constexpr, CHUNKS: tl.constexpr, VERSION: tl.constexpr,
):  # fmt: skip
    """`columns` and the first two strides count runs of RUN elements, so the compiler knows that they are aligned."""
    columns *= RUN
    matrix_stride, row_stride = tl.cast(matrix_stride, tl.int64) * RUN, tl.cast(row_stride, tl.int64) * RUN
    matrix, group, chunk, place, inside = _tile(rows, columns * (data.dtype.element_ty.itemsize), GROUPS, CHUNKS)
    data, row = data + matrix * matrix_stride, _upper_rows(group, GROUPS)
    b0, b2 = _load_pairs(data, row, rows, columns, row_stride, column_stride, chunk, CHUNKS)
    b1, b3 = _load_pairs(data, row + 8, rows, columns, row_stride, column_stride, chunk, CHUNKS)
    if VERSION == 2:  # which interleaves the bytes of one word
        b0, b1, b2, b3 = _transpose(b0, b1, b2, b3)
    w0, w1 = _interleave(b0, b1, b2, b3)
    w2, w3 = _interleave(b0 >> 4, b1 >> 4, b2 >> 4, b3 >> 4)
    w0, w1, w2, w3 = _transpose(w0, w1, w2, w3)
    words = tl.reshape(tl.join(tl.join(w0, w2), tl.join(w1, w3)), (4 * GROUPS, 2, CHUNKS, 2, 2, 2, 2))
    # The last four axes are (word, word, t, t) in version 3, and (q, t, t, a) in version 2.
    words = tl.permute(words, (0, 2, 1, 4, 5, 3, 6)) if VERSION == 2 else tl.permute(words, (0, 2, 1, 5, 6, 3, 4))
    tl.store(out + place, tl.reshape(words, place.shape), mask=inside)


@triton.jit
def unswizzle_values_kernel(
    data, out, rows, columns, RUN: tl.constexpr, GROUPS: tl.constexpr, CHUNKS: tl.constexpr, VERSION: tl.constexpr
):
    columns *= RUN
    matrix, group, chunk, place, inside = _tile(rows, columns * (out.dtype.element_ty.itemsize), GROUPS, CHUNKS)
    words = tl.reshape(tl.load(data + place, mask=inside).to(tl.uint32), (4 * GROUPS, CHUNKS, 2, 2, 2, 2, 2))
    words = tl.permute(words, (0, 2, 1, 5, 3, 4, 6)) if VERSION == 2 else tl.permute(words, (0, 2, 1, 5, 6, 3, 4))
    even, odd = tl.split(tl.reshape(words, (8 * GROUPS, 4 * CHUNKS, 2, 2)))
    w0, w2 = tl.split(even)
    w1, w3 = tl.split(odd)
    w0, w1, w2, w3 = _transpose(w0, w1, w2, w3)
    l0, l1, l2, l3 = _separate(w0, w1)
    h0, h1, h2, h3 = _separate(w2, w3)
    b0, b1, b2, b3 = l0 | h0 << 4, l1 | h1 << 4, l2 | h2 << 4, l3 | h3 << 4
    if VERSION == 2:
        b0, b1, b2, b3 = _transpose(b0, b1, b2, b3)
    out, row = out + matrix * rows * columns, _upper_rows(group, GROUPS)
    _store_pairs(out, b0, b2, row, rows, columns, chunk, CHUNKS)
    _store_pairs(out, b1, b3, row + 8, rows, columns, chunk, CHUNKS)


@triton.jit
def scale_place(row, block, chunks, WARPS: tl.constexpr):
    """Where a scale is in its swizzled matrix."""
    line = (row // (32 * WARPS) * WARPS + row // 16 % WARPS).to(tl.int64)
    return (line * chunks + block // 2) * 64 + row // (16 * WARPS) % 2 * 32 + row % 8 * 4 + block % 2 * 2 + row // 8 % 2


@triton.jit
def scales_kernel(
    unswizzled, swizzled, rows, blocks, matrix_stride, row_stride, block_stride,
    WARPS: tl.constexpr, CHUNKS: tl.constexpr, FORWARD: tl.constexpr,
):  # fmt: skip
    """A program moves one line of the swizzled matrix, CHUNKS at a time: two groups of 16 rows."""
    chunks, lines = tl.cdiv(blocks, 2), tl.cdiv(rows, 32 * WARPS) * WARPS
    across, tile = tl.cdiv(chunks, CHUNKS), tl.program_id(0)
    line, chunk, local = tile // across % lines, tile % across * CHUNKS, tl.arange(0, 32)[:, None]
    row = (line // WARPS * 2 * WARPS + local // 16 * WARPS + line % WARPS).to(tl.int64) * 16 + local % 16
    block, byte = (2 * chunk + tl.arange(0, 2 * CHUNKS)[None, :]).to(tl.int64), 64 * chunk + tl.arange(0, 64 * CHUNKS)
    unswizzled += (tile // across // lines).to(tl.int64) * matrix_stride + row * row_stride + block * block_stride
    swizzled += (tile // across).to(tl.int64) * 64 * chunks + byte
    if FORWARD:
        values = tl.reshape(tl.load(unswizzled, mask=(row < rows) & (block < blocks), other=0), (2, 2, 8, CHUNKS, 2))
        tl.store(swizzled, tl.reshape(tl.permute(values, (3, 0, 2, 4, 1)), (64 * CHUNKS,)), mask=byte < 64 * chunks)
    else:
        values = tl.permute(
            tl.reshape(tl.load(swizzled, mask=byte < 64 * chunks), (CHUNKS, 2, 8, 2, 2)), (1, 4, 2, 0, 3)
        )
        tl.store(unswizzled, tl.reshape(values, (32, 2 * CHUNKS)), mask=(row < rows) & (block < blocks))


# The groups and chunks that a program swizzles, by the axis that is contiguous.
_WIDE_TILE, _TALL_TILE = (1, 16), (8, 2)
_SCALE_CHUNKS = 32


def _in_runs(data: Tensor) -> tuple[Tensor, int]:
    """The int32 view and 4, if its rows are whole aligned runs of 16 bytes; otherwise itself and 1."""
    places = data.data_ptr(), data.storage_offset(), data.shape[2], *data.stride()[:2]
    return (data.view(torch.int32), 4) if data.stride(2) == 1 and not any(n % 16 for n in places) else (data, 1)


def _value_tiles(shape: torch.Size, tile: tuple[int, int]) -> int:
    return shape[0] * ceil_div(shape[1], 16 * tile[0]) * ceil_div(shape[2], 32 * tile[1])


def swizzle_values(data: Tensor, mma_version: int) -> Tensor:
    out = data.new_empty(len(data), *swizzled_value_shape(*data.shape[1:]))
    if out.numel():
        (source, run), tile = _in_runs(data), _TALL_TILE if data.stride(1) == 1 else _WIDE_TILE
        sizes = [size // run for size in (source.shape[2], *source.stride()[:2])]
        arguments = source, out.view(torch.int32), data.shape[1], *sizes, data.stride(2), run, *tile, mma_version
        launch(swizzle_values_kernel, _value_tiles(data.shape, tile), *arguments)
    return out


def unswizzle_values(data: Tensor, rows: int, columns: int, mma_version: int) -> Tensor:
    out = data.new_empty(len(data), rows, columns)
    if out.numel():
        target, run = _in_runs(out)
        arguments = as_words(data), target, rows, target.shape[2] // run, run, *_WIDE_TILE, mma_version
        launch(unswizzle_values_kernel, _value_tiles(out.shape, _WIDE_TILE), *arguments)
    return out


def as_words(swizzled: Tensor) -> Tensor:
    return aligned(swizzled).view(-1).view(torch.int32)


def _move_scales(unswizzled: Tensor, swizzled: Tensor, warps: int, forward: bool) -> None:
    programs = len(swizzled) * swizzled.shape[1] * ceil_div(swizzled.shape[2], 64 * _SCALE_CHUNKS)
    sizes = *unswizzled.shape[1:], *unswizzled.stride()
    launch(scales_kernel, programs, unswizzled, swizzled, *sizes, warps, _SCALE_CHUNKS, forward)


def swizzle_scales(scales: Tensor, warps: int) -> Tensor:
    out = scales.new_empty(len(scales), *swizzled_scale_shape(scales.shape[1], scales.shape[2], warps))
    _move_scales(scales, out, warps, True)
    return out


def unswizzle_scales(scales: Tensor, rows: int, blocks: int, warps: int) -> Tensor:
    out = scales.new_empty(len(scales), rows, blocks)
    _move_scales(out, scales.contiguous(), warps, False)
    return out
