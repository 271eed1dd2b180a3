"""Launches the ring's matmul on codes into a table of 16."""

import struct

from torch import Tensor

from ..._coded import Coded
from ..._runtime import cards, nvrtc
from ..._runtime.experts import as_int32
from . import few_rows, ring

FORMAT = ring.Format("table", chunk_bytes=32, feature_bytes=16, table_bytes=32768)
_WEIGHTS = struct.Struct("3Q2i")


def tiling_for(x: Tensor, w: Coded, rows: int, experts: int) -> ring.Tiling | None:
    """None unless the kernel takes it. That needs one scale for each 64 inputs of a row, and counts in 32 bits."""
    n, k = w.shape[-2:]
    if k % 64 or w.blocksize % 64 or max(2 * x.nbytes, rows * n) >= 1 << 35 or not few_rows.takes(x, w):
        return None
    return ring.choose(FORMAT, rows, experts, n, 1, cards.card_of(x.device))


def matmul(
    tiling: ring.Tiling,
    x: Tensor,
    w: Coded,
    bias: Tensor | None,
    counts: Tensor | None,
    gather: Tensor | None,
    top_k: int,
) -> Tensor:
    """The scales must not be nested."""
    n, experts = w.shape[-2], 1 if counts is None else w.shape[0]
    y = x.new_empty((x if gather is None else gather).shape[0], n)
    weights = _WEIGHTS.pack(*(t.data_ptr() for t in w[:3]), w.blocksize.bit_length() - 7, w.low_first)
    tensors = nvrtc.aligned(x)[:, None], as_int32(counts), as_int32(gather), bias, None, y
    ring.multiply(FORMAT, tiling, ring.Operands(*tensors, experts, n, top_k), weights)
    return y
