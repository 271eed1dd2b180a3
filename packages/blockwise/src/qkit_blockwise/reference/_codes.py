"""Blockwise encoding and decoding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._coded import Coded
from .._tables import ranking


def _blocks(x: Tensor, blocksize: int) -> Tensor:
    blocksize = max(min(blocksize, x.numel()), 1)
    return F.pad(x.flatten(), (0, -x.numel() % blocksize)).view(-1, blocksize)


def encode(x: Tensor, table: Tensor, blocksize: int, kind: str = "custom") -> tuple[Tensor, Tensor]:
    """The flat codes of x, two to a byte for a table of 16, and each block's scale. `kind` is a hint to kernels."""
    blocks = _blocks(x.float(), blocksize)
    scale = blocks.abs().amax(1, keepdim=True)
    inverse = 1 / scale
    u = torch.where(inverse.isinf(), blocks / scale, blocks * inverse).clamp(-1, 1)
    u = torch.where((scale > 0) & scale.isfinite(), u, 0).flatten()[: x.numel()]
    midpoints, order = ranking(table)
    if len(table) == 16:
        u = F.pad(u, (0, len(u) % 2))
    codes = order[torch.searchsorted(midpoints, u)].to(torch.uint8)
    return codes[::2] * 16 + codes[1::2] if len(table) == 16 else codes, scale[:, 0].clone()


def decode(w: Coded, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values of a coded tensor."""
    codes, scales = w.codes.flatten().long(), w.absmax.flatten()
    if w.nested_absmax is not None and w.nested_table is not None and w.offset is not None:
        inner = Coded(scales, w.nested_table, w.nested_absmax, None, None, None, scales.shape, w.nested_blocksize)
        scales = decode(inner) + w.offset.flatten()
    if w.bits == 4:
        pairs = (codes % 16, codes // 16) if w.low_first else (codes // 16, codes % 16)
        codes = torch.stack(pairs, 1).flatten()[: w.size]
    values = _blocks(w.table.flatten()[codes], w.blocksize) * scales[:, None]
    return values.flatten()[: w.size].to(dtype, copy=True).view(w.shape)
