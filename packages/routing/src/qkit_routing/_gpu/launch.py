"""Launches Triton kernels with little host time."""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_COMPILED: dict[tuple[Any, ...], Any] = {}


@triton.jit
def begin(EARLY: tl.constexpr):
    """Every kernel's first step. On Hopper a kernel starts while the one before it runs, and waits for it here."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


@functools.cache
def _starts_early(index: int) -> bool:
    return index >= 0 and not torch.version.hip and torch.cuda.get_device_capability(index) >= (9, 0)


def launch(
    kernel: Any,
    grid: int,
    tensors: tuple[Tensor | None, ...],
    numbers: tuple[float, ...],
    constants: tuple[Any, ...],
    warps: int,
) -> None:
    """Runs `kernel(*tensors, *numbers, *constants, EARLY)` on the first tensor's device, on its current stream.

    Triton takes longer to find a compiled kernel again than these take to run, so we keep our own index. That is sound
    because tensors are contiguous, and numbers fit 32 bits and are listed in the kernel's `do_not_specialize`.
    """
    if grid == 0:
        return None
    assert tensors[0] is not None
    index = tensors[0].get_device()
    if index >= 0 and index != torch._C._cuda_getDevice():
        with torch.cuda.device(index):
            return launch(kernel, grid, tensors, numbers, constants, warps)
    early = _starts_early(index)
    addresses = [t if t is None else t.data_ptr() for t in tensors]
    key = id(kernel), index, constants, warps, *[t if t is None else t.dtype for t in tensors]
    if math.gcd(16, *filter(None, addresses)) < 16:
        key += tuple(not a or a % 16 == 0 for a in addresses)
    if (compiled := _COMPILED.get(key)) is not None:
        head = torch._C._cuda_getCurrentRawStream(index), compiled.function, compiled.packed_metadata
        compiled.run(grid, 1, 1, *head, None, None, None, *addresses, *numbers, *constants, early)  # no launch hooks
    else:  # without fused multiply-adds, sums equal the CPU's bit for bit
        options = {"num_warps": warps, "num_stages": 1, "launch_pdl": early, "enable_fp_fusion": False}
        _COMPILED[key] = kernel[(grid,)](*tensors, *numbers, *constants, early, **options)
    return None
