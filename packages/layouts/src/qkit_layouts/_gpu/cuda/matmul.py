"""Builds and launches the Hopper matmul."""

import functools
import struct
from importlib import resources
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ops import warn_slow
from . import tiling as tilings
from .tiling import Tiling

_C_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}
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


def source(tiling: Tiling, variant: Variant) -> str:
    stages, shared_bytes = tiling.stages_and_bytes(variant.planes)
    derived = {
        "balanced": tiling.balanced,
        "stages": stages,
        "shared_bytes": shared_bytes,
        "consumer_registers": tiling.consumer_registers,
    }
    values: dict[str, Any] = tiling._asdict() | variant._asdict() | derived
    defines = [f"#define {name.upper()} {_C_TYPES.get(value) or int(value)}\n" for name, value in values.items()]
    folder = resources.files(__package__)
    first, *rest = ((folder / f"{name}.cu").read_text("utf-8") for name in _FILES)
    widths = range(tiling.token_step, tiling.tokens + 1, tiling.token_step) if not tiling.balanced else ()
    return "".join([*defines, first, *map(_wgmma, widths), *rest])


@functools.cache
def processors(device: torch.device) -> int:
    """The number of SMs if the kernel can run on this device, and 0 if not."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) != (9, 0):
        return 0
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        warn_slow(f"NVRTC is not available ({error}), so the MXFP4 matmul uses its slower Triton form")
        return 0
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def _kernel(tiling: Tiling, variant: Variant, device: int) -> Any:
    from .. import nvrtc

    binary, shared_bytes = nvrtc.build(source(tiling, variant), "90a"), tiling.stages_and_bytes(variant.planes)[1]
    return nvrtc.Kernel(binary, "matmul", device, tiling.threads, shared_bytes, early=True)


def launch(
    x: Tensor,
    data: Tensor,
    scales: Tensor,
    counts: Tensor | None,
    gather: Tensor | None,
    bias: Tensor | None,
    gate_weights: Tensor | None,
    out: Tensor,
    n: int,
    scale_warps: int,
    top_k: int,
    activation: int,
    alpha: float,
    limit: float,
) -> None:
    """x is bf16 [tokens, planes, K], with K a multiple of 32. Every tensor is contiguous, the first three aligned."""
    (tokens, planes, k), rows, experts, sms = x.shape, out.shape[0], data.shape[0], processors(x.device)
    tiling = tilings.choose(rows, experts, n, planes, sms)
    kinds = [out.dtype if t is None else t.dtype for t in (bias, gate_weights, out)]
    kernel = _kernel(tiling, Variant(planes, activation, k % 64 != 0, n % 4 == 0, *kinds), x.get_device())
    pointers = [0 if t is None else t.data_ptr() for t in (x, data, scales, counts, gather, bias, gate_weights, out)]
    strides = data.numel() // experts // 16, scales.numel() // experts // 16
    sizes = tokens, rows, experts, n, k, top_k, scale_warps.bit_length() - 1
    kernel(sms, _PROBLEM.pack(*pointers, *strides, *sizes, alpha, limit))
