"""Moving rows. A program owns some columns of one token, so every input is read once and no sum needs an atomic."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.triton_launch import power_of_two, relaunch, wait_for_earlier_kernels
from .select import WARPS, contiguous


@triton.jit
def _token_columns(WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    CHUNKS: tl.constexpr = (WIDTH + CHUNK - 1) // CHUNK
    return (tl.program_id(0) // CHUNKS).to(tl.int64), tl.program_id(0) % CHUNKS * CHUNK + tl.arange(0, CHUNK)


@triton.jit(do_not_specialize=["n_gates"])
def dispatch_kernel(
    x, scale, gates, positions, out, n_gates,
    K: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_earlier_kernels(PDL)
    token, column = _token_columns(WIDTH, CHUNK)
    row = tl.load(x + token * WIDTH + column, mask=column < WIDTH)
    for j in tl.range(K, loop_unroll_factor=K if K <= 8 else 1):
        position, unused = tl.load(positions + token * K + j).to(tl.int64), tl.load(gates + token * K + j) < 0
        if (position >= 0) & (position < n_gates):
            if scale is None:
                tl.store(out + position * WIDTH + column, row, mask=column < WIDTH)
            else:
                scaled = row.to(tl.float32) * tl.load(scale + position).to(tl.float32)
                tl.store(out + position * WIDTH + column, scaled, mask=column < WIDTH)
        if unused:
            tl.store(out + (token * K + j) * WIDTH + column, 0.0, mask=column < WIDTH)


@triton.jit(do_not_specialize=["n_gates"])
def combine_kernel(
    y, scale, positions, out, n_gates, K: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr
):
    wait_for_earlier_kernels(PDL)
    token, column = _token_columns(WIDTH, CHUNK)
    total = tl.zeros((CHUNK,), tl.float32)
    for j in tl.range(K, loop_unroll_factor=K if K <= 8 else 1):
        position = tl.load(positions + token * K + j).to(tl.int64)
        live = (position >= 0) & (position < n_gates)
        row = tl.load(y + position * WIDTH + column, mask=column < tl.where(live, WIDTH, 0), other=0.0).to(tl.float32)
        if scale is not None:
            row *= tl.load(scale + position, mask=live, other=0.0).to(tl.float32)
        total += row
    tl.store(out + token * WIDTH + column, total, mask=column < WIDTH)


@triton.jit(do_not_specialize=["n_gates"])
def row_products_kernel(
    x, y, gates, out, n_gates, K: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr
):
    wait_for_earlier_kernels(PDL)
    position = tl.program_id(0).to(tl.int64)
    gate, total = tl.load(gates + position).to(tl.int64), tl.zeros((CHUNK,), tl.float32)
    for start in range(0, WIDTH, CHUNK):
        column = start + tl.arange(0, CHUNK)
        wanted = column < tl.where((gate >= 0) & (gate < n_gates), WIDTH, 0)
        left = tl.load(x + gate // K * WIDTH + column, mask=wanted, other=0.0).to(tl.float32)
        total += left * tl.load(y + position * WIDTH + column, mask=wanted, other=0.0).to(tl.float32)
    tl.store(out + position, tl.sum(total, 0))


_CHUNK = 1024  # columns of a row per program: 16 bytes a thread


def _move(
    kernel: object, programs: int, tensors: tuple[Tensor | None, ...], out: Tensor, n_gates: int, k: int, width: int
) -> Tensor:
    relaunch(
        kernel,
        programs,
        (*contiguous(*tensors), out),
        (n_gates,),
        (k, width, min(power_of_two(max(width, 1)), _CHUNK)),
        WARPS,
    )
    return out


def dispatch(x: Tensor, scale: Tensor | None, gates: Tensor, positions: Tensor, k: int) -> Tensor:
    tokens, width = x.shape
    programs, out = tokens * -(-width // _CHUNK), x.new_empty(tokens * k, width)
    return _move(dispatch_kernel, programs, (x, scale, gates, positions), out, tokens * k, k, width)


def combine(y: Tensor, scale: Tensor | None, gates: Tensor, positions: Tensor, k: int) -> Tensor:
    n_gates, width = y.shape
    programs, out = n_gates // k * -(-width // _CHUNK), y.new_empty(n_gates // k, width)
    return _move(combine_kernel, programs, (y, scale, positions), out, n_gates, k, width)


def row_products(x: Tensor, y: Tensor, gates: Tensor, k: int) -> Tensor:
    n_gates, width = y.shape
    out = y.new_empty(n_gates, dtype=torch.float32)
    return _move(row_products_kernel, n_gates, (x, y, gates), out, n_gates, k, width)
