"""Launches the ring's matmul on MXFP4 weights."""

import struct
from typing import Any

import torch
from torch import Tensor

from ..._formats import BLOCK
from ..._runtime import cards, nvrtc
from ..triton.matmul import as_planes
from . import ring

FORMAT = ring.Format("mxfp4", chunk_bytes=34)
_WEIGHTS = struct.Struct("2Q2qi4x")


def tiling_for(x: Tensor, rows: int, experts: int, n: int) -> ring.Tiling | None:
    """None unless the kernel takes it. That needs whole blocks, and counts its tiles and x's pieces in 32 bits."""
    if not x.shape[1] or x.shape[1] % BLOCK or max(2 * x.nbytes, rows * n) >= 1 << 35 or not nvrtc.usable(x.device):
        return None
    return ring.choose(FORMAT, rows, experts, n, 3 if x.dtype == torch.float32 else 1, cards.card_of(x.device))


def multiply(
    tiling: ring.Tiling, x: Tensor, data: Tensor, scales: Tensor, rest: tuple[Any, ...], n: int, *settings: Any
) -> None:
    """As `triton.matmul.multiply`."""
    experts, (scale_warps, *others) = data.shape[0], settings
    strides = data.numel() // experts // 16, scales.numel() // experts // 16
    weights = _WEIGHTS.pack(data.data_ptr(), scales.data_ptr(), *strides, scale_warps.bit_length() - 1)
    fields = as_planes(x) if x.dtype == torch.float32 else x[:, None], *rest, experts, n, *others
    ring.multiply(FORMAT, tiling, ring.Operands._make(fields), weights)
