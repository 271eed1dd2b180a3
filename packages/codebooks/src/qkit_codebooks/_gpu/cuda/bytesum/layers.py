"""Launches the kernels of up to three layers that read one input, or of a stack of experts."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._runtime import cards, nvrtc
from ...._runtime.nvrtc import C_TYPES, aligned
from ....spec import MatrixSpec, TrellisLayer
from ....steps import GATES, Steps
from . import plans

MOST_LAYERS = 3
_JOB = struct.Struct("7Q" + "4Q4i" * MOST_LAYERS + "7i3f3Q2i")  # `Job` of layer.cu


class Routing(NamedTuple):
    counts: Tensor
    gather: Tensor | None
    top_k: int


def _kinds(layer: TrellisLayer) -> tuple[Any, ...]:
    return layer.spec.code, layer.SU.dtype, layer.SV.dtype, layer.bias is None or layer.bias.dtype


def covers(x: Tensor, layers: Sequence[TrellisLayer], norm: Tensor | None = None) -> bool:
    first, *others = layers
    return (
        all(layer.spec.is_tuned_bytesum and not layer.spec.transforms_padding for layer in layers)
        and x.itemsize == 2
        and first.spec.in_features <= plans.MOST_INPUTS
        and len(layers) <= MOST_LAYERS
        and all(t is None or t.dtype in C_TYPES for t in (*first[2:5], norm))
        and all(_kinds(layer) == _kinds(first) for layer in others)
        and nvrtc.usable(x.device)
    )


def decode(trellis: Tensor, spec: MatrixSpec, dtype: torch.dtype) -> Tensor:
    """The padded matrix, in a 16-bit type."""
    out, across = trellis.new_empty(spec.padded_shape, dtype=dtype), spec.padded_shape[1] // 64
    chunks, kernel = len(out) // 16 * across, plans.decode_kernel(spec.code, dtype)
    nvrtc.launch(kernel, out.device, (-(-chunks // 8), 1), aligned(trellis), out, chunks, across)
    return out


def _addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _library_product(rotated: Tensor, layers: Sequence[TrellisLayer], out: Tensor) -> None:
    parts = out.view(torch.float16).split([layer.spec.out_features for layer in layers], 1)
    for x, layer, part in zip(rotated, layers, parts, strict=True):
        torch.mm(x, decode(layer.trellis, layer.spec, torch.float16).T, out=part)


def run(
    x: Tensor,
    layers: Sequence[TrellisLayer],
    steps: Steps = Steps(),  # noqa: B008 (it is frozen)
    routing: Routing | None = None,
) -> tuple[Tensor, Tensor]:
    """`fused_trellis_linear` on the rows of x, which must have one; or with `routing`, `grouped_trellis_linear`."""
    counts, gather, top_k = routing or (None, None, 1)
    given = x, steps.residual, steps.norm, counts, gather, *(t for layer in layers for t in (layer[0], *layer[2:5]))
    held: list[Any] = [t if t is None else aligned(t) for t in given]
    (x, residual, norm, counts, gather, _, SU, SV, bias), specs = held[:9], [layer.spec for layer in layers]
    rows, inputs = len(x if gather is None else gather), specs[0].in_features
    tiles, experts = sum(-(-spec.out_features // 128) for spec in specs), 0 if counts is None else len(counts)
    dtypes = [x.dtype if t is None else t.dtype for t in (x, SU, SV, bias, norm)]
    dtypes += [torch.int32 if t is None else t.dtype for t in (counts, gather)]
    kinds = GATES.index(steps.gate), residual is not None, norm is not None, counts is not None
    sizes = plans.Sizes(rows, inputs, tiles, len(layers), max(experts, int(counts is not None)))
    plan = plans.plan(plans.Build(specs[0].code, tuple(dtypes), *kinds), sizes, cards.card_of(x.device))

    y = x.new_empty(rows, sum(spec.out_features for spec in specs))
    total = None if residual is None else torch.empty_like(x)
    rotated = x.new_empty(len(layers), rows, plan.rotated, dtype=torch.float16) if plan.rotate else None
    units = x.new_empty(len(layers), plan.splits, rows, 4, dtype=torch.float32) if plan.rotate or plan.finish else None
    shares = x.new_empty(plan.splits, *y.shape, dtype=torch.float32) if plan.finish and plan.product else y

    fields: list[Any] = _addresses(*held[:5], total, y)
    for i, spec in enumerate(specs):
        fields += *_addresses(*held[5 + 4 * i : 9 + 4 * i]), spec.out_features, *spec.blocks[::-1], 0
    fields += [0] * 8 * (MOST_LAYERS - len(layers))
    fields += rows, inputs, y.shape[1], tiles, experts, len(x), top_k
    fields += steps.alpha, 1 if norm is None else steps.eps, steps.limit
    # The launch before this one has most likely just written the counts, unless it was these experts' first product.
    job = _JOB.pack(*fields, *_addresses(rotated, units, shares), plan.splits, plan.prefetched * (gather is None))
    for launch in plan.rotate, plan.product, plan.finish:
        if launch:
            nvrtc.launch(launch.kernel, x.device, launch.grid, job)
        elif rotated is not None and plan.product is None:
            _library_product(rotated, layers, y)
    return y, x if total is None else total
