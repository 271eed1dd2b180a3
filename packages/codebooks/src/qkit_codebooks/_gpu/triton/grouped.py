"""Products of the bands of a `Schedule` with their experts' matrices, packed or already decoded."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._runtime import cards
from ..._runtime.triton_launch import launch
from ...spec import MatrixSpec
from .matmul import _weights, constants

PACKED_BAND, PACKED_FEATURES = 16, 32


@triton.jit
def packed_kernel(
    x, trellis, tlut, y, bands, m, n, x_stride, groups, expert_bytes,
    L: tl.constexpr, K: tl.constexpr, V: tl.constexpr, MODE: tl.constexpr, Q: tl.constexpr, INDEX_HASH: tl.constexpr,
    SIGN_HASH: tl.constexpr, TD_X: tl.constexpr, TD_Y: tl.constexpr, LAYOUT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(m, ROWS)
    band = bands + (tl.program_id(0) // across).to(tl.int64) * 4
    count = tl.load(band + 2)
    if count > 0:
        matrix = trellis + tl.load(band).to(tl.int64) * expert_bytes
        row = tl.arange(0, BAND)[:, None]
        item = (tl.load(band + 1) + row).to(tl.int64)
        feature = tl.program_id(0) % across * ROWS + tl.arange(0, ROWS)[None, :]
        total = tl.zeros((BAND, ROWS), tl.float32)
        for start in range(0, n, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            w = _weights(
                matrix, tlut, feature, column[:, None], m, n, groups,
                L, K, V, MODE, Q, INDEX_HASH, SIGN_HASH, TD_X, TD_Y, LAYOUT,
            )  # fmt: skip
            inside = (row < count) & (column[None, :] < n)
            inputs = tl.load(x + item * x_stride + column[None, :], mask=inside, other=0.0)
            total = tl.dot(inputs, w.to(inputs.dtype), total, input_precision="ieee")
        tl.store(y + item * m + feature, total, mask=(row < count) & (feature < m))


def packed_constants(spec: MatrixSpec) -> dict[str, Any]:
    return constants(spec) | {"ROWS": PACKED_FEATURES, "BAND": PACKED_BAND}


def packed_matmul(x: Tensor, trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec, bands: Tensor, y: Tensor) -> None:
    """Fills the bands' rows of y with x Dᵀ. All tensors are contiguous, and x may have the padded width."""
    (m, n), groups = spec.shape, spec.padded_shape[1] // spec.group[1]
    launch(
        packed_kernel, len(bands) * triton.cdiv(m, PACKED_FEATURES), x, trellis.view(torch.uint8), tlut, y, bands, m, n,
        x.shape[1], groups, trellis.nbytes // len(trellis), **packed_constants(spec), num_stages=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["first_expert", "experts"])
def decoded_kernel(
    x, matrices, y, bands, first_expert, experts, m, n, x_stride, expert_stride, feature_stride, column_stride,
    BAND: tl.constexpr, FEATURES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(m, FEATURES)
    band = bands + (tl.program_id(0) // across).to(tl.int64) * 4
    expert, count = tl.load(band) - first_expert, tl.load(band + 2)
    if (count > 0) & (expert >= 0) & (expert < experts):
        row, column = tl.arange(0, BAND)[:, None], tl.arange(0, COLUMNS)
        item = (tl.load(band + 1) + row).to(tl.int64)
        feature = tl.program_id(0) % across * FEATURES + tl.arange(0, FEATURES)[None, :]
        left = x + item * x_stride + column[None, :]
        right = matrices + expert.to(tl.int64) * expert_stride
        right += feature.to(tl.int64) * feature_stride + column[:, None].to(tl.int64) * column_stride
        total = tl.zeros((BAND, FEATURES), tl.float32)
        for start in range(0, n, COLUMNS):
            inputs = tl.load(left, mask=(row < count) & (column[None, :] < n - start), other=0.0)
            w = tl.load(right, mask=(feature < m) & (column[:, None] < n - start), other=0.0)
            total = tl.dot(inputs, w, total, input_precision="ieee")
            left += COLUMNS
            right += COLUMNS * column_stride
        tl.store(y + item * m + feature, total, mask=(row < count) & (feature < m))


@functools.cache
def decoded_tiling(itemsize: int, shared_bytes: int) -> dict[str, int]:
    if itemsize == 4:
        return {"BAND": 64, "FEATURES": 64, "COLUMNS": 32, "num_warps": 4, "num_stages": 2}
    features = 256 if shared_bytes >= 200 << 10 else 128
    return {"BAND": 128, "FEATURES": features, "COLUMNS": 64, "num_warps": 8, "num_stages": 3}


def decoded_band(dtype: torch.dtype) -> int:
    """The most rows that `decoded_matmul` takes in a band."""
    return decoded_tiling(dtype.itemsize, 0)["BAND"]


def decoded_matmul(x: Tensor, matrices: Tensor, first_expert: int, bands: Tensor, y: Tensor) -> None:
    """Fills y with x Wᵀ in the bands of the experts whose W [m, n], of any strides, are in `matrices`."""
    experts, m, n = matrices.shape
    tiling = decoded_tiling(x.itemsize, cards.card_of(x.device).shared_bytes)
    launch(
        decoded_kernel, len(bands) * triton.cdiv(m, tiling["FEATURES"]), x, matrices, y, bands, first_expert, experts,
        m, n, x.shape[1], *matrices.stride(), **tiling,
    )  # fmt: skip
