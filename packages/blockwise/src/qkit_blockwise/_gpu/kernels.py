"""The forms of `reference`, on the GPU kernels."""

import functools
import math
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from .._coded import Coded
from .._rules import BLOCK, Batch
from .._tables import buckets, builtin, ranking
from .cuda import matmul as cuda_matmul
from .triton import codes as triton_codes
from .triton import int8 as triton_int8
from .triton import matmul as triton_matmul
from .triton import step as triton_step

# Values that a program holds at a time, and its warps: the fastest of those tried on an H100.
ENCODE_TILES = {"signed": (4096, 2), "nf4": (4096, 4)}
DECODE_TILE, STEP_TILE, STEP_LAPS = (4096, 4), (512, 2), 4
LONGEST_BLOCK = 8192  # that registers hold
FUSED_ROWS = 96  # with more rows of x, decoding all of W for cuBLAS is faster
TALL_ROWS = 112  # for each expert: with more, Triton's tall tiles are faster
_HOPPER_INT8 = {
    64: (64, 64, 256, 4, 4),
    128: (128, 64, 256, 4, 4),
    256: (64, 128, 128, 4, 4),
    math.inf: (128, 128, 128, 4, 3),
}
_TRITON_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def launch(kernel: Any, programs: int, warps: int, *arguments: Any, stages: int = 1) -> Any:
    """On the first argument's device. The formats round each product and each sum, so nothing is fused unasked."""
    with torch.cuda.device_of(arguments[0]):
        return kernel[(programs,)](*arguments, num_warps=warps, num_stages=stages, enable_fp_fusion=False)


@functools.lru_cache(maxsize=1024)
def _compiled(*key: Any) -> list[Any]:
    return []


def launch_again(kernel: Any, programs: int, warps: int, tensors: tuple[Any, ...], numbers: tuple[Any, ...]) -> None:
    """`launch`, for a call that every layer repeats. Triton takes longer to find its build than the kernel runs."""
    index, addresses = tensors[0].get_device(), [t if t is None else t.data_ptr() for t in tensors]
    if index < 0 or index != torch._C._cuda_getDevice() or math.gcd(16, *filter(None, addresses)) < 16:
        launch(kernel, programs, warps, *tensors, *numbers)
    elif known := _compiled(id(kernel), index, warps, numbers, *[t if t is None else t.dtype for t in tensors]):
        head = torch._C._cuda_getCurrentRawStream(index), known[0].function, known[0].packed_metadata
        known[0].run(programs, 1, 1, *head, None, None, None, *addresses, *numbers)  # no launch hooks
    else:
        known.append(launch(kernel, programs, warps, *tensors, *numbers))


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _search(table: Tensor) -> tuple[Tensor, Tensor]:
    midpoints, order = ranking(table)
    return F.pad(F.pad(midpoints, (1, 0), value=-math.inf), (0, 1), value=math.inf), order.to(torch.uint8)


@functools.cache
def _builtin_search(kind: str, device: torch.device) -> tuple[Tensor, Tensor | None]:
    bounds, order = _search(builtin(kind, torch.device("cpu")))
    if kind in ("signed", "unsigned"):  # buckets as wide as each table allows, so that a warp reads few cache lines
        keys = bounds[bounds > 0][:-1].view(torch.int32).long().numpy()
        bounds = cast(Tensor, buckets(keys, 31, 17 if kind == "signed" else 16))
    return bounds.to(device), order.to(device) if kind == "fp4" else None


