"""Moving rows from tokens to sorted positions and back. Each is the other's gradient."""

from typing import Any

import torch
from torch import Tensor

from ._checks import FLOATS, check_shaped, check_tensor
from ._ops import OPS
from ._runtime.checks import check_int
from .data import GatherIndx, RoutingData, ScatterIndx

_SCHEMA = "(Tensor rows, Tensor? scale, Tensor gates, Tensor positions, int k) -> Tensor"


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, scale, gates, positions, ctx.k = inputs
    ctx.save_for_backward(rows if scale is not None and scale.requires_grad else None, scale, gates, positions)


def _dispatch_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, scale, gates, positions = ctx.saved_tensors
    grad_x = _combine(grad, scale, gates, positions, ctx.k) if ctx.needs_input_grad[0] else None
    return grad_x, None if x is None else _row_products(x, grad, gates, ctx.k), None, None, None


def _combine_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    y, scale, gates, positions = ctx.saved_tensors
    grad_y = _dispatch(grad, scale, gates, positions, ctx.k) if ctx.needs_input_grad[0] else None
    return grad_y, None if y is None else _row_products(grad, y, gates, ctx.k), None, None, None


_dispatch = OPS.define(
    "dispatch",
    _SCHEMA,
    lambda x, scale, gates, positions, k: x.new_empty(gates.shape[0], x.shape[1]),
    _dispatch_backward,
    _keep,
)
_combine = OPS.define(
    "combine",
    _SCHEMA,
    lambda y, scale, gates, positions, k: y.new_empty(y.shape[0] // k, y.shape[1]),
    _combine_backward,
    _keep,
)
_row_products = OPS.define(
    "row_products",
    "(Tensor x, Tensor y, Tensor gates, int k) -> Tensor",
    lambda x, y, gates, k: y.new_empty(y.shape[0], dtype=torch.float32),
)


def _check_indices(name: str, indices: GatherIndx | ScatterIndx, kind: type, count: int, rows: Tensor) -> None:
    if type(indices).__name__ != kind.__name__:  # the two have the same fields, with opposite meanings
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(indices).__name__}")
    for field in ("src_indx", "dst_indx"):
        check_shaped(f"{name}.{field}", getattr(indices, field), (count,), (torch.int32, torch.int64), rows)


def dispatch(x: Tensor, routing_data: RoutingData, gather_indx: GatherIndx) -> Tensor:
    """Copies each token of x [T, H] to its gates' positions: [T * k, H], expert by expert, and zeros after the last."""
    check_tensor("x", x, 2, FLOATS)
    k = check_int("routing_data.n_expts_act", routing_data.n_expts_act, 1)
    _check_indices("gather_indx", gather_indx, GatherIndx, x.shape[0] * k, x)
    return _dispatch(x, None, gather_indx.src_indx, gather_indx.dst_indx, k)


def combine(y: Tensor, routing_data: RoutingData, scatter_indx: ScatterIndx) -> Tensor:
    """Gives each token the sum of its gates' rows of y [T * k, H], times their `gate_scal` unless that is None.

    Sums are in float32. Rows after the last live position are never read. Differentiable in y and the weights.
    """
    check_tensor("y", y, 2, FLOATS)
    k = check_int("routing_data.n_expts_act", routing_data.n_expts_act, 1)
    if y.shape[0] % k:
        raise ValueError(f"y must have a row for each of the k={k} gates of every token, got {y.shape[0]} rows")
    _check_indices("scatter_indx", scatter_indx, ScatterIndx, y.shape[0], y)
    if routing_data.gate_scal is not None:
        check_shaped("routing_data.gate_scal", routing_data.gate_scal, y.shape[:1], FLOATS, y)
    return _combine(y, routing_data.gate_scal, scatter_indx.dst_indx, scatter_indx.src_indx, k)
