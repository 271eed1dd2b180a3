"""Builds and launches the Hopper matmul."""

import functools
import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime import cards, nvrtc
from . import tiling as tilings
from .tiling import Tiling

_PROBLEM = struct.Struct("8Q2q7i2f4x")
_FILES = "hopper", "schedule", "epilogue", "producer", "consumer", "matmul"


class Variant(NamedTuple):
    """What a build depends on, besides its tiling."""

    planes: int
    activation: int
    half_chunk: bool  # K is an odd number of blocks
    whole_runs: bool  # N is a multiple of 4
    bias: torch.dtype
    gate: torch.dtype
    out: torch.dtype


def _wgmma(n: int) -> str:
    sums = n // 2
    names, operands = ", ".join(f"%{i}" for i in range(sums)), ", ".join(f'"+f"(d[{i}])' for i in range(sums))
    left = ", ".join(f"%{sums + i}" for i in range(4))
    return f"""template <> DEVICE void wgmma<{n}>(float (&d)[{sums}], const u32 (&a)[4], u64 b) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{n}k16.f32.bf16.bf16 {{{names}}}, {{{left}}}, %{sums + 4}, 1, 1, 1, 0;"
               : {operands} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}}
"""


@functools.cache
def plan(tiling: Tiling, variant: Variant, card: cards.Card) -> nvrtc.Kernel:
    stages, shared_bytes = tiling.stages_and_bytes(variant.planes, card)
    values: dict[str, Any] = tiling._asdict() | variant._asdict() | {"stages": stages, "shared_bytes": shared_bytes}
    values |= {"balanced": tiling.balanced, "consumer_registers": tiling.consumer_registers}
    defines = {name.upper(): nvrtc.C_TYPES.get(value) or int(value) for name, value in values.items()}
    widths = range(tiling.token_step, tiling.tokens + 1, tiling.token_step) if not tiling.balanced else ()
    defines["WGMMA_FOR_EACH_WIDTH"] = "".join(map(_wgmma, widths)).replace("\n", " ")
    return nvrtc.Kernel(_FILES, defines, tiling.threads, shared_bytes, pdl=True, needs_hopper=True)


def usable(device: torch.device) -> bool:
    return cards.card_of(device).is_hopper and nvrtc.usable(device)


def multiply(x: Tensor, data: Tensor, scales: Tensor, rest: tuple[Any, ...], n: int, *settings: Any) -> None:
    """x is bf16 [tokens, planes, K], with K a multiple of 32. Every tensor is contiguous, the first three aligned."""
    counts, gather, bias, gate_weights, out = rest
    scale_warps, top_k, activation, alpha, limit = settings
    (tokens, planes, k), rows, experts, card = x.shape, out.shape[0], data.shape[0], cards.card_of(x.device)
    tiling = tilings.choose(rows, experts, n, planes, card)
    kinds = [out.dtype if t is None else t.dtype for t in (bias, gate_weights, out)]
    kernel = plan(tiling, Variant(planes, activation, k % 64 != 0, n % 4 == 0, *kinds), card)
    pointers = [0 if t is None else t.data_ptr() for t in (x, data, scales, counts, gather, bias, gate_weights, out)]
    strides = data.numel() // experts // 16, scales.numel() // experts // 16
    sizes = tokens, rows, experts, n, k, top_k, scale_warps.bit_length() - 1
    nvrtc.launch(kernel, x.device, (card.processors, 1), _PROBLEM.pack(*pointers, *strides, *sizes, alpha, limit))