def encode(x: Tensor, table: Tensor, blocksize: int, kind: str) -> tuple[Tensor, Tensor]:
    count, blocks = x.numel(), -(-x.numel() // blocksize)
    codes = x.new_empty((count + 1) // 2 if len(table) == 16 else count, dtype=torch.uint8)
    absmax = x.new_empty(blocks, dtype=torch.float32)
    common = x, *(_search(table) if kind == "custom" else _builtin_search(kind, x.device)), codes, absmax, count
    if blocksize > LONGEST_BLOCK:
        launch(triton_codes.encode_long_kernel, blocks, 8, *common, blocksize, kind, 4096)
    else:
        (tile, warps), width = ENCODE_TILES.get(kind, (2048, 4)), _power_of_two(blocksize)
        warps *= max(width // tile, 1)
        rows = max(min(tile // width, 256), 1)
        launch(triton_codes.encode_kernel, -(-blocks // rows), warps, *common, len(codes), kind, blocksize, rows, width)
    return codes, absmax


def _layout(w: Coded) -> tuple[int, int, bool]:
    return w.blocksize, w.nested_blocksize, w.low_first


def decode(w: Coded, dtype: torch.dtype) -> Tensor:
    out = w.codes.new_empty(w.shape, dtype=dtype)
    (tile, warps), run = DECODE_TILE, math.gcd(w.blocksize, 256)
    tile, size = min(tile, 512 * run), out.numel()
    numbers = size, w.codes.numel(), w.bits, *_layout(w), run, tile // run
    launch_again(triton_codes.decode_kernel, -(-size // tile), warps, (*w[:6], out), numbers)
    return out


def matmul_tiling(rows: int, matrices: int, run: int, dtype: torch.dtype, transposed: bool) -> tuple[int, ...]:
    """Tile sizes along the rows of x and the rows and columns of W, warps and stages."""
    if rows <= max(matrices, 2) and not transposed:
        return 1, 8, 512 if run == 32 else 128, 4, 1
    if rows > TALL_ROWS * matrices and run == 32 and dtype != torch.float32:
        return (128, 64, 64, 4, 3) if transposed else (128, 128, 64, 8, 3)
    return 16 if rows <= 16 * matrices or dtype == torch.float32 else 64, 64, 64, 4, 1


def _triton_matmul(
    x: Tensor, w: Coded, bias: Tensor | None, counts: Tensor | None, gather: Tensor | None, top_k: int, transposed: bool
) -> Tensor:
    (N, K), experts = w.shape[-2:], 0 if counts is None else w.shape[0]
    rows = len(x if gather is None else gather)
    y = x.new_empty(rows, K if transposed else N)
    run = math.gcd(K, 32)
    *tile, warps, stages = matmul_tiling(rows, max(experts, 1), run, x.dtype, transposed)
    programs = -(-y.shape[1] // tile[2 if transposed else 1]) * cuda_matmul.count_tiles(rows, tile[0], experts)
    tensors, sizes = (*w.tensors, x, bias, counts, gather, y), (rows, len(x), experts, top_k, N, K)
    constants = *_layout(w), run, transposed, max(_power_of_two(experts + 1), 32), *tile
    launch(triton_matmul.matmul_kernel, programs, warps, *tensors, *sizes, *constants, stages=stages)
    return y


def matmul_4bit(x: Tensor, w: Coded, bias: Tensor | None, transposed: bool) -> Tensor:
    if not transposed and x.shape[0] <= FUSED_ROWS and cuda_matmul.takes(x, w):
        return cuda_matmul.matmul(x, w, bias, None, None, 1)
    if not transposed and x.shape[0] <= 2:
        return _triton_matmul(x, w, bias, None, None, 1, False)
    weight = decode(w, x.dtype)
    return x.mm(weight) if transposed and bias is None else F.linear(x, weight.T if transposed else weight, bias)


def grouped_matmul_4bit(
    x: Tensor, w: Coded, counts: Tensor, gather: Tensor | None, top_k: int, bias: Tensor | None, transposed: bool
) -> Tensor:
    few = len(x if gather is None else gather) <= TALL_ROWS * len(counts)
    if not transposed and few and cuda_matmul.takes(x, w):
        return cuda_matmul.matmul(x, w, bias, counts, gather, top_k)
    return _triton_matmul(x, w, bias, counts, gather, top_k, transposed)


def int8_tiling(M: int, N: int, K: int, hopper: bool) -> tuple[int, int, int, int, int] | None:
    """Tile sizes along M, N and K, warps and stages; or None where cuBLAS takes the sizes and may be the faster."""
    if M <= 16:
        return 16, 32, 256, 4, 4
    tiling = next(tiling for most, tiling in _HOPPER_INT8.items() if most >= M)
    if hopper and K % 16 == 0 and -(-M // tiling[0]) * -(-N // tiling[1]) >= 112:  # enough programs to fill it
        return tiling
    return None if N % 16 == K % 16 == 0 else (64, 64, 64, 4, 3)


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    (M, K), N = a.shape, len(b)
    if (tiling := int8_tiling(M, N, K, a.is_cuda and torch.cuda.get_device_capability(a.device) == (9, 0))) is None:
        a, b = (operand.clone() if operand.data_ptr() % 16 else operand for operand in (a, b))
        return torch._int_mm(a, b.T)
    out, (*tile, warps, stages) = a.new_empty(M, N, dtype=torch.int32), tiling
    programs = -(-M // tile[0]) * -(-N // tile[1])
    launch(triton_int8.int8_matmul_kernel, programs, warps, a, b, out, M, N, K, *tile, stages=stages)
    return out


def int8_quantize(x: Tensor, threshold: float, halve: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    M, K = x.shape
    codes, scales = x.new_empty(M, K, dtype=torch.int8), x.new_empty(M, dtype=torch.float32)
    outliers = x.new_zeros(K, dtype=torch.uint8)
    for wanted, marks in ((None, outliers), (codes, outliers)) if threshold else ((codes, None),):
        launch(triton_int8.int8_rows_kernel, M, 8, x, wanted, scales, marks, K, float(threshold), halve, 4096)
    return codes, scales, outliers.view(torch.bool)


def int8_linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, threshold: float) -> Tensor:
    (M, K), N = x.shape, len(weight)
    codes, row_scales, outliers = int8_quantize(x, threshold, halve=True)
    y, listed = x.new_empty(M, N), x.new_empty(K + 1, dtype=torch.int32) if threshold else None
    if listed is not None:
        launch(triton_int8.int8_list_kernel, 1, 16, outliers.view(torch.uint8), listed, K, 4096)
    tensors = int8_matmul(codes, weight), x, weight, row_scales, scales, bias, listed, y
    height = 8 if M <= 8 else 64
    launch(triton_int8.int8_finish_kernel, -(-M // height) * -(-N // 64), 4, *tensors, M, N, K, height, 64)
    return y


def _step(batch: Batch, clips: Tensor | None, measure: bool) -> Tensor | None:
    (tile, warps), first = STEP_TILE, batch.slots.p[0]
    table, tiles = batch.tiled(tile * STEP_LAPS)
    device, count = first.device, len(table)
    if count == 1:
        launch(triton_step.slot_kernel, 1, 1, slots := first.new_empty(9, dtype=torch.int64), *table[0, :8].tolist())
    else:  # from pinned memory, the host does not wait for the copy
        slots = torch.from_numpy(table)
        slots = slots.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else slots
    tables: list[Tensor | None] = [None] * 4
    if batch.slots.absmax1 is not None:
        kinds = "signed", "unsigned"
        tables = [*(builtin(kind, device) for kind in kinds), *(_builtin_search(kind, device)[0] for kind in kinds)]
    squares = slots.new_empty(tiles, 2, dtype=torch.float64) if measure else None
    rates = (0.0, batch.lr) if isinstance(batch.lr, Tensor) else (float(batch.lr), None)
    common = tuple(batch.coefficients), *rates, clips, squares, *tables, batch.rule
    dtypes = _TRITON_TYPES[first.dtype], _TRITON_TYPES[batch.slots.g[0].dtype]
    constants = *dtypes, batch.skip_zeros, batch.slots.seeds is not None, tile // BLOCK, STEP_LAPS
    aligned = not np.bitwise_or.reduce(table[:, [0, 1, 2, 3, 6]], None) % 16
    launch(triton_step.step_kernel, tiles, warps, slots, count, *common, *constants, aligned)
    if squares is None:
        return None
    launch(
        triton_step.sum_squares_kernel,
        count,
        8,
        slots,
        count,
        tiles,
        squares,
        totals := squares.new_empty(count, 2),
        2048,
    )
    return totals


def step_squares(batch: Batch) -> Tensor | None:
    return _step(batch, None, True)


def step(batch: Batch, clips: Tensor | None) -> None:
    _step(batch, clips, False)
