"""Plans and launches transform.cu."""

import functools

import torch
from torch import Tensor

from ..._runtime import cards, nvrtc
from ..._runtime.cards import Card
from ..._runtime.nvrtc import C_TYPES, Kernel, aligned


def covers(x: Tensor, shards: int, *others: Tensor | None) -> bool:
    known = all(t is None or t.dtype in C_TYPES for t in others)
    return shards == 1 and x.shape[1] in (4096, 8192, 16384) and known and nvrtc.usable(x.device)


@functools.cache
def plan(n: int, inward: bool, dtypes: tuple[torch.dtype, ...], card: Card) -> Kernel:
    """`dtypes` are those of the input, the output, the scales and the bias."""
    types = zip(("In", "Out", "Scale", "Bias"), (C_TYPES[dtype] for dtype in dtypes), strict=True)
    sizes: dict[str, int | str] = {"LOG_THREADS": n.bit_length() - 6, "NORM": f"{n**-0.5}f", "INWARD": int(inward)}
    return Kernel(("transform",), sizes | dict(types), n // 32, 4 * n + 64, card.pdl)


def transform(
    x: Tensor, out: Tensor, scales: Tensor | None, bias: Tensor | None, row_scale: Tensor | None, inward: bool
) -> None:
    """Fills contiguous `out`; see transform.cu."""
    tensors = [None if t is None else aligned(t) for t in (x, scales, bias)]
    dtypes = tuple([torch.float32 if t is None else t.dtype for t in (x, out, scales, bias)])
    nvrtc.launch(
        plan(x.shape[1], inward, dtypes, cards.card_of(x.device)), x.device, (x.shape[0], 1), *tensors, row_scale, out
    )
