"""Moving rows. A program owns some columns of one token, so every input is read once and no sum needs an atomic."""

import triton
import triton.language as tl

from ..launch import begin


@triton.jit
def _token_columns(WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    CHUNKS: tl.constexpr = (WIDTH + CHUNK - 1) // CHUNK
    return (tl.program_id(0) // CHUNKS).to(tl.int64), tl.program_id(0) % CHUNKS * CHUNK + tl.arange(0, CHUNK)


@triton.jit(do_not_specialize=["n_gates"])
def dispatch_kernel(
    x,
    scale,
    gates,
    positions,
    out,
    n_gates,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    EARLY: tl.constexpr,
):
    begin(EARLY)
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
    y, scale, positions, out, n_gates, K: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, EARLY: tl.constexpr
):
    begin(EARLY)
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
    x, y, gates, out, n_gates, K: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, EARLY: tl.constexpr
):
    begin(EARLY)
    position = tl.program_id(0).to(tl.int64)
    gate, total = tl.load(gates + position).to(tl.int64), tl.zeros((CHUNK,), tl.float32)
    for start in range(0, WIDTH, CHUNK):
        column = start + tl.arange(0, CHUNK)
        wanted = column < tl.where((gate >= 0) & (gate < n_gates), WIDTH, 0)
        left = tl.load(x + gate // K * WIDTH + column, mask=wanted, other=0.0).to(tl.float32)
        total += left * tl.load(y + position * WIDTH + column, mask=wanted, other=0.0).to(tl.float32)
    tl.store(out + position, tl.sum(total, 0))
