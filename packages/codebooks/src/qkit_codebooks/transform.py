"""The orthogonal transform that spreads outliers before quantization."""

from types import ModuleType
from typing import Any

from torch import Tensor

from ._checks import check_float
from ._ops import OPS, kernels_for


def _run_hadamard(kernels: ModuleType, x: Tensor, transpose: bool) -> Tensor:
    if x.numel() == 0:
        return _new_like(x, transpose)
    rows = x.reshape(-1, x.shape[-1])
    return kernels_for(kernels, x.dtype, x.shape[-1]).hadamard(rows, transpose).contiguous().view(x.shape)


def _new_like(x: Tensor, transpose: bool) -> Tensor:
    return x.new_empty(x.shape)


def _keep(ctx: Any, inputs: tuple[Tensor, bool], output: Tensor) -> None:
    ctx.transpose = inputs[1]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return _hadamard(grad, not ctx.transpose), None


_hadamard = OPS.define(
    "hadamard", "(Tensor x, bool transpose) -> Tensor", _new_like, _backward, _keep, run=_run_hadamard
)


def hadamard(x: Tensor, transpose: bool = False) -> Tensor:
    """Applies the orthogonal matrix M_n, or its transpose (its inverse), to the last axis, of any size n.

    M_n is QTIP's Hadamard matrix where QTIP has one. Otherwise it is the Kronecker product of Hartley's matrix of the
    odd part of n with Sylvester's, which also spreads an outlier over all n entries.
    """
    check_float("x", x)
    if x.dim() == 0:
        raise ValueError("x must have at least one axis, got a scalar")
    return _hadamard(x, bool(transpose))


def sharded_hadamard(x: Tensor, shards: int, transpose: bool = False) -> Tensor:
    """The transform on each of `shards` equal parts of the last axis."""
    if shards == x.shape[-1] > 1:
        return x
    return _hadamard(x.unflatten(-1, (shards, x.shape[-1] // shards)), transpose).flatten(-2)
