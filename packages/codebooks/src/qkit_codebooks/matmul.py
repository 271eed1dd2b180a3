"""The decoded matrix D, and products with it."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import reference
from ._checks import FLOATS, check_float, check_same_device
from ._ops import OPS, kernels_for
from ._runtime.checks import check_choice
from .reference.packing import to_tiles
from .reference.states import table_entries
from .spec import MatrixSpec, spec_of


def check_operands(x: Tensor, trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec) -> None:
    check_float("x", x)
    if x.dim() == 0 or x.shape[-1] != spec.in_features:
        raise ValueError(f"x must have shape [..., in_features={spec.in_features}], got {list(x.shape)}")
    spec.check(trellis, tlut)
    check_same_device("x", x, trellis=trellis)


def table_gradient(grad_matrix: Tensor, trellis: Tensor, tlut: Tensor, spec: MatrixSpec) -> Tensor:
    """Adds each entry of D's gradient, with its sign, to the table entry that it came from."""
    rows, negated = table_entries(reference.unpack_matrix(trellis, spec), spec.code)
    height, width = spec.padded_shape
    padded = F.pad(grad_matrix, (0, width - spec.in_features, 0, height - spec.out_features))
    terms = to_tiles(padded.to(torch.promote_types(padded.dtype, torch.float32)), spec).reshape(-1, spec.code.V)
    terms = torch.where(negated.reshape(terms.shape), -terms, terms)
    return terms.new_zeros(tlut.shape).index_add(0, rows.flatten(), terms).to(tlut.dtype)


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """leftᵀ right over the batch, in float32 or better."""
    wide = torch.promote_types(left.dtype, torch.float32)
    return left.to(wide).T @ right.to(wide)


def _run_decode(kernels: ModuleType, trellis: Tensor, tlut: Tensor | None, spec: str, dtype: torch.dtype) -> Tensor:
    if kernels_for(kernels, dtype) is reference:
        return reference.decode_matrix(trellis, tlut, spec_of(spec)).to(dtype).contiguous()
    return kernels.decode_matrix(trellis, tlut, spec_of(spec), dtype)


def _new_matrix(trellis: Tensor, tlut: Tensor | None, spec: str, dtype: torch.dtype) -> Tensor:
    return trellis.new_empty(spec_of(spec).shape, dtype=dtype)


def _keep_matrix(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.spec = spec_of(inputs[2])


def _decode_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    trellis, tlut = ctx.saved_tensors
    return None, table_gradient(grad, trellis, tlut, ctx.spec), None, None


_decode = OPS.define(
    "decode_matrix",
    "(Tensor trellis, Tensor? tlut, str spec, ScalarType dtype) -> Tensor",
    _new_matrix,
    _decode_backward,
    _keep_matrix,
    run=_run_decode,
)


def decode_matrix(trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec, dtype: torch.dtype = torch.float32) -> Tensor:
    """The dense matrix D [out_features, in_features], before any transform or scale. Differentiable in `tlut`."""
    spec.check(trellis, tlut)
    check_choice("dtype", dtype, FLOATS)
    return _decode(trellis, tlut, spec.key, dtype)


def _run_matmul(kernels: ModuleType, x: Tensor, trellis: Tensor, tlut: Tensor | None, spec: str) -> Tensor:
    if len(x) == 0:
        return _new_product(x, trellis, tlut, spec)
    return kernels_for(kernels, x.dtype).trellis_matmul(x, trellis, tlut, spec_of(spec)).contiguous()


def _new_product(x: Tensor, trellis: Tensor, tlut: Tensor | None, spec: str) -> Tensor:
    return x.new_empty(x.shape[0], spec_of(spec).out_features)


def _keep_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, trellis, tlut, spec = inputs
    ctx.save_for_backward(x if tlut is not None and tlut.requires_grad else None, trellis, tlut)
    ctx.spec = spec_of(spec)


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, trellis, tlut = ctx.saved_tensors
    grad_x = grad @ _decode(trellis, tlut, ctx.spec.key, grad.dtype) if ctx.needs_input_grad[0] else None
    grad_tlut = table_gradient(outer_sum(grad, x), trellis, tlut, ctx.spec) if ctx.needs_input_grad[2] else None
    return grad_x, None, grad_tlut, None


_matmul = OPS.define(
    "trellis_matmul",
    "(Tensor x, Tensor trellis, Tensor? tlut, str spec) -> Tensor",
    _new_product,
    _matmul_backward,
    _keep_operands,
    run=_run_matmul,
)


def trellis_matmul(x: Tensor, trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec) -> Tensor:
    """x Dᵀ for x [..., in_features], decoding D on the way. Differentiable in `x` and `tlut`.

    Sums are in float32, and the result has the dtype of x. On a GPU, D is rounded to that dtype.
    """
    check_operands(x, trellis, tlut, spec)
    return _matmul(x.reshape(-1, spec.in_features), trellis, tlut, spec.key).view(*x.shape[:-1], spec.out_features)
