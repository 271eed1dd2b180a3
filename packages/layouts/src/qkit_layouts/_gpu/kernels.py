"""The operations on a GPU: tile sizes and launches. Each function has the arguments of its twin in `reference`."""

from typing import Any

import torch
from torch import Tensor

from .._formats import BLOCK, ELEMENTS, HALVES, PLAIN, ceil_div, swizzled_scale_shape, swizzled_value_shape
from .._matmul_op import owners
from ..quantize import new_dequantized, new_quantized
from ..reference.matmul import activate
from .cuda import matmul as cuda_matmul
from .triton import matmul as triton_matmul
from .triton import quantize as triton_quantize
from .triton import swizzle as triton_swizzle

_PLANES = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
# Blocks and warps of a program. A block that is not contiguous would be spread over the warps, so those get just one.
_BLOCKS, _STRIDED_BLOCKS = (128, 4), (64, 1)
_WIDE_TILE, _TALL_TILE = (1, 16), (8, 2)  # groups and chunks of a swizzle, by the axis that is contiguous
_SCALE_CHUNKS = 32


def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    if programs:
        with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device, not the tensor's
            kernel[(programs,)](*arguments, **options)


def _aligned(tensor: Tensor) -> Tensor:
    """Contiguous, and on the 16-byte boundary that vector loads need."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _over_blocks(
    kernel: Any, tile: tuple[int, int], tensors: tuple[Tensor, ...], shape: torch.Size, *constants: Any
) -> None:
    (outer, length, inner), (step, warps) = shape, tile
    count = outer * ceil_div(length, BLOCK)
    step = step if inner == 1 else min(max(1 << (inner - 1).bit_length(), 4), step)
    programs = ceil_div(count, step) if inner == 1 else count * ceil_div(inner, step)
    sizes = count, length, inner, step, inner > 1, length % BLOCK != 0
    launch(kernel, programs, *tensors, *sizes, *constants, num_warps=warps)


def quantize(x: Tensor, elem: str, scale_mode: str, ties: str) -> tuple[Tensor, Tensor]:
    out, e, tile = new_quantized(x, elem), ELEMENTS[elem], _BLOCKS if x.shape[2] == 1 else _STRIDED_BLOCKS
    constants = e.per_byte, e.mantissa_bits, e.emin, e.emax, e.largest, scale_mode, ties == "away"
    _over_blocks(triton_quantize.quantize_kernel, tile, (x.contiguous(), *out), x.shape, *constants)
    return out


def dequantize(data: Tensor, scales: Tensor, elem: str, dtype: torch.dtype) -> Tensor:
    out, e = new_dequantized(data, scales, elem, dtype), ELEMENTS[elem]
    tensors = data.contiguous(), scales.contiguous(), out
    _over_blocks(triton_quantize.dequantize_kernel, _BLOCKS, tensors, out.shape, e.per_byte, e.mantissa_bits, e.emin)
    return out


def _in_runs(data: Tensor) -> tuple[Tensor, int]:
    """The int32 view and 4, if its rows are whole aligned runs of 16 bytes; otherwise itself and 1."""
    places = data.data_ptr(), data.storage_offset(), data.shape[2], *data.stride()[:2]
    return (data.view(torch.int32), 4) if data.stride(2) == 1 and not any(n % 16 for n in places) else (data, 1)


def _value_tiles(shape: torch.Size, tile: tuple[int, int]) -> int:
    return shape[0] * ceil_div(shape[1], 16 * tile[0]) * ceil_div(shape[2], 32 * tile[1])


def swizzle_values(data: Tensor, mma_version: int) -> Tensor:
    out = data.new_empty(len(data), *swizzled_value_shape(*data.shape[1:]))
    if out.numel():
        (source, run), tile = _in_runs(data), _TALL_TILE if data.stride(1) == 1 else _WIDE_TILE
        sizes = [size // run for size in (source.shape[2], *source.stride()[:2])]
        arguments = source, out.view(torch.int32), data.shape[1], *sizes, data.stride(2), run, *tile, mma_version
        launch(triton_swizzle.swizzle_values_kernel, _value_tiles(data.shape, tile), *arguments)
    return out


def unswizzle_values(data: Tensor, rows: int, columns: int, mma_version: int) -> Tensor:
    out = data.new_empty(len(data), rows, columns)
    if out.numel():
        target, run = _in_runs(out)
        arguments = _words(data), target, rows, target.shape[2] // run, run, *_WIDE_TILE, mma_version
        launch(triton_swizzle.unswizzle_values_kernel, _value_tiles(out.shape, _WIDE_TILE), *arguments)
    return out


def _words(swizzled: Tensor) -> Tensor:
    return _aligned(swizzled).view(-1).view(torch.int32)


def _move_scales(plain: Tensor, swizzled: Tensor, warps: int, forward: bool) -> None:
    programs = len(swizzled) * swizzled.shape[1] * ceil_div(swizzled.shape[2], 64 * _SCALE_CHUNKS)
    sizes = *plain.shape[1:], *plain.stride()
    launch(triton_swizzle.scales_kernel, programs, plain, swizzled, *sizes, warps, _SCALE_CHUNKS, forward)


def swizzle_scales(scales: Tensor, warps: int) -> Tensor:
    out = scales.new_empty(len(scales), *swizzled_scale_shape(scales.shape[1], scales.shape[2], warps))
    _move_scales(scales, out, warps, True)
    return out


def unswizzle_scales(scales: Tensor, rows: int, blocks: int, warps: int) -> Tensor:
    out = scales.new_empty(len(scales), rows, blocks)
    _move_scales(out, scales.contiguous(), warps, False)
    return out


def _int32(indices: Tensor | None) -> Tensor | None:
    if indices is not None and indices.dtype == torch.int64:
        indices = indices.clamp(-1, 2**31 - 1)  # what is out of range must not wrap back into it
    return None if indices is None else indices.int().contiguous()


def _has_packed_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (9, 0)


def _triton_tiles(rows: int, experts: int, grouped: bool) -> tuple[int, int, int]:
    """Rows in a tile, the most tiles, and the experts padded to a power of two that has room for one more."""
    step = 32 if rows <= 32 * experts else 64 if rows <= 64 * experts else 128  # Triton 3.6 got 16 wrong on Hopper
    tiles = min(rows, ceil_div(rows + grouped * experts * (step - 1), step))  # however the rows fall
    return step, tiles, 1 << experts.bit_length()


def _planes(x: Tensor) -> Tensor:
    """bfloat16 [tokens, planes, K], which adds up to x."""
    if x.dtype == torch.bfloat16:
        return x[:, None]
    (tokens, k), planes = x.shape, _PLANES[x.dtype]
    out = x.new_empty(tokens, planes, k, dtype=torch.bfloat16)
    launch(triton_matmul.planes_kernel, tokens * ceil_div(k, 1024), x, out, k, planes, 1024)
    return out


def matmul(
    x: Tensor,
    data: Tensor,
    scales: Tensor,
    counts: Tensor | None,
    gather: Tensor | None,
    bias: Tensor | None,
    gate_weights: Tensor | None,
    n: int,
    scale_warps: int,
    top_k: int,
    activation: int,
    alpha: float,
    limit: float,
    dtype: torch.dtype,
) -> Tensor:
    (tokens, k), rows, experts = x.shape, (x if gather is None else gather).shape[0], data.shape[0]
    if activation == HALVES and n % 32:  # a gate and its up are not in the same place of their groups
        z = matmul(x, data, scales, counts, gather, bias, None, n, scale_warps, top_k, PLAIN, 1, 1, torch.float32)
        z = activate(z, activation, alpha, limit)
        if gate_weights is not None and counts is not None:
            z *= gate_weights.where(owners(counts, rows) < experts, 0)[:, None]
        return z.to(dtype)
    out = x.new_empty(rows, n if activation == PLAIN else n // 2, dtype=dtype)
    if not out.numel() or not experts:
        return out.zero_()
    x, data, scales = _aligned(x), _aligned(data), _aligned(scales)
    bias, gate_weights = (t if t is None else t.contiguous() for t in (bias, gate_weights))
    rest = _int32(counts), _int32(gather), bias, gate_weights, out
    # The Hopper kernel takes whole blocks, and counts its tiles and the 16-byte pieces of x in 32 bits.
    if k and k % BLOCK == 0 and max(2 * x.nbytes, rows * n) < 1 << 35 and cuda_matmul.processors(x.device):
        cuda_matmul.launch(_planes(x), data, scales, *rest, n, scale_warps, top_k, activation, alpha, limit)
        return out
    step, tiles, padded = _triton_tiles(rows, experts, counts is not None)
    features = 128 if step == 128 and x.dtype == torch.bfloat16 else 64
    sizes = tokens, rows, experts, n, k, data[0].numel() // 4, scales[0].numel(), top_k, alpha, limit
    constants = features, step, padded, scale_warps, _has_packed_bf16(x.device), k % BLOCK != 0, activation
    arguments = x, _words(data), scales, *rest, *sizes, *constants
    launch(triton_matmul.matmul_kernel, tiles * ceil_div(n, features), *arguments, num_warps=features // 16)
    return out


def matmul_transposed(y: Tensor, data: Tensor, scales: Tensor, counts: Tensor | None, k: int, warps: int) -> Tensor:
    (rows, n), experts = y.shape, len(data)
    out = y.new_empty(rows, k, dtype=torch.float32)
    if not out.numel() or not data.numel():
        return out.zero_()
    step, tiles, padded = _triton_tiles(rows, experts, counts is not None)
    tensors = y.contiguous(), _words(data), scales.contiguous(), _int32(counts), out
    sizes = rows, experts, n, k, data[0].numel() // 4, scales[0].numel()
    constants = step, padded, warps, _has_packed_bf16(y.device)
    launch(triton_matmul.transposed_kernel, tiles * ceil_div(k, 64), *tensors, *sizes, *constants)
    return out
