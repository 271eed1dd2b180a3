"""The steps of `reference`, on the Triton kernels."""

import functools
import math
from typing import Any

import torch
import triton
from torch import Tensor

from ..parts import Attention, Cache
from .triton import attention as triton_attention
from .triton import steps as triton_steps

# Keys in a tile, warps and stages, for 16-bit heads up to 128 wide. The prefill's tiles are of ROWS tokens.
DECODE, PREFILL, ROWS = (64, 4, 2), (64, 4, 3), 64
PROGRAMS_PER_PROCESSOR = 2


@functools.cache
def _gpu(device: torch.device) -> tuple[int, bool]:
    """Its multiprocessors, and whether a launch can overlap the one before it."""
    if device.type != "cuda":  # the interpreter
        return 4, False
    found = torch.cuda.get_device_properties(device)
    return found.multi_processor_count, found.major >= 9 and not torch.version.hip


def launch(kernel: Any, grid: tuple[int, ...], warps: int, stages: int, *arguments: Any) -> None:
    early = _gpu(arguments[0].device)[1]
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, early, num_warps=warps, num_stages=stages, launch_pdl=early)


def add_norm(x: Tensor, residual: Tensor | None, alpha: float, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x, n = x.contiguous(), x.shape[-1]
    out, total, block = torch.empty_like(x), x if residual is None else torch.empty_like(x), triton.next_power_of_2(n)
    tensors = x, residual, weight.contiguous(), out, total
    launch(
        triton_steps.norm_kernel, (x.numel() // n,), min(max(block // 512, 1), 16), 1, *tensors, alpha, eps, n, block
    )
    return out, total


def gate(x: Tensor) -> Tensor:
    out = x.new_empty(*x.shape[:-1], n := x.shape[-1] // 2)
    launch(triton_steps.gate_kernel, (out.numel() // n * -(-n // 1024),), 4, 1, x.contiguous(), out, n, 1024)
    return out


def _fitted(tiling: tuple[int, int, int], head_bytes: int) -> tuple[int, int, int]:
    """Wider heads take smaller tiles, so that the stages fit the shared memory of any GPU."""
    tile, warps, stages = tiling
    return tiling if head_bytes <= 256 else (max(tile * 256 // head_bytes, 16), warps, min(stages, 2))


def attend(qkv: Tensor, attention: Attention, states: Tensor, cache: Cache) -> Tensor:
    heads, kv_heads, width, scale, window, sinks, q_norm, k_norm, eps = attention
    (batch, tokens, _), qkv, capacity = qkv.shape, qkv.contiguous(), states.shape[3]
    out, padded = qkv.new_empty(batch, tokens, heads * width), max(triton.next_power_of_2(width), 16)
    cached, sizes = (*states, cache.angles, cache.filled, cache.padding), (heads, kv_heads, width, padded)
    scale *= math.log2(math.e)
    if tokens > 1:
        grid, numbers = (batch * kv_heads, -(-tokens // 16)), (tokens, capacity)
        launch(triton_attention.store_kernel, grid, 4, 1, qkv, *cached, k_norm, eps, *numbers, *sizes, 16)
        (tile, *options), rows = _fitted(PREFILL, padded * qkv.itemsize), ROWS if qkv.itemsize == 2 else 16
        arguments = qkv, out, *cached, sinks, q_norm, eps, scale, *numbers, window, *sizes, rows, tile
        launch(triton_attention.prefill_kernel, (batch * heads, -(-tokens // rows)), *options, *arguments)
        return out
    (tile, *options), members = _fitted(DECODE, padded * qkv.itemsize), triton.next_power_of_2(heads // kv_heads)
    most = max(min(8192 // (members * padded), 16), 1)  # whose sums one program can hold
    splits = max(min(PROGRAMS_PER_PROCESSOR * _gpu(qkv.device)[0] // (batch * kv_heads), most), 1)
    partial = qkv.new_empty(batch * kv_heads * splits, members, padded + 4, dtype=torch.float32)
    tensors = qkv, out, *cached, sinks, q_norm, k_norm, partial, cache.arrivals
    arguments = *tensors, eps, scale, capacity, window, *sizes, members, tile, most
    launch(triton_attention.decode_kernel, (batch * kv_heads, splits), *options, *arguments)
    return out
