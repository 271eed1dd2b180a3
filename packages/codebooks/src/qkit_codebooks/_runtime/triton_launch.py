"""Launches Triton kernels, within what the card offers."""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from . import cards
from ._compat import current_device, run_compiled


@triton.jit
def wait_for_earlier_kernels(PDL: tl.constexpr) -> None:
    """With programmatic dependent launch, a kernel starts while the one before it runs, and must wait for it here."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()  # only now, since a later kernel may take its own start as proof that those are done


def power_of_two(n: int) -> int:
    """The least that is at least n. Triton's own function takes ten times as long to call."""
    return 1 << (n - 1).bit_length()


def launch(kernel: Any, grid: int | tuple[int, ...], *arguments: Any, **options: Any) -> Any:
    """On the first argument's device. A kernel whose last parameter is `PDL` gets that from the card."""
    grid, card = grid if isinstance(grid, tuple) else (grid,), cards.card_of(arguments[0].device)
    if not grid[0]:
        return None
    options.setdefault("enable_fp_fusion", True)  # Triton 3.10 changes its default
    if kernel.arg_names[-1] == "PDL":
        options["PDL"] = options["launch_pdl"] = card.pdl
    with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device, not the tensor's
        if card.emulated:
            options["arch"] = f"sm{card.arch}"  # Triton lowers it for that card, and assembles it for the real one
            needs = kernel.warmup(*arguments, grid=grid, **options).metadata
            card.check_launch(kernel.__name__, needs.shared, needs.launch_pdl)
        return kernel[grid](*arguments, **options)


@functools.lru_cache(maxsize=4096)
def _known_build(*key: Any) -> list[Any]:
    return []


def relaunch(
    kernel: Any,
    programs: int,
    tensors: tuple[Any, ...],
    numbers: tuple[Any, ...],
    constants: tuple[Any, ...],
    warps: int,
) -> None:
    """`launch`, for a small kernel: Triton takes longer to find its build again than such a kernel runs.

    One build serves all `numbers`, so they must fit 32 bits and be in the kernel's `do_not_specialize`. It has one
    stage and no fused multiply-adds, so that its sums equal the CPU's bit for bit.
    """
    index, addresses = tensors[0].get_device(), [t if t is None else t.data_ptr() for t in tensors]
    known: list[Any] = []
    if programs and index >= 0 and index == current_device() and math.gcd(16, *filter(None, addresses)) == 16:
        known = _known_build(id(kernel), index, warps, constants, *[t if t is None else t.dtype for t in tensors])
    if known:
        run_compiled(known[0], programs, index, *addresses, *numbers, *constants, *known[1])
        return
    options = {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": False}
    compiled = launch(kernel, programs, *tensors, *numbers, *constants, **options)
    known[:] = compiled, [cards.card_of(tensors[0].device).pdl] if kernel.arg_names[-1] == "PDL" else []
