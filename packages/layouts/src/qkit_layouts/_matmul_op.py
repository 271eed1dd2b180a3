"""The two matmul ops, and their gradients. `reference.matmul` and `reference.matmul_transposed` define them."""

import math
from typing import Any

import torch
from torch import Tensor

from ._formats import HALVES, PLAIN
from ._ops import OPS
from ._runtime.experts import expert_of_each_row, sum_by
from .reference.matmul import activate, gate_and_up


def _fake(x: Tensor, data: Tensor, scales: Tensor, counts: Tensor | None, gather: Tensor | None, *rest: Any) -> Tensor:
    _, _, n, _, _, activation, _, _, dtype = rest
    return x.new_empty((x if gather is None else gather).shape[0], n if activation == PLAIN else n // 2, dtype=dtype)


matmul = OPS.define(
    "matmul",
    "(Tensor x, Tensor data, Tensor scales, Tensor? counts, Tensor? gather, Tensor? bias, Tensor? gate_weights,"
    " SymInt n, int scale_warps, int top_k, int activation, float alpha, float limit, ScalarType dtype) -> Tensor",
    _fake,
)
matmul_transposed = OPS.define(
    "matmul_transposed",
    "(Tensor y, Tensor data, Tensor scales, Tensor? counts, SymInt k, int warps) -> Tensor",
    lambda y, data, scales, counts, k, warps: y.new_empty(y.shape[0], k, dtype=torch.float32),
)


def _activation_gradient(grad: Tensor, z: Tensor, activation: int, alpha: float, limit: float) -> Tensor:
    raw_gate, raw_up = gate_and_up(z, activation)
    gate, up = raw_gate.clamp(max=limit), raw_up.clamp(-limit, limit) + (activation != HALVES)
    sigmoid = torch.sigmoid(alpha * gate)
    to_gate = (grad * up * sigmoid * (1 + alpha * gate * (1 - sigmoid))).masked_fill(raw_gate > limit, 0)
    to_up = (grad * gate * sigmoid).masked_fill(raw_up.abs() > limit, 0)
    return torch.stack([to_gate, to_up], 1 if activation == HALVES else 2).flatten(1)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, *tensors = inputs[:7]
    ctx.settings, ctx.x_shape, ctx.x_dtype = inputs[7:-1], x.shape, x.dtype
    # The sums before the activation are computed again, which saves holding them.
    recomputes = inputs[10] != PLAIN or (tensors[-1] is not None and tensors[-1].requires_grad)
    ctx.save_for_backward(x if recomputes else None, *tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, data, scales, counts, gather, bias, gate_weights = ctx.saved_tensors
    (n, warps, top_k, activation, alpha, limit), (tokens, k) = ctx.settings, ctx.x_shape
    to_x = to_bias = to_gate_weights = None
    owner = None if counts is None else expert_of_each_row(counts, grad.shape[0])
    if x is not None:
        z = matmul(x, data, scales, counts, gather, bias, None, n, warps, top_k, PLAIN, 1.0, math.inf, torch.float32)
    if ctx.needs_input_grad[6] and owner is not None:
        to_gate_weights = (grad * activate(z, activation, alpha, limit)).sum(1)
        to_gate_weights = to_gate_weights.where(owner < data.shape[0], 0).to(gate_weights.dtype)
    if gate_weights is not None:
        grad = grad * gate_weights.float()[:, None]
    if activation != PLAIN:
        grad = _activation_gradient(grad, z, activation, alpha, limit)
    if ctx.needs_input_grad[5]:
        to_bias = grad.float().sum(0, keepdim=True) if owner is None else sum_by(grad.float(), owner, data.shape[0])
        to_bias = to_bias.to(bias.dtype)
    if ctx.needs_input_grad[0]:
        to_x = matmul_transposed(grad.to(ctx.x_dtype), data, scales, counts, k, warps)
        to_x = (to_x if gather is None else sum_by(to_x, gather.long() // top_k, tokens)).to(ctx.x_dtype)
    return to_x, None, None, None, None, to_bias, to_gate_weights, *[None] * 7


def _keep_transposed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.settings = inputs[0].shape[1], inputs[5], 1, PLAIN, 1.0, math.inf, inputs[0].dtype


def _backward_transposed(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return matmul(grad, *ctx.saved_tensors, None, None, None, *ctx.settings), *[None] * 5


torch.library.register_autograd(matmul, _backward, setup_context=_keep)
torch.library.register_autograd(matmul_transposed, _backward_transposed, setup_context=_keep_transposed)
