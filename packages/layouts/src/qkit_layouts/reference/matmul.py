"""Matmuls with swizzled weights [experts, ...], in float32, one panel of one expert at a time."""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .._formats import BLOCK, ELEMENTS, HALVES, PLAIN, ceil_div
from .hopper import separate, unswizzle_scales
from .mx import PANEL, element_values, scale_values


@functools.cache
def _values_of_halves(device: torch.device) -> Tensor:
    """[65536, 4]: what each 16 bits of swizzled codes stand for."""
    halves = torch.arange(1 << 16, dtype=torch.int32, device=device)
    return element_values(separate(torch.stack([halves & 255, halves >> 8], 1).to(torch.uint8)), ELEMENTS["e2m1"])


def _panels(data: Tensor, scales: Tensor, n: int, k: int, warps: int) -> Iterator[tuple[slice, Tensor]]:
    """Runs of one expert's output features, each with its float32 weights."""
    chunks = ceil_div(k, 2 * BLOCK)
    plain_scales = unswizzle_scales(scales[None], n, 2 * chunks, warps)[0]
    step = 16 * max(PANEL // (1024 * chunks), 1)
    for start in range(0, n, step):
        features, lines = slice(start, min(start + step, n)), data[start // 4 : (start + step) // 4].int()
        values = F.embedding(lines[:, ::2] | lines[:, 1::2] << 8, _values_of_halves(data.device))
        values = torch.einsum("gpcotjeqa->gapocjqte", values.view(-1, 4, chunks, 2, 4, 4, 2, 2, 2))
        blocks = values.reshape(-1, 2 * chunks, BLOCK)[: features.stop - start]
        yield features, blocks.mul_(scale_values(plain_scales[features, :, None])).flatten(1)[:, :k]


def _row_ranges(counts: Tensor | None, rows: int) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, with them. A negative count is 0, and counts end with the rows."""
    start = 0
    for expert, count in enumerate([rows] if counts is None else counts.tolist()):
        if (end := min(start + max(count, 0), rows)) > start:
            yield expert, slice(start, end)
        start = end


def gate_and_up(z: Tensor, activation: int) -> tuple[Tensor, ...]:
    return z.tensor_split(2, -1) if activation == HALVES else (z[..., ::2], z[..., 1::2])


def activate(z: Tensor, activation: int, alpha: float, limit: float) -> Tensor:
    if activation == PLAIN:
        return z
    gate, up = gate_and_up(z, activation)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(alpha * gate) * (up if activation == HALVES else up + 1)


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
    """As `grouped_mxfp4_matmul`. Without `counts`, the first expert has every row."""
    (tokens, k), n_rows = x.shape, len(x if gather is None else gather)
    out = x.new_zeros(n_rows, n if activation == PLAIN else n // 2, dtype=dtype)
    for expert, rows in _row_ranges(counts, n_rows):
        if gather is None:
            inputs = x[rows].float()
        else:
            token = gather[rows].long() // top_k
            inside = (token >= 0) & (token < tokens)
            inputs = x.new_zeros(len(token), k).index_put((inside,), x[token[inside]]).float()
        z = inputs.new_zeros(len(inputs), n)
        for features, weights in _panels(data[expert], scales[expert], n, k, scale_warps) if k else ():
            with torch.autocast(x.device.type, enabled=False):
                z[:, features] = inputs @ weights.T
        z = activate(z if bias is None else z + bias[expert], activation, alpha, limit)
        z = z if gate_weights is None else z * gate_weights[rows, None]
        out[rows] = z if gather is None else z.where(inside[:, None], torch.nan)
    return out


def matmul_transposed(y: Tensor, data: Tensor, scales: Tensor, counts: Tensor | None, k: int, warps: int) -> Tensor:
    """Each row of y [rows, N] times its expert's weight, as float32 [rows, K]."""
    out = y.new_zeros(len(y), k, dtype=torch.float32)
    for expert, rows in _row_ranges(counts, len(y)) if k else ():
        for features, weights in _panels(data[expert], scales[expert], y.shape[1], k, warps):
            with torch.autocast(y.device.type, enabled=False):
                out[rows] += y[rows, features].float() @ weights
    return out
