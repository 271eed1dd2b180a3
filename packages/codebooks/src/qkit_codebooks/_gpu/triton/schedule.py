"""Turns the experts' counts into tables on the device. No kernel that follows them can leave its tensors."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.triton_launch import launch, wait_for_earlier_kernels

BLOCK = 128


class Schedule(NamedTuple):
    """Three int32 tables.

    Attributes:
        experts: [rows], each row's expert, or -1 past the last.
        tokens: [rows], the row of x that it reads, or -1 where `gather` points outside x.
        bands: [most bands, 4]: an expert, a first row, a number of rows, and a spare word. Empty bands come last.
    """

    experts: Tensor
    tokens: Tensor
    bands: Tensor


@triton.jit(do_not_specialize=["n_experts", "rows", "gates", "top_k", "most_bands", "band_rows"])
def schedule_kernel(
    counts, gather, experts, tokens, bands, n_experts, rows, gates, top_k, most_bands, band_rows,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each expert, and one more for the rows and the bands that are left over."""
    wait_for_earlier_kernels(PDL)
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    real = expert < n_experts
    wanted = tl.load(counts + tl.minimum(expert, n_experts - 1)).to(tl.int64)
    start, first_band = 0, 0
    for first in range(0, expert, BLOCK):
        sizes = tl.load(counts + first + lane, mask=first + lane < expert, other=0).to(tl.int64)
        sizes = tl.minimum(tl.maximum(sizes, 0), rows)
        ends = start + tl.cumsum(sizes, 0)
        kept = (tl.minimum(ends, rows) - tl.minimum(ends - sizes, rows)).to(tl.int32)
        start += tl.sum(kept)
        first_band += tl.sum((kept + band_rows - 1) // band_rows)
    count = tl.where(real, tl.minimum(tl.maximum(wanted, 0), rows - start).to(tl.int32), rows - start)

    own_bands = tl.where(real, (count + band_rows - 1) // band_rows, most_bands - first_band)
    for first in range(0, own_bands, BLOCK):
        index = first + lane
        band, inside = bands + (first_band + index).to(tl.int64) * 4, index < own_bands
        tl.store(band, expert, mask=inside)
        tl.store(band + 1, start + index * band_rows, mask=inside)
        tl.store(band + 2, tl.minimum(count - index * band_rows, band_rows) * real.to(tl.int32), mask=inside)

    for first in range(0, count, BLOCK):
        token = start + first + lane
        row, inside = token, first + lane < count
        if gather is not None:
            gate = tl.load(gather + row, mask=inside, other=0).to(tl.int64)
            token = tl.where((gate >= 0) & (gate < gates), gate.to(tl.int32) // top_k, -1)
        tl.store(experts + row, tl.where(real, expert, -1), mask=inside)
        tl.store(tokens + row, token, mask=inside)


def schedule(counts: Tensor, gather: Tensor | None, n_tokens: int, top_k: int, band_rows: int) -> Schedule:
    """Cuts the counts to the rows there are, and each expert's rows into bands of at most `band_rows`."""
    n_experts, rows = len(counts), n_tokens if gather is None else len(gather)
    most_bands = (rows + min(n_experts, rows) * (band_rows - 1)) // band_rows
    tables = Schedule(*(counts.new_empty(shape, dtype=torch.int32) for shape in ((rows,), (rows,), (most_bands, 4))))
    launch(
        schedule_kernel, n_experts + 1, counts.contiguous(), None if gather is None else gather.contiguous(), *tables,
        n_experts, rows, n_tokens * top_k, top_k, most_bands, band_rows, BLOCK=BLOCK, num_warps=1,
    )  # fmt: skip
    return tables


@triton.jit
def gather_kernel(x, tokens, out, n, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    token, column = tl.load(tokens + row), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + tl.maximum(token, 0).to(tl.int64) * n + column, mask=column < n, other=0.0).to(tl.float32)
    tl.store(out + row * width + column, tl.where(token < 0, float("nan"), values), mask=column < width)


def gather_rows(x: Tensor, tokens: Tensor, width: int) -> Tensor:
    """The rows of x that a schedule names, padded with zeros to `width`. NaN where it names none."""
    out = x.new_empty(len(tokens), width)
    launch(
        gather_kernel, (len(out), triton.cdiv(width, 1024)), x.contiguous(), tokens, out, x.shape[1], width, BLOCK=1024,
    )  # fmt: skip
    return out
