"""Products with 4-bit weights: one matrix, or a stack of them with rows sorted by expert."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._checks import FLOATS, check_choice, check_tensor, deliver
from ._coded import SCHEMA, Coded
from ._ops import operation
from ._quant_state import QuantState
from ._quantize import coded_4bit

_INDICES = (torch.int32, torch.int64)


def _empty_product(x: Tensor, bias: Any, offsets: Any, gather: Tensor | None, transposed: bool, *weight: Any) -> Tensor:
    return x.new_empty((x if gather is None else gather).shape[0], Coded(*weight).shape[-1 if transposed else -2])


def _check_sizes(x: Tensor, w: Coded, grouped: bool, transposed: bool) -> None:
    if len(w.shape) != 2 + grouped:
        rule = "[experts, out_features, in_features]" if grouped else "[out_features, in_features]"
        raise ValueError(f"quant_state.shape must be {rule}, got {list(w.shape)}")
    if x.dim() == 0 or x.shape[-1] != w.shape[-2 if transposed else -1]:
        raise ValueError(
            f"the last size of A must be the last of quant_state.shape {list(w.shape)}, got {list(x.shape)}"
        )


@operation(
    "matmul_4bit",
    f"(Tensor x, Tensor? bias, Tensor? offsets, Tensor? gather, bool transposed, {SCHEMA}) -> Tensor",
    _empty_product,
)
def product(
    forms: ModuleType,
    x: Tensor,
    bias: Tensor | None,
    offsets: Tensor | None,
    gather: Tensor | None,
    transposed: bool,
    *weight: Any,
) -> Tensor:
    """x Wᵀ + bias, or x W if `transposed`; with `offsets`, expert by expert."""
    w, device = Coded(*weight).checked(x.device), x.device
    check_tensor("A", x, FLOATS)
    check_choice("the number of A's dimensions", x.dim(), (2,))
    check_choice("the bits of a code", w.bits, (4,))
    _check_sizes(x, w, offsets is not None, transposed)
    if bias is not None:
        check_tensor("bias", bias, (x.dtype,), device, shape=(*w.shape[:-2], w.shape[-1 if transposed else -2]))
        bias = bias.contiguous()
    if offsets is not None:
        check_tensor("offsets", offsets, _INDICES, device, shape=(w.shape[0] + 1,))
    if gather is not None:
        check_tensor("offsets", offsets, _INDICES)
        check_tensor("gather", gather, _INDICES, device, shape=(gather.numel(),))
        gather = gather.contiguous()
    if w.size == 0 or x.numel() == 0 or (gather is not None and gather.numel() == 0):
        return _without_products(_empty_product(x, bias, offsets, gather, transposed, *w), bias, offsets)
    if offsets is None:
        return forms.matmul_4bit(x.contiguous(), w, bias, transposed)
    if offsets.is_cpu and (bounds := [0, *offsets.tolist(), len(x if gather is None else gather)]) != sorted(bounds):
        raise ValueError(f"offsets must ascend, from 0 or more to at most {bounds[-1]} rows, got {bounds[1:-1]}")
    return forms.grouped_matmul_4bit(x.contiguous(), w, offsets.contiguous(), gather, bias, transposed)


def _expert_of_each_row(offsets: Tensor, rows: int) -> Tensor:
    """Counted from 1. Rows before the first expert get 0, and those after the last one more than it."""
    return torch.searchsorted(offsets.contiguous(), torch.arange(rows, device=offsets.device), right=True)


def _without_products(y: Tensor, bias: Tensor | None, offsets: Tensor | None) -> Tensor:
    if bias is None:
        return y.zero_()
    return y.copy_(bias if offsets is None else F.pad(bias, (0, 0, 1, 1))[_expert_of_each_row(offsets, len(y))])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, offsets, gather, ctx.transposed, *weight = inputs
    ctx.save_for_backward(offsets, gather, *weight[:6])
    ctx.layout, ctx.x_rows = weight[6:], x.shape[0]


def _sum_by(index: Tensor, rows: Tensor, count: int) -> Tensor:
    """The sum of the rows at each index below `count`. Other indices are dropped."""
    index = torch.where((index >= 0) & (index < count), index, count)
    sums = rows.new_zeros(count + 1, rows.shape[1], dtype=torch.float32)
    return sums.index_add(0, index, rows.float())[:count].to(rows.dtype)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    offsets, gather, *tensors = ctx.saved_tensors
    grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_x = product(grad, None, offsets, None, not ctx.transposed, *tensors, *ctx.layout)
        if gather is not None:
            grad_x = _sum_by(gather, grad_x, ctx.x_rows)
    if ctx.needs_input_grad[1] and offsets is None:
        grad_bias = grad.sum(0)
    elif ctx.needs_input_grad[1]:
        grad_bias = _sum_by(_expert_of_each_row(offsets, grad.shape[0]) - 1, grad, offsets.shape[0] - 1)
    return grad_x, grad_bias, *[None] * 13


torch.library.register_autograd(product, _backward, setup_context=_keep)


def _operands(
    A: Tensor, B: Tensor, state: QuantState, bias: Tensor | None, low_first: bool, grouped: bool
) -> tuple[Coded, Tensor | None]:
    check_tensor("A", A, FLOATS)
    w = coded_4bit("B", B, state, low_first)
    _check_sizes(A, w, grouped, False)
    if bias is not None:
        check_tensor("bias", bias, FLOATS)
    return w, None if bias is None else bias.to(A.dtype)


def matmul_4bit(
    A: Tensor,
    B: Tensor,
    quant_state: QuantState,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    low_nibble_first: bool = False,
) -> Tensor:
    """A Wᵀ + bias in A's dtype, for A [..., in] and the codes B (or `B.t()`) of a weight W [out, in].

    `quant_state.code` may be any 16 values. Gradients reach A and bias.
    """
    w, bias = _operands(A, B, quant_state, bias, low_nibble_first, False)
    y = product(A.flatten(0, -2) if A.dim() > 1 else A[None], bias, None, None, False, *w)
    return deliver(("out", out, y if A.dim() == 2 else y.view(*A.shape[:-1], y.shape[1])))[0]


def gemv_4bit(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    transposed_A: bool = False,
    transposed_B: bool = False,
    state: QuantState | None = None,
) -> Tensor:
    """`matmul_4bit` under its other name. Any batch will do."""
    check_choice("transposed_A", transposed_A, (False,))
    check_choice("transposed_B", transposed_B, (False,))
    if state is None:
        raise ValueError("state must be the QuantState of B, got None")
    return matmul_4bit(A, B, state, out)


def grouped_matmul_4bit(
    A: Tensor,
    B: Tensor,
    quant_state: QuantState,
    offsets: Tensor,
    *,
    gather: Tensor | None = None,
    bias: Tensor | None = None,
    low_nibble_first: bool = False,
) -> Tensor:
    """Rows sorted by expert, each times its expert's weight. B holds the codes of a stack W [experts, out, in].

    Rows `offsets[e]` up to `offsets[e + 1]` of the result are `A[rows] @ W[e].T + bias[e]`, and all others are 0.
    `offsets` must ascend; only on the CPU is that checked. With `gather`, row i takes `A[gather[i]]` instead, or zeros if
    that index is negative or too large. Gradients reach A and bias.
    """
    w, bias = _operands(A, B, quant_state, bias, low_nibble_first, True)
    check_tensor("offsets", offsets, _INDICES)
    return product(A, bias, offsets, gather, False, *w)
