"""Plans and launches `few_rows.cu`."""

import functools
import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._coded import Coded
from ..._runtime import cards, nvrtc

_ARGUMENTS = struct.Struct("11Q9i4x")
_C_TYPES = {None: "int", torch.int32: "int", torch.int64: "long long"}


class Tiling(NamedTuple):
    warps: int
    tiles: int  # of 16 rows of W
    octets: int  # of 8 rows of x
    resident: int  # blocks that must fit on one multiprocessor


def choose_tiling(rows: int, N: int, experts: int, processors: int) -> Tiling:
    """As measured on an H100: the smallest blocks that all run at once. `experts` is 0 for a dense product."""
    if experts:
        return (
            Tiling(8, 2, 1, 3)
            if rows <= 4 * experts
            else Tiling(4, 4, 2, 3)
            if rows <= 16 * experts
            else Tiling(4, 4, 4, 2)
        )
    tiles = N / (16 * processors)  # for each multiprocessor
    if rows <= 8:
        return (
            Tiling(16, 1, 1, 2)
            if tiles <= 1 + (rows <= 4)
            else Tiling(16, 2, 1, 2)
            if tiles <= 4
            else Tiling(8, 4, 1, 2)
        )
    if rows <= 16:
        return Tiling(16, 1 if tiles <= 1 else 2 if tiles <= 2 else 4, 2, 1) if tiles <= 4 else Tiling(8, 4, 2, 2)
    return Tiling(8, 2 if tiles * -(-rows // 32) <= 2 else 4, 4, 1)


@functools.cache
def _kernel(
    tiling: Tiling, card: cards.Card, dtype: torch.dtype, nested: bool, counts: Any, gather: Any
) -> nvrtc.Kernel:
    """The build for these dtypes of x, `counts` and `gather`."""
    defines = {name.upper(): value for name, value in tiling._asdict().items()}
    defines |= {"BFLOAT": int(dtype == torch.bfloat16), "NESTED": int(nested), "GROUPED": int(counts is not None)}
    defines |= {"Count": _C_TYPES[counts], "Index": _C_TYPES[gather]}
    return nvrtc.Kernel(("few_rows",), defines, 32 * tiling.warps, 0, card.pdl)


def takes(x: Tensor, w: Coded) -> bool:
    """It needs 16-bit x and rows of whole runs, counts runs in 32 bits, and finds nested scales by a shift."""
    return (
        x.dtype != torch.float32
        and w.shape[-1] % 32 == 0
        and w.size < 2**36
        and w.shape[-1] < 2**26
        and w.codes.data_ptr() % 16 == 0
        and w.nested_blocksize.bit_count() == 1
        and nvrtc.usable(x.device)
    )


def count_tiles(rows: int, height: int, experts: int) -> int:
    """The most tiles that `rows` can need. The rows after all experts have tiles too."""
    return min(rows, (rows + (height - 1) * (experts + 1)) // height)


@functools.lru_cache(maxsize=1024)
def _plan(card: cards.Card, rows: int, N: int, experts: int, *kinds: Any) -> tuple[Any, int]:
    """The kernel, and its count of blocks."""
    tiling = choose_tiling(rows, N, experts, card.processors)
    blocks = -(-N // (16 * tiling.tiles)) * count_tiles(rows, 8 * tiling.octets, experts)
    return _kernel(tiling, card, *kinds), blocks


def matmul(
    x: Tensor, w: Coded, bias: Tensor | None, counts: Tensor | None, gather: Tensor | None, top_k: int
) -> Tensor:
    (N, K), experts = w.shape[-2:], 0 if counts is None else w.shape[0]
    rows = (x if gather is None else gather).shape[0]
    x, y = x.clone() if x.data_ptr() % 16 else x, x.new_empty((rows, N))
    indices = None if counts is None else counts.dtype, None if gather is None else gather.dtype
    kernel, blocks = _plan(cards.card_of(x.device), rows, N, experts, x.dtype, w.offset is not None, *indices)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (*w[:6], x, bias, counts, gather, y)]
    sizes = rows, min(x.shape[0] * top_k, 2**31 - 1), top_k, experts or 1, N, K // 32
    shifts = w.blocksize.bit_length() - 6, min(w.nested_blocksize.bit_length() - 1, 31)
    nvrtc.launch(kernel, x.device, (blocks, 1), _ARGUMENTS.pack(*addresses, *sizes, *shifts, w.low_first))
    return y
