"""Up to three layers that read one input, in three launches: factored.cu, a product, and factored.cu again."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime import cards, nvrtc
from ..._runtime.cards import Card
from ..._runtime.nvrtc import C_TYPES, Kernel, aligned
from ...factors import factor_order, left_factor
from ...spec import TrellisLayer
from .. import outside_graph_pools
from . import matmul as cuda_matmul
from . import tall as cuda_tall

MOST_LAYERS = 3
_WIDTH, _TALLEST, _FEW_ROWS = 64, 512, 16


class Prologue(NamedTuple):
    """What the inward transform does first."""

    gated: bool = False
    adds: bool = False
    alpha: float = 1.0
    norms: bool = False
    eps: float = 0.0


@functools.cache
def _transforms(n: int) -> bool:
    return n % (_WIDTH * factor_order(n)) == 0 and n <= _WIDTH * _TALLEST


def _kinds(layer: TrellisLayer) -> tuple[Any, ...]:
    return layer.spec.code, *(t is None or t.dtype for t in layer[1:5])


def covers(x: Tensor, layers: Sequence[TrellisLayer], norm: Tensor | None = None) -> bool:
    def fits(layer: TrellisLayer) -> bool:
        spec = layer.spec
        known = all(t is None or t.dtype in C_TYPES for t in (*layer[2:5], norm))
        whole = spec.in_shards == spec.out_shards == 1 and all(map(_transforms, spec.shape))
        return known and whole and cuda_matmul.covers(spec, layer.tlut)

    alike = len(layers) <= MOST_LAYERS and all(_kinds(layer) == _kinds(layers[0]) for layer in layers[1:])
    return x.itemsize == 2 and alike and all(map(fits, layers))


@functools.cache
def plan(tiles: int, few: bool, prologue: Prologue | None, dtypes: tuple[torch.dtype, ...], card: Card) -> Kernel:
    """Outward if there is no prologue. `dtypes` are those of the input, the output, the scales and the norm or bias."""
    steps = (prologue or Prologue())._asdict().items()
    defines: dict[str, int | str] = {"TILES": tiles, "FEW": int(few), "INWARD": int(prologue is not None)}
    defines |= {name.upper(): int(value) if isinstance(value, bool) else f"{value:.9e}f" for name, value in steps}
    defines |= zip(("In", "Out", "Scale", "Extra"), (C_TYPES[dtype] for dtype in dtypes), strict=True)
    return Kernel(("factored",), defines, 32 * tiles, 16 * 144 * tiles + 256, card.pdl)


@functools.cache
def _fragments(n: int, transpose: bool, device: torch.device) -> Tensor:
    """The left factor as the A operands of mma.m16n8k16."""
    tiles = -(-n // (16 * _WIDTH))
    left = left_factor(n, _WIDTH, transpose, 16 * tiles).view(tiles, 2, 8, tiles, 2, 4, 2)
    return outside_graph_pools(lambda: left.permute(0, 3, 2, 5, 4, 1, 6).contiguous().half().to(device))


def _transform(
    x: Tensor,
    out: Tensor,
    offsets: Sequence[tuple[int, int]],
    scales: Sequence[Tensor],
    extras: Sequence[Tensor | None],
    row_scales: Tensor,
    prologue: Prologue | None = None,
    sums: tuple[Tensor | None, Tensor | None] = (None, None),
    chunked: bool = False,
) -> None:
    """`offsets` are where each layer's first row starts in x and in `out`, and `sums` the residual and the total.

    `chunked` leaves the result as tall.cu reads it.
    """
    rows, device, parts = len(x), x.device, list[Any]()
    for i, ((source, target), layer_scales, extra) in enumerate(zip(offsets, scales, extras, strict=True)):
        places = x.data_ptr() + source * x.itemsize, out.data_ptr() + target * out.itemsize
        left = _fragments(n := layer_scales.numel(), prologue is not None, device)
        parts += *places, layer_scales, extra, left, row_scales.data_ptr() + 4 * i * rows, n // _WIDTH
    tiles, few = -(-max(parts[6::7]) // 16), rows <= _FEW_ROWS
    dtypes = x.dtype, out.dtype, scales[0].dtype, (scales[0] if extras[0] is None else extras[0]).dtype
    kernel, grid = (
        plan(tiles, few, prologue, dtypes, cards.card_of(device)),
        (rows * len(scales), -(-tiles // 4) if few else 1),
    )
    parts += [0] * (7 * MOST_LAYERS - len(parts))
    pitches = x.shape[-1] // 8, 8 if chunked else out.shape[-1] // 8
    nvrtc.launch(kernel, device, grid, *sums, *pitches, len(scales), 8 * rows * chunked, *parts)


def run(
    x: Tensor,
    layers: Sequence[TrellisLayer],
    prologue: Prologue = Prologue(),  # noqa: B008 (it is frozen)
    residual: Tensor | None = None,
    norm: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`fused_trellis_linear` on rows."""
    # Any copy must come before the first transform: the matmul reads the weights without waiting.
    held: list[Any] = [[t if t is None else aligned(t) for t in layer[:5]] for layer in layers]
    (bits, tables, SUs, SVs, biases), specs = zip(*held, strict=True), [layer.spec for layer in layers]
    x, residual, norm = aligned(x), *(t if t is None else aligned(t) for t in (residual, norm))
    rows, count, n = len(x), len(layers), specs[0].in_features
    # Both 16-bit types meet the weights in float16, each row at its own scale: bfloat16 would cost three bits.
    rotated, row_scales = (
        x.new_empty(count, rows, n, dtype=torch.float16),
        x.new_empty(count, rows, dtype=torch.float32),
    )
    total = x if residual is None else torch.empty_like(x)
    offsets = [(0, i * rows * n) for i in range(count)]
    tall = cuda_tall.choose(rows, specs, tables[0])
    _transform(x, rotated, offsets, SUs, [norm] * count, row_scales, prologue, (residual, total), tall is not None)

    starts = [0, *itertools.accumulate(spec.out_features for spec in specs)]
    matrices = list(zip(bits, tables, specs, strict=True))
    if tall is not None:
        product = cuda_tall.matmul(tall, rotated, matrices)
    elif rows <= cuda_matmul.MOST_ROWS:
        product = cuda_matmul.matmul(rotated, matrices, torch.float32, settled=True)
    else:
        product = rotated.new_empty(rows, starts[-1])
        for i, matrix in enumerate(matrices):
            columns = product[:, starts[i] : starts[i + 1]]
            torch.mm(rotated[i], cuda_matmul.decode(*matrix, torch.float16).T, out=columns)
    del rotated
    # With many rows one block reads all of a row before it writes any, so the result can take the product's place.
    y = product.view(x.dtype) if rows > _FEW_ROWS and product.itemsize == 2 else x.new_empty(product.shape)
    _transform(product, y, [(start, start) for start in starts[:-1]], SVs, biases, row_scales)
    return y, total
