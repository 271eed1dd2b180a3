"""The whole layer as one operation: scale, transform, product, transform, scale."""

import functools
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import reference
from ._checks import check_float, check_same_device
from ._ops import OPS, kernels_for
from .matmul import check_operands, decode_matrix, outer_sum, table_gradient
from .padding import pad_layer
from .spec import MatrixSpec, spec_of
from .transform import sharded_hadamard

_BLOCK, _HEADROOM = 64, 64  # the second keeps an output that still lacks its scale within float16


@functools.cache
def _with_transform(spec: MatrixSpec) -> MatrixSpec:
    return replace(spec, blocks=(_BLOCK, spec.blocks[1]))


def _without_transform(
    kernels: ModuleType, x: Tensor, trellis: Tensor, tlut: Any, SU: Tensor, SV: Tensor, bias: Any, spec: MatrixSpec
) -> Tensor:
    """The kernels always transform their outputs. That transform is its own inverse, so a second one undoes it."""
    mixed = kernels.trellis_linear(
        x, trellis, tlut, SU, torch.full_like(SV, 1 / _HEADROOM), None, _with_transform(spec)
    )
    y = kernels.hadamard(mixed.float().reshape(-1, _BLOCK), False).view(mixed.shape).mul_(_HEADROOM * SV.float())
    return (y if bias is None else y.add_(bias)).to(x.dtype)


def _run_linear(kernels: ModuleType, x: Tensor, *arguments: Any) -> Tensor:
    if len(x) == 0:
        return _new_output(x, *arguments)
    spec = spec_of(arguments[-1])
    kernels = kernels_for(kernels, x.dtype, spec.in_features // spec.in_shards, spec.out_features // spec.out_shards)
    run: Callable[..., Tensor] = (
        kernels.trellis_linear
        if spec.mixes_rows or kernels is reference
        else functools.partial(_without_transform, kernels)
    )
    return run(x, *arguments[:-1], spec).contiguous()


def _new_output(x: Tensor, *arguments: Any) -> Tensor:
    return x.new_empty(x.shape[0], spec_of(arguments[-1]).out_features)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, trellis, tlut, SU, SV, _, spec = inputs
    frozen = not any(t is not None and t.requires_grad for t in (tlut, SU, SV))
    ctx.save_for_backward(None if frozen else x, trellis, tlut, SU, SV)
    ctx.spec = spec_of(spec)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, trellis, tlut, SU, SV), spec = ctx.saved_tensors, ctx.spec
    needs_x, _, needs_tlut, needs_SU, needs_SV, needs_bias, _ = ctx.needs_input_grad
    # float16 has too little range for the gradients in between, which SV makes small.
    product_dtype = torch.float32 if grad.dtype == torch.float16 else grad.dtype
    grad = grad.to(torch.promote_types(grad.dtype, torch.float32))
    w = sharded_hadamard(grad * SV, spec.out_shards, transpose=True)
    grad_x = grad_tlut = grad_SU = grad_SV = None
    if needs_x or needs_SU:
        back = w.to(product_dtype) @ decode_matrix(trellis, tlut, spec, product_dtype)
        z = sharded_hadamard(back.to(grad.dtype), spec.in_shards)
        grad_x, grad_SU = z * SU if needs_x else None, (z * x).sum(0) if needs_SU else None
    if needs_tlut:
        rotated = sharded_hadamard(x.to(grad.dtype) * SU, spec.in_shards, transpose=True)
        grad_tlut = table_gradient(outer_sum(w, rotated), trellis, tlut, spec)
    if needs_SV:  # recomputed, since SV may hold zeros and so cannot be divided out of the output
        grad_SV = (grad * _linear(x.to(product_dtype), trellis, tlut, SU, torch.ones_like(SV), None, spec.key)).sum(0)
    return grad_x, None, grad_tlut, grad_SU, grad_SV, grad.sum(0) if needs_bias else None, None


_linear = OPS.define(
    "trellis_linear",
    "(Tensor x, Tensor trellis, Tensor? tlut, Tensor SU, Tensor SV, Tensor? bias, str spec) -> Tensor",
    _new_output,
    _backward,
    _keep,
    run=_run_linear,
)


def check_scales(x: Tensor, SU: Tensor, SV: Tensor, bias: Tensor | None, spec: MatrixSpec) -> None:
    check_float("SU", SU, (spec.in_features,))
    check_float("SV", SV, (spec.out_features,))
    if bias is not None:
        check_float("bias", bias, (spec.out_features,))
    check_same_device("x", x, SU=SU, SV=SV, bias=bias)


def trellis_linear(
    x: Tensor, trellis: Tensor, tlut: Tensor | None, SU: Tensor, SV: Tensor, bias: Tensor | None, spec: MatrixSpec
) -> Tensor:
    """SV ⊙ (G_out D G_inᵀ (SU ⊙ x)) + bias for x [..., in_features], in the dtype of x.

    Differentiable in everything but `trellis`. The other tensors may have any float dtype.
    """
    check_operands(x, trellis, tlut, spec)
    check_scales(x, SU, SV, bias, spec)
    if spec.transforms_padding:
        x, SU, SV, bias = pad_layer(x, SU, SV, bias, spec)
        return trellis_linear(x, trellis, tlut, SU, SV, bias, spec.padded())[..., : spec.out_features].contiguous()
    y = _linear(x.reshape(-1, spec.in_features), trellis, tlut, SU, SV, bias, spec.key)
    return y.view(*x.shape[:-1], spec.out_features)


def rotated_matrix(trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec) -> Tensor:
    """G_out D G_inᵀ in float32: the layer's weight, but for the scales SV of its rows and SU of its columns."""
    if spec.transforms_padding:
        return rotated_matrix(trellis, tlut, spec.padded())[: spec.out_features, : spec.in_features].contiguous()
    half_done = sharded_hadamard(decode_matrix(trellis, tlut, spec), spec.in_shards)
    return sharded_hadamard(half_done.T, spec.out_shards).T.contiguous()
