"""The functions of `reference`, on the C++ kernels."""

import ctypes
import functools
import itertools

import numpy as np
import torch
from torch import Tensor

from .. import reference
from .._checks import FLOATS
from .._coded import Coded
from .._rules import Batch
from .._runtime._compat import int_mm, private
from .._runtime.native import call, library, supported_builds
from .search import search_for, state_tables

FUSED_ROWS = 96  # with more rows of x, decoding panels for torch's matmul is faster
VNNI_ROWS = 24  # with more, oneDNN is faster
PANEL_VALUES = 1 << 22
STEP_TILE = 4096  # kTile in step.cpp
_onednn_linear = private("ops.mkldnn._linear_pointwise")


def _fresh(like: Tensor, *shape: int, dtype: torch.dtype) -> Tensor:
    out = like.new_empty(shape, dtype=dtype)
    if out.nbytes >= 4 << 20:
        call("qkit_prefer_huge_pages", out, out.nbytes)
    return out


def _struct(w: Coded) -> list[int]:
    return [0 if t is None else t.data_ptr() for t in w[:6]] + [w.blocksize, w.nested_blocksize, w.low_first]


def encode(x: Tensor, table: Tensor, blocksize: int, kind: str) -> tuple[Tensor, Tensor]:
    count, bits = x.numel(), 4 if len(table) == 16 else 8
    codes = _fresh(x, -(-count * bits // 8), dtype=torch.uint8)
    absmax = x.new_empty(-(-count // blocksize), dtype=torch.float32)
    call("qkit_encode", x, FLOATS.index(x.dtype), count, blocksize, bits, *search_for(table), codes, absmax)
    return codes, absmax


def _decode_into(out: Tensor, w: Coded, start: int) -> Tensor:
    call("qkit_decode", _struct(w), w.bits, start, out.numel(), out, FLOATS.index(out.dtype))
    return out


def decode(w: Coded, dtype: torch.dtype) -> Tensor:
    return _decode_into(_fresh(w.codes, *w.shape, dtype=dtype), w, 0)


@functools.cache
def _has(feature: str) -> bool:
    """Whether torch's matmuls can use AVX-512, or an extension of it."""
    return "avx512" in supported_builds() and private(f"cpu._is_{feature}_supported")()


def _has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def _add_by_panels(y: Tensor, x: Tensor, w: Coded, matrix: int, transposed: bool) -> None:
    """Decodes a few MB of one matrix at a time, for torch to multiply."""
    N, K = w.shape[-2:]
    height = min(max(PANEL_VALUES // K, 256), N)
    native = x.dtype == torch.bfloat16 and _has("avx512_bf16")  # elsewhere torch's 16-bit matmuls are far slower
    if native and transposed:  # partial sums would be rounded to 16 bits
        height = N
    x = x if native else x.float()
    buffer = _fresh(x, height, K, dtype=x.dtype)
    for row in range(0, N, height):
        panel, rows = _decode_into(buffer[: N - row], w, (matrix * N + row) * K), slice(row, row + height)
        out, left, right = (y, x[:, rows], panel) if transposed else (y[:, rows], x, panel.T)
        if native:
            out += left @ right
        else:
            out.addmm_(left, right)


def _products(x: Tensor, w: Coded, bounds: list[int], rows: int, bias: Tensor | None, transposed: bool) -> Tensor:
    N, K = w.shape[-2:]
    y = _fresh(x, rows, K if transposed else N, dtype=torch.float32).zero_()
    fused: list[int] = []
    for matrix, (begin, end) in enumerate(itertools.pairwise(bounds)):
        if begin == end:
            continue
        if bias is not None:
            y[begin:end] = bias[matrix] if bias.dim() == 2 else bias
        if transposed or end - begin > FUSED_ROWS:
            _add_by_panels(y[begin:end], x[begin:end], w, matrix, transposed)
        else:
            fused += matrix, begin, end
    if fused:
        call("qkit_matmul_4bit", _struct(w), N, K, fused, len(fused) // 3, x.float(), y)
    return y.to(x.dtype)


def matmul_4bit(x: Tensor, w: Coded, bias: Tensor | None, transposed: bool) -> Tensor:
    rows, (N, K) = x.shape[0], w.shape
    decodes, single = transposed or rows > FUSED_ROWS, x.dtype is torch.float32
    if decodes and single and N * K <= PANEL_VALUES and _has("avx512") and _has_onednn():
        weight = decode(w, x.dtype)  # `F.linear` would go to MKL, which is slower on AMD's processors
        return _onednn_linear(x, weight.T if transposed else weight, bias, "none", [], "")
    if decodes or not single or bias is not None:
        return _products(x, w, [0, rows], rows, bias, transposed)
    y = x.new_zeros(rows, N)  # the same, in the fewest calls
    call("qkit_matmul_4bit", _struct(w), N, K, [0, 0, rows], 1, x, y)
    return y


def grouped_matmul_4bit(
    x: Tensor, w: Coded, counts: Tensor, gather: Tensor | None, top_k: int, bias: Tensor | None, transposed: bool
) -> Tensor:
    bounds = [0, *itertools.accumulate(counts.tolist())]
    rows = x if gather is None else x.index_select(0, gather[: bounds[-1]] // top_k)
    return _products(rows, w, bounds, len(x if gather is None else gather), bias, transposed)


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    vnni = _has("vnni") and hasattr(library(), "qkit_matmul_vnni")
    if vnni and len(a) > VNNI_ROWS and min(b.shape) >= 64 and _has_onednn():
        return int_mm(a, b.T)  # without VNNI, oneDNN's sums saturate or torch runs plain loops
    sums = a.new_zeros(len(a), len(b), dtype=torch.int32)
    if vnni:  # the kernel adds 128 to each weight
        sums -= 128 * a.sum(1, keepdim=True, dtype=torch.int32)
    for begin in range(0, len(a), 64):  # few enough rows to stay in the L2 cache
        rows = a[begin : begin + 64].to(torch.int8 if vnni else torch.int16)
        call("qkit_matmul_vnni" if vnni else "qkit_matmul_int8", b, *b.shape, len(rows), rows, sums[begin:])
    return sums


def int8_quantize(x: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """The reference, on few enough rows at a time that its float32 copies stay small."""
    codes, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(len(x), dtype=torch.float32)
    outliers, height = x.new_zeros(x.shape[1], dtype=torch.bool), max(2**18 // x.shape[1], 1)
    for rows in (slice(begin, begin + height) for begin in range(0, len(x), height)):
        codes[rows], scales[rows], columns = reference.int8_quantize(x[rows], threshold)
        outliers |= columns
    return codes.masked_fill_(outliers, 0) if threshold else codes, scales, outliers


int8_linear = functools.partial(reference.int8_linear, matmul=int8_matmul)


def _step(batch: Batch, table: np.ndarray, tiles: int, clips: Tensor | None, squares: Tensor | None) -> None:
    dtypes = FLOATS.index(batch.slots.p[0].dtype), FLOATS.index(batch.slots.g[0].dtype)
    tables = [0 if table is None else table.data_ptr() for table in state_tables()]
    options = [batch.rule, *dtypes, batch.skip_zeros, batch.slots.seeds is not None, *tables]
    coefficients = (ctypes.c_float * 13)(*batch.coefficients, float(batch.lr))
    call("qkit_step", options, coefficients, table.ctypes.data, len(table), tiles, clips, squares)


def step_squares(batch: Batch) -> Tensor:
    table, tiles = batch.tiled(STEP_TILE)
    squares = batch.slots.p[0].new_zeros(tiles, 2, dtype=torch.float64)
    _step(batch, table, tiles, None, squares)
    return torch.from_numpy(np.add.reduceat(squares.numpy(), table[:, 8]))


def step(batch: Batch, clips: Tensor | None) -> None:
    _step(batch, *batch.tiled(STEP_TILE), clips, None)
