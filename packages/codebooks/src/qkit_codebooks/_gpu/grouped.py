"""The operations on stacked experts on a GPU: picks among the kernels. The counts never come to the host."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import cards, nvrtc
from .._runtime.nvrtc import aligned
from ..spec import MatrixSpec, TrellisLayer
from ..steps import Steps
from .cuda import bytesum
from .cuda import matmul as cuda_matmul
from .triton import grouped as triton_grouped
from .triton import matmul as triton_matmul
from .triton.schedule import gather_rows, schedule
from .triton.transform import transform

# Rows per expert, on average. Each band decodes its matrix again; past these, decoding all experts once is faster.
# At 128 rows of gpt-oss-20b's experts on an H100, the CUDA kernel took 1640 µs and decoding first 1766.
TUNED_ROWS, PORTABLE_ROWS = 128, 16
SCRATCH_BYTES = 512 << 20  # for decoded experts; one expert may exceed it


class _Product(NamedTuple):
    """`fill(x, bands, y)` writes x Dᵀ into y, of `dtype`, for bands of at most `band_rows` rows."""

    band_rows: int
    dtype: torch.dtype
    fill: Callable[[Tensor, Tensor, Tensor], None]


def _decoded(trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec, dtype: torch.dtype, transpose: bool) -> _Product:
    (m, n), (height, width) = spec.shape, spec.padded_shape
    step = max(SCRATCH_BYTES // (height * width * dtype.itemsize), 1)

    def decode(slab: Tensor) -> Tensor:
        # All layouts store whole rows of tiles in order, so a stack reads as one tall matrix.
        tall = replace(spec, out_features=len(slab) * height, in_features=width, rcp=0)
        if tlut is not None and dtype.itemsize == 2 and cuda_matmul.covers(spec, tlut):
            return cuda_matmul.decode(slab, tlut, tall, dtype).view(-1, height, width)[:, :m, :n]
        if spec.is_tuned_bytesum and dtype.itemsize == 2 and nvrtc.usable(slab.device):
            return bytesum.decode(slab, tall, dtype).view(-1, height, width)[:, :m, :n]
        return triton_matmul.decode(slab, tlut, tall, dtype).view(-1, height, width)[:, :m, :n]

    def fill(x: Tensor, bands: Tensor, y: Tensor) -> None:
        for first in range(0, len(trellis), step):
            matrices = decode(trellis[first : first + step])
            triton_grouped.decoded_matmul(x, matrices.mT if transpose else matrices, first, bands, y)
            del matrices  # so that the next slab reuses the memory

    return _Product(triton_grouped.decoded_band(dtype), dtype, fill)


def _product(
    trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec, rows: int, dtype: torch.dtype, in_layer: bool
) -> _Product:
    """Inside a layer x comes straight from the transform, and float32 sums are kept."""
    # Any copy must come before the first transform: the matmul reads the weights without waiting.
    trellis, table = aligned(trellis), None if tlut is None else aligned(tlut)
    experts, sums = len(trellis), torch.float32 if in_layer else dtype
    if table is not None and dtype.itemsize == 2 and rows <= TUNED_ROWS * experts and cuda_matmul.covers(spec, table):
        kernel = cuda_matmul.plan_grouped(
            spec, rows, experts, (table.dtype, dtype, sums), in_layer, cards.card_of(table.device)
        )
        return _Product(
            8 * kernel.defines["OCTETS"],
            sums,
            lambda x, *rest: cuda_matmul.grouped_matmul(kernel, x, trellis, table, *rest),
        )
    if rows <= PORTABLE_ROWS * experts:
        return _Product(
            triton_grouped.PACKED_BAND,
            sums,
            lambda x, *rest: triton_grouped.packed_matmul(x, trellis, table, spec, *rest),
        )
    return _decoded(trellis, table, spec, dtype, transpose=False)


def _readable(x: Tensor) -> Tensor:
    """Contiguous, and with a row 0, which kernels read in place of a row that does not exist."""
    return x.contiguous() if len(x) else x.new_zeros(1, x.shape[1])


def grouped_trellis_matmul(
    x: Tensor, trellis: Tensor, tlut: Tensor | None, counts: Tensor, spec: MatrixSpec, gather: Tensor | None, top_k: int
) -> Tensor:
    y, width = x.new_zeros(len(x if gather is None else gather), spec.out_features), spec.padded_shape[1]
    if len(y):
        product = _product(trellis, tlut, spec, len(y), x.dtype, in_layer=False)
        _, tokens, bands = schedule(counts, gather, len(x), top_k, product.band_rows)
        ready = gather is None and width == spec.in_features
        product.fill(aligned(x) if ready else gather_rows(_readable(x), tokens, width), bands, y)
    return y


def grouped_transposed_matmul(
    y: Tensor, trellis: Tensor, tlut: Tensor | None, counts: Tensor, spec: MatrixSpec
) -> Tensor:
    x = y.new_zeros(len(y), spec.in_features)
    if len(x):
        product = _decoded(trellis, tlut, spec, y.dtype, transpose=True)
        product.fill(y.contiguous(), schedule(counts, None, len(y), 1, product.band_rows).bands, x)
    return x


def grouped_trellis_linear(
    x: Tensor,
    trellis: Tensor,
    tlut: Tensor | None,
    SU: Tensor,
    SV: Tensor,
    bias: Tensor | None,
    counts: Tensor,
    spec: MatrixSpec,
    gather: Tensor | None,
    top_k: int,
) -> Tensor:
    rows = len(x if gather is None else gather)
    if rows and bytesum.covers(x, layers := [TrellisLayer(trellis, tlut, SU, SV, bias, spec)]):
        return bytesum.run(_readable(x), layers, Steps(), bytesum.Routing(counts, gather, top_k))[0]
    y = x.new_empty(rows, spec.out_features)
    if rows == 0:
        return y
    # As in `trellis_linear`, both 16-bit types meet the weights in float16, each row at its own scale.
    width, dtype = spec.padded_shape[1], torch.float16 if x.itemsize == 2 else torch.float32
    product = _product(trellis, tlut, spec, rows, dtype, in_layer=True)
    rotated = (x.new_empty if width == spec.in_features else x.new_zeros)(rows, width, dtype=dtype)
    scale, sums = x.new_empty(rows, dtype=torch.float32), torch.empty_like(y, dtype=product.dtype)
    experts, tokens, bands = schedule(counts, gather, len(x), top_k, product.band_rows)
    transform(_readable(x), rotated, True, spec.in_shards, SU, None, scale, experts, tokens)
    product.fill(rotated, bands, sums)
    transform(sums, y, False, spec.out_shards, SV, bias, scale, experts)
    return y
