"""Plans and launches matmul.cu and decode.cu."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime import cards, nvrtc
from ..._runtime.cards import Card
from ..._runtime.nvrtc import C_TYPES, Kernel, aligned
from ...code import Code
from ...spec import MatrixSpec

MOST_ROWS = 96  # each pass over 32 rows decodes the matrix again; past this, decoding it once for cuBLAS is faster
TABLE_BYTES = 512 * 128
_STAGING_BYTES = 32 * 80  # in which each warp of decode.cu turns its fragments into rows
_WARPS, _STAGES = 16, 3  # on an H200, 32 warps and 4 or 6 stages were slower


def covers(spec: MatrixSpec, tlut: Tensor | None) -> bool:
    """Whether the tuned kernels read this matrix: a 512-row hashed table, in the kernel layout."""
    code = spec.code
    hashed = code.decode_mode in ("lattice", "quantlut_sym") and code.tlut_bits == 9
    fits = spec.layout == "kernel" and code.L <= 16 and 2 <= code.K <= 8 and code.V <= 2
    return hashed and fits and tlut is not None and tlut.dtype in C_TYPES and nvrtc.usable(tlut.device)


def code_defines(code: Code, entry: torch.dtype, half: torch.dtype) -> dict[str, int | str]:
    return {
        "L": code.L,
        "K": code.K,
        "V": code.V,
        "LATTICE": int(code.decode_mode == "lattice"),
        "INDEX_HASH": f"{code.multipliers[0]}u",
        "SIGN_HASH": f"{code.multipliers[1]}u",
        "Entry": C_TYPES[entry],
        "Half": C_TYPES[half],
    }


def _blocks(downs: tuple[int, ...], strips: int) -> int:
    return sum(math.ceil(down / strips) for down in downs)


@functools.cache
def plan_matmul(
    code: Code,
    downs: tuple[int, ...],
    octets: int,
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    settled: bool,
    card: Card,
    bands: int | None = None,
) -> Kernel:
    """The kernel for matrices of `downs` strips of 32 rows. `dtypes` are those of the table, x and the output.

    With `bands`, it is the kernel for stacked experts, tiled for about that many bands of rows.
    """
    warps, octets = (_WARPS, octets) if card.shared_bytes >= 160 << 10 else (8, min(octets, 2))

    def shared_bytes(strips: int, stages: int) -> int:
        rings = TABLE_BYTES + warps * stages * (strips * 128 * code.K + octets * 512)
        return max(rings, 4 * warps * 8 * octets * (32 * strips + 4))

    # A processor runs its blocks one after another, and starting one costs about as much as half a strip.
    fitting = [s for s in range(2, 8 // octets + 1) if shared_bytes(s, 2) <= card.shared_bytes]
    strips = min([1, *fitting], key=lambda s: math.ceil(_blocks(downs, s) * (bands or 1) / card.processors) * (s + 0.5))
    stages = max(s for s in range(2, _STAGES + 1) if s == 2 or shared_bytes(strips, s) <= card.shared_bytes)
    tiling = {"WARPS": warps, "STRIPS": strips, "OCTETS": octets, "STAGES": stages, "SETTLED": int(settled)}
    kind = {"GROUPED": 1} if bands else {"JOINT": 1} if len(downs) > 1 else {}
    defines = code_defines(code, *dtypes[:2]) | tiling | {"Out": C_TYPES[dtypes[2]]} | kind
    size = shared_bytes(strips, stages)
    return Kernel(("fragments", "matmul"), defines, 32 * warps, size, card.pdl)


def matmul(
    x: Tensor, matrices: Sequence[tuple[Tensor, Tensor, MatrixSpec]], dtype: torch.dtype, settled: bool
) -> Tensor:
    """x[i] Dᵢᵀ side by side, for aligned 16-bit x [matrices, batch, padded columns] and up to three of one code."""
    (_, tlut, spec), batch = matrices[0], x.shape[1]
    sizes = [each.out_features for _, _, each in matrices]
    downs, octets = tuple([-(-size // 32) for size in sizes]), 1 if batch <= 8 else 2 if batch <= 16 else 4
    kernel = plan_matmul(spec.code, downs, octets, (tlut.dtype, x.dtype, dtype), settled, cards.card_of(x.device))
    y = x.new_empty(batch, sum(sizes), dtype=dtype)
    grid = _blocks(downs, kernel.defines["STRIPS"]), math.ceil(batch / (8 * kernel.defines["OCTETS"]))
    others = [value for bits, table, each in matrices[1:] for value in (bits, table, each.out_features)]
    others += [0] * (6 - len(others))
    nvrtc.launch(kernel, x.device, grid, x, *matrices[0][:2], y, batch, sizes[0], x.shape[2] // 32, None, *others)
    return y


def plan_grouped(
    spec: MatrixSpec,
    rows: int,
    experts: int,
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    settled: bool,
    card: Card,
) -> Kernel:
    """The counts stay on the device, so this plans for rows that pick their experts at random."""
    octets = 1 if rows <= 5 * experts else 2 if rows <= 12 * experts else 4
    busy = experts * (1 - (1 - 1 / experts) ** rows)
    bands = math.ceil(max(busy, rows / (8 * octets) + busy / 2))
    return plan_matmul(spec.code, (spec.padded_shape[0] // 32,), octets, dtypes, settled, card, bands)


def grouped_matmul(kernel: Kernel, x: Tensor, trellis: Tensor, tlut: Tensor, bands: Tensor, y: Tensor) -> None:
    """Fills the bands' rows of y. Tensors are aligned, x has the padded width, and bands fit the octets."""
    blocks = len(bands) * math.ceil(y.shape[1] / (32 * kernel.defines["STRIPS"]))
    nvrtc.launch(kernel, x.device, (blocks, 1), x, trellis, tlut, y, *y.shape, x.shape[1] // 32, bands, *[0] * 6)


@functools.cache
def plan_decode(code: Code, entry: torch.dtype, half: torch.dtype, card: Card) -> Kernel:
    warps = _WARPS if card.shared_bytes >= TABLE_BYTES + _WARPS * _STAGING_BYTES else _WARPS // 2
    defines = code_defines(code, entry, half) | {"WARPS": warps}
    return Kernel(("fragments", "decode"), defines, 32 * warps, TABLE_BYTES + warps * _STAGING_BYTES)


def decode(trellis: Tensor, tlut: Tensor, spec: MatrixSpec, dtype: torch.dtype) -> Tensor:
    """The padded matrix in a 16-bit dtype."""
    out, card = trellis.new_empty(spec.padded_shape, dtype=dtype), cards.card_of(trellis.device)
    down, across = (size // 32 for size in spec.padded_shape)
    kernel = plan_decode(spec.code, tlut.dtype, dtype, card)
    blocks = min(math.ceil(down * across / kernel.defines["WARPS"]), 2 * card.processors)
    nvrtc.launch(kernel, out.device, (blocks, 1), aligned(trellis), aligned(tlut), out, down, across)
    return out
