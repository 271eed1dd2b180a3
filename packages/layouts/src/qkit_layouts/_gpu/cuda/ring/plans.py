"""Builds and launches the ring's matmul."""

import functools
import math
import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._runtime import cards, nvrtc
from .tiling import Format, Tiling

_PROBLEM = struct.Struct("6Q6i2f")


class Operands(NamedTuple):
    """All but the weights. Every tensor is contiguous, x is aligned, and `counts` and `gather` are int32.

    Attributes:
        x: [tokens, planes, K] in 16 bits, whose planes add up to the input.
    """

    x: Tensor
    counts: Tensor | None
    gather: Tensor | None
    bias: Tensor | None
    gate_weights: Tensor | None
    out: Tensor
    experts: int
    n: int
    top_k: int
    activation: int = 0
    alpha: float = 1.0
    limit: float = math.inf


class Variant(NamedTuple):
    """What a build depends on, besides its format and its tiling."""

    planes: int
    activation: int
    half_chunk: bool  # K is an odd multiple of 32
    whole_runs: bool  # N is a multiple of 4
    number: torch.dtype
    bias: torch.dtype
    gate: torch.dtype
    out: torch.dtype


def _wgmma(n: int, kind: str) -> str:
    sums = n // 2
    names, operands = ", ".join(f"%{i}" for i in range(sums)), ", ".join(f'"+f"(d[{i}])' for i in range(sums))
    left = ", ".join(f"%{sums + i}" for i in range(4))
    instruction = f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{kind}.{kind}"
    return f"""template <> DEVICE void wgmma<{n}>(float (&d)[{sums}], const u32 (&a)[4], u64 b) {{
  asm volatile("{instruction} {{{names}}}, {{{left}}}, %{sums + 4}, 1, 1, 1, 0;"
               : {operands} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}}
"""


@functools.cache
def plan(format: Format, tiling: Tiling, variant: Variant, card: cards.Card) -> nvrtc.Kernel:
    (stages, shared_bytes), wgmma = tiling.stages_and_bytes(format, variant.planes, card), tiling.takes_wgmma(card)
    values: dict[str, Any] = tiling._asdict() | variant._asdict() | {"stages": stages, "shared_bytes": shared_bytes}
    values |= {"balanced": tiling.balanced, "wgmma": wgmma, "slice": tiling.slice(card)}
    values |= {"consumer_registers": tiling.consumer_registers if card.is_hopper else 0}
    defines = {name.upper(): nvrtc.C_TYPES.get(value) or int(value) for name, value in values.items()}
    widths = range(tiling.token_step, tiling.tokens + 1, tiling.token_step) if wgmma else ()
    defines["WGMMA_FOR_EACH_WIDTH"] = "".join(_wgmma(n, str(defines["NUMBER"])) for n in widths).replace("\n", " ")
    files = [f"ring/{name}" for name in ("instructions", "schedule", "epilogue", "producer", "consumer", "matmul")]
    files.insert(3, format.file)
    return nvrtc.Kernel(tuple(files), defines, tiling.threads, shared_bytes, card.pdl, card.is_hopper)


def multiply(format: Format, tiling: Tiling, operands: Operands, weights: bytes) -> None:
    """`weights` has the fields that the format's `Arguments` adds to `Problem`. K is a multiple of 32."""
    x, _, _, bias, gate_weights, out, experts, n, top_k, activation, alpha, limit = operands
    (tokens, planes, k), card = x.shape, cards.card_of(x.device)
    kinds = [out.dtype if t is None else t.dtype for t in (x, bias, gate_weights, out)]
    kernel = plan(format, tiling, Variant(planes, activation, k % 64 != 0, n % 4 == 0, *kinds), card)
    pointers = [0 if t is None else t.data_ptr() for t in operands[:6]]
    problem = _PROBLEM.pack(*pointers, tokens, out.shape[0], experts, n, k, top_k, alpha, limit)
    nvrtc.launch(kernel, x.device, (card.processors, 1), problem + weights)
