"""Layers that read one input, with the steps before them in a decoder block folded into their transforms."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ._checks import check_float, check_same_device
from ._gpu.cuda import factored as cuda_layers
from .linear import check_scales, trellis_linear
from .reference.layer import layer_input
from .spec import TrellisLayer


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


def _unwatched(*tensors: Tensor | None) -> bool:
    """Whether neither autograd nor a tracer needs to see the steps."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    records, plain = torch.is_grad_enabled(), (Tensor, torch.nn.Parameter)
    return all(t is None or (type(t) in plain and not (records and t.requires_grad)) for t in tensors)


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

    On a GPU, with 16-bit x and no gradient, up to three layers of one tuned code take three launches in all. Otherwise
    this is `trellis_linear` on each, and as differentiable.

    Args:
        gated: x is [..., 2 * in_features], and the layers read `silu(first half) * second half`.
        residual, alpha: The layers read `residual + alpha * x`, rounded to the dtype of x.
        norm, eps: The weight [in_features] and epsilon of an RMS norm, which comes after that sum.
    """
    _check(x, layers, gated, residual, norm)
    if not (math.isfinite(alpha) and 0 <= eps < math.inf):
        raise ValueError(f"alpha and eps must be finite, and eps not negative, got {alpha} and {eps}")
    tensors = x, residual, norm, *(tensor for layer in layers for tensor in layer[:5])
    if x.is_cuda and x.numel() and _unwatched(*tensors) and cuda_layers.covers(x, layers, norm):
        steps = cuda_layers.Prologue(bool(gated), residual is not None, float(alpha), norm is not None, float(eps))
        rows = -1, x.shape[-1]
        y, total = cuda_layers.run(
            x.reshape(rows), layers, steps, None if residual is None else residual.reshape(rows), norm
        )
        return y.view(*x.shape[:-1], -1), total.view(x.shape)
    z, total = layer_input(x, gated, residual, alpha, norm, eps)
    outputs = [trellis_linear(z.to(x.dtype), *layer) for layer in layers]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1), total
