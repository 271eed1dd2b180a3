"""Layers that read one input, with the steps before them in a decoder block folded into their transforms."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import reference
from ._checks import check_float, check_same_device
from ._gpu.cuda import bytesum, factored
from ._ops import OPS
from .linear import check_scales, trellis_linear
from .spec import TrellisLayer, spec_of
from .steps import Steps


def _check(
    x: Tensor, layers: Sequence[TrellisLayer], gated: bool, residual: Tensor | None, norm: Tensor | None
) -> None:
    check_float("x", x)
    if isinstance(layers, TrellisLayer) or not all(isinstance(layer, TrellisLayer) for layer in layers):
        raise TypeError(f"layers must be a sequence of TrellisLayer, got {[type(each).__name__ for each in layers]}")
    if len(sizes := {layer.spec.in_features for layer in layers}) != 1:
        raise ValueError(f"layers must be at least one, with equal in_features, got {sorted(sizes)}")
    if x.shape[-1:] != (width := sizes.pop() * (2 if gated else 1),):
        raise ValueError(f"x must have shape [..., {width}]{' for gates and ups' * gated}, got {list(x.shape)}")
    if gated and (residual is not None or norm is not None):
        raise ValueError("residual and norm must be None when gated is set, got a tensor")
    if residual is not None:
        check_float("residual", residual, x.shape)
        if residual.dtype != x.dtype:
            raise TypeError(f"residual must have the dtype of x, {x.dtype}, got {residual.dtype}")
    if norm is not None:
        check_float("norm", norm, (width,))
    check_same_device("x", x, residual=residual, norm=norm)
    for trellis, tlut, SU, SV, bias, spec in layers:
        spec.check(trellis, tlut)
        check_same_device("x", x, trellis=trellis)
        check_scales(x, SU, SV, bias, spec)


def _one_by_one(x: Tensor, layers: Sequence[TrellisLayer], *steps: Any) -> tuple[Tensor, Tensor]:
    z, total = Steps.of(*steps).apply(x)
    outputs = [trellis_linear(z.to(x.dtype), *layer) for layer in layers]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1), total


def _run(kernels: ModuleType, x: Tensor, *arguments: Any) -> list[Tensor]:
    """The outputs, and the sum if there is a residual: an op may not return its own input."""
    gated, residual, alpha, norm, eps, *columns, specs = arguments
    layers = list(map(TrellisLayer, *columns, map(spec_of, specs)))
    rows, has_kernels = x.reshape(-1, x.shape[-1]), kernels is not reference and x.is_cuda and x.numel()
    has_kernels = has_kernels and all(layer.spec.mixes_rows for layer in layers)
    residual = None if residual is None else residual.reshape(rows.shape)
    if has_kernels and bytesum.covers(x, layers, norm):
        y, total = bytesum.run(rows, layers, Steps.of(gated, residual, alpha, norm, eps))
    elif has_kernels and factored.covers(x, layers, norm):
        prologue = factored.Prologue(gated, residual is not None, alpha, norm is not None, eps)
        y, total = factored.run(rows, layers, prologue, residual, norm)
    else:
        y, total = _one_by_one(rows, layers, gated, residual, alpha, norm, eps)
    y = y.view(*x.shape[:-1], y.shape[1])
    return [y] if residual is None else [y, total.contiguous().view(x.shape)]


def _new_outputs(x: Tensor, gated: bool, residual: Tensor | None, *arguments: Any) -> list[Tensor]:
    y = x.new_empty(*x.shape[:-1], sum(spec_of(spec).out_features for spec in arguments[-1]))
    return [y] if residual is None else [y, x.new_empty(x.shape)]


_SCHEMA = (
    "(Tensor x, bool gated, Tensor? residual, float alpha, Tensor? norm, float eps, "
    "Tensor[] trellis, Tensor?[] tlut, Tensor[] SU, Tensor[] SV, Tensor?[] bias, str[] specs) -> Tensor[]"
)
_fused = OPS.define("fused_trellis_linear", _SCHEMA, _new_outputs, run=_run, shortcut=True)


def fused_trellis_linear(
    x: Tensor,
    layers: Sequence[TrellisLayer],
    *,
    gated: bool = False,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    norm: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """The outputs of several layers side by side, such as q, k and v; and `residual + alpha * x`, or else x.

    On a GPU, with 16-bit x and no gradient, up to three layers of one tuned code take three launches in all, or one
    for a few rows in a byte-sum code. Otherwise this is `trellis_linear` on each, and as differentiable.

    Args:
        gated: x is [..., 2 * in_features], and the layers read `silu(first half) * second half`.
        residual, alpha: The layers read `residual + alpha * x`, rounded to the dtype of x.
        norm, eps: The weight [in_features] and epsilon of an RMS norm, which comes after that sum.
    """
    _check(x, layers, gated, residual, norm)
    if not (-math.inf < alpha < math.inf and 0 <= eps < math.inf):
        raise ValueError(f"alpha and eps must be finite, and eps not negative, got {alpha} and {eps}")
    tensors = x, residual, norm, *(tensor for layer in layers for tensor in layer[:5])
    steps = bool(gated), residual, float(alpha), norm, float(eps)
    if x.is_cuda and not (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)):
        *columns, specs = map(list, zip(*layers, strict=True))
        y, *total = _fused(x, *steps, *columns, [spec.key for spec in specs])
        return y, total[0] if total else x
    return _one_by_one(x, layers, *steps)
