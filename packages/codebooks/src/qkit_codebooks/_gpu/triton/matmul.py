"""Decoding, alone and fused with a matmul, for any code, layout and dtype."""

import functools
import itertools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime.triton_launch import launch
from ...bytesum import EXL3_HASHES
from ...spec import MatrixSpec

BLOCK_ROWS, BLOCK_COLUMNS, BLOCK_BATCH = 16, 64, 16


@triton.jit
def _window(
    trellis, down, across, groups, at,
    L: tl.constexpr, K: tl.constexpr, BYTES: tl.constexpr, LAYOUT: tl.constexpr,
):  # fmt: skip
    """L bits of tile (down, across) from bit `at` on; past the last byte they come from the first."""
    four = tl.zeros(at.shape, tl.uint32)
    for i in tl.static_range(4):
        four = four << 8
        if 8 * i < L + 7:
            byte = (at // 8 + i) % BYTES
            if LAYOUT == "blocks":
                # At half a width an eighth has words of two bytes, and otherwise of four.
                inside = (byte // (BYTES // 8) * 4 + across % 4) * (BYTES // 8) + (
                    byte % (BYTES // 8) ^ (3 - BYTES // 8 % 4)
                )
                place = (down.to(tl.int64) * groups + (across // 4).to(tl.int64)) * (4 * BYTES) + inside.to(tl.int64)
            elif LAYOUT == "kernel":
                inside = (byte // K * 4 + across % 2 * 2 + down % 2) * K + K - 1 - byte % K
                place = ((down // 2).to(tl.int64) * groups + (across // 2).to(tl.int64)) * (4 * BYTES) + inside.to(
                    tl.int64
                )
            else:
                place = (down.to(tl.int64) * groups + across.to(tl.int64)) * BYTES + (byte ^ 1).to(tl.int64)
            four |= tl.load(trellis + place).to(tl.uint32)
    return (four << (at % 8)) >> (32 - L)


@triton.jit
def _byte_sum(z):
    total = (z & 255) + ((z >> 8) & 255) + ((z >> 16) & 255) + (z >> 24)
    return tl.div_rn(total.to(tl.float32) - 510, 147.800537109375)


@triton.jit
def _as_half(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _value(
    s, v, tlut, MODE: tl.constexpr, V: tl.constexpr, Q: tl.constexpr, INDEX_HASH: tl.constexpr, SIGN_HASH: tl.constexpr
):
    """Component v of the uint32 state s."""
    if MODE == "bytesum":  # the first hash is its multiplier, and the second has its frame, in fields of 5 bits
        z, value = s * INDEX_HASH, tl.zeros(s.shape, tl.float32)
        for i in tl.static_range(4):
            entry = tl.where(v == 0, (SIGN_HASH >> 5 * i & 31) - 8.0, (SIGN_HASH >> 5 * i + 20 & 31) - 8.0)
            value += (((z >> 8 * i) & 255).to(tl.float32) - 127.5) * entry * (1 / (128 * V))
    elif MODE == "1mad":
        value = _byte_sum(s * 34038481 + 76625530)
    elif MODE == "2mad":
        z = s * 264435761 + 1013904223
        value = _byte_sum(z + ((z.to(tl.uint64) * 1664525) >> 32).to(tl.uint32))
    elif MODE == "mul1":
        z = s * INDEX_HASH
        total = ((z & 255) + ((z >> 8) & 255) + ((z >> 16) & 255) + (z >> 24) + 1024).to(tl.float32)
        value = (total * (1774 / 2**18) - 1329 / 128).to(tl.float16).to(tl.float32)
    elif MODE == "3inst" or MODE == "mcg":
        z = ((s * INDEX_HASH + SIGN_HASH) & 0x8FFF8FFF) ^ 0x3B603B60
        value = (_as_half(z & 0xFFFF) + _as_half(z >> 16)).to(tl.float16).to(tl.float32)
    else:
        # s * (s + 1) in its low 16 bits. As a plain product it is narrowed to packed 16-bit instructions, and such a
        # build gave wrong weights with Triton 3.6 on Hopper.
        h = tl.umulhi(s << 16, (s + 1) << 16)
        if MODE == "lut":
            row = s
        elif MODE == "lattice":
            row = ((s * INDEX_HASH) & 0xFFFF) >> (16 - Q)
        elif MODE == "quantlut":
            row = (h & 0xFFFF) >> (16 - Q)
        else:
            row = (h & 0x7FFF) >> (15 - Q)
        value = tl.load(tlut + (row * V + v).to(tl.int32)).to(tl.float32)
        if MODE == "lattice":
            value = tl.where(((s * SIGN_HASH) >> (15 + 16 * v)) & 1 != 0, -value, value)
        elif MODE == "quantlut_sym":
            value = tl.where((v == 0) & (h & 0x8000 != 0), -value, value)
    return value


@triton.jit
def _weights(
    trellis, tlut, row, column, m, n, groups,
    L: tl.constexpr, K: tl.constexpr, V: tl.constexpr, MODE: tl.constexpr, Q: tl.constexpr, INDEX_HASH: tl.constexpr,
    SIGN_HASH: tl.constexpr, TD_X: tl.constexpr, TD_Y: tl.constexpr, LAYOUT: tl.constexpr,
):  # fmt: skip
    """D[row, column] as float32; outside the matrix, its nearest entry. Here K counts half bits."""
    RING: tl.constexpr = TD_X * TD_Y * K // 2
    BYTES: tl.constexpr = (RING + 15) // 16 * 2
    # Unsigned, so that a division is one shift.
    row, column = tl.broadcast(tl.minimum(row, m - 1).to(tl.uint32), tl.minimum(column, n - 1).to(tl.uint32))
    r, c = row % TD_X, column % TD_Y
    if LAYOUT == "plain":
        position = r * TD_Y + c
    else:
        halves = r // 8 * 4 + c // 8 * 2 if LAYOUT == "blocks" else c // 8 * 4 + r // 8 * 2
        position = r % 8 * 32 + c // 2 % 4 * 8 + halves + c % 2
    at = position // V * (K * V // 2)
    if LAYOUT == "blocks":  # a state ends with its step's bits
        at = (position // V + 1) * (K * V) // 2 + (RING - L)
    s = _window(trellis, row // TD_X, column // TD_Y, groups, at, L, K // 2, BYTES, LAYOUT)
    if RING % 16 != 0:  # the ring ends before its last word does
        head = _window(trellis, row // TD_X, column // TD_Y, groups, at * 0, L, K // 2, BYTES, LAYOUT)
        wrapped = tl.maximum(at + L, RING) - RING
        s = ((s >> wrapped) << wrapped) | (head >> (L - wrapped))
    return _value(s, position % V, tlut, MODE, V, Q, INDEX_HASH, SIGN_HASH)


@triton.jit
def decode_kernel(
    trellis, tlut, out, m, n, groups,
    L: tl.constexpr, K: tl.constexpr, V: tl.constexpr, MODE: tl.constexpr, Q: tl.constexpr, INDEX_HASH: tl.constexpr,
    SIGN_HASH: tl.constexpr, TD_X: tl.constexpr, TD_Y: tl.constexpr, LAYOUT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(n, COLUMNS)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    w = _weights(trellis, tlut, row, column, m, n, groups, L, K, V, MODE, Q, INDEX_HASH, SIGN_HASH, TD_X, TD_Y, LAYOUT)
    tl.store(out + row.to(tl.int64) * n + column, w, mask=(row < m) & (column < n))


@triton.jit(do_not_specialize=["batch"])
def matmul_kernel(
    x, trellis, tlut, y, batch, m, n, groups,
    L: tl.constexpr, K: tl.constexpr, V: tl.constexpr, MODE: tl.constexpr, Q: tl.constexpr, INDEX_HASH: tl.constexpr,
    SIGN_HASH: tl.constexpr, TD_X: tl.constexpr, TD_Y: tl.constexpr, LAYOUT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BATCH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    item = (tl.program_id(1) * BATCH + tl.arange(0, BATCH)[None, :]).to(tl.int64)
    total = tl.zeros((ROWS, BATCH), tl.float32)
    for start in range(0, n, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        w = _weights(
            trellis, tlut, row, column[None, :], m, n, groups,
            L, K, V, MODE, Q, INDEX_HASH, SIGN_HASH, TD_X, TD_Y, LAYOUT,
        )  # fmt: skip
        inputs = tl.load(x + item * n + column[:, None], mask=(item < batch) & (column[:, None] < n), other=0.0)
        total = tl.dot(w.to(inputs.dtype), inputs, total, input_precision="ieee")
    tl.store(y + item * m + row, total, mask=(item < batch) & (row < m))


@functools.cache
def constants(spec: MatrixSpec) -> dict[str, Any]:
    code = spec.code
    hashes = EXL3_HASHES.get(code.decode_mode, code.multipliers)
    frame = sum(entry + 8 << 5 * i for i, entry in enumerate(itertools.chain(*code.frame)))
    return {
        "L": code.L, "K": int(2 * code.K), "V": code.V, "MODE": code.decode_mode, "Q": code.tlut_bits,
        "INDEX_HASH": hashes[0], "SIGN_HASH": frame or hashes[1],
        "TD_X": spec.td_x, "TD_Y": spec.td_y, "LAYOUT": spec.layout,
        "ROWS": BLOCK_ROWS, "COLUMNS": BLOCK_COLUMNS,
    }  # fmt: skip


def _stored(trellis: Tensor, tlut: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return trellis.contiguous().view(torch.uint8), None if tlut is None else tlut.contiguous()


def decode(trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec, dtype: torch.dtype) -> Tensor:
    """The matrix, without its padding."""
    (m, n), groups = spec.shape, spec.padded_shape[1] // spec.group[1]
    out = trellis.new_empty(m, n, dtype=dtype)
    grid = (triton.cdiv(m, BLOCK_ROWS) * triton.cdiv(n, BLOCK_COLUMNS),)
    launch(decode_kernel, grid, *_stored(trellis, tlut), out, m, n, groups, **constants(spec))
    return out


def matmul(x: Tensor, trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec, dtype: torch.dtype) -> Tensor:
    """x Dᵀ for x [batch, in_features]."""
    (m, n), groups = spec.shape, spec.padded_shape[1] // spec.group[1]
    y = x.new_empty(len(x), m, dtype=dtype)
    grid = triton.cdiv(m, BLOCK_ROWS), triton.cdiv(len(x), BLOCK_BATCH)
    launch(
        matmul_kernel, grid, x.contiguous(), *_stored(trellis, tlut), y, len(x), m, n, groups, **constants(spec),
        BATCH=BLOCK_BATCH, num_stages=1,
    )  # fmt: skip
    return y
