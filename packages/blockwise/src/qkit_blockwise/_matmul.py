"""Products with 4-bit weights: one matrix, or a stack of them with rows sorted by expert."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._checks import FLOATS, check_int, check_tensor, deliver
from ._coded import BLOCKSIZES_4BIT, SCHEMA, Coded
from ._ops import OPS
from ._quant_state import QuantState
from ._quantize import coded_4bit
from ._runtime.checks import check_choice
from ._runtime.experts import expert_of_each_row, sum_by

_INDICES = (torch.int32, torch.int64)


def _empty_product(
    x: Tensor, bias: Any, counts: Any, gather: Tensor | None, top_k: int, transposed: bool, *weight: Any
) -> Tensor:
    return x.new_empty((x if gather is None else gather).shape[0], Coded(*weight).shape[-1 if transposed else -2])


def _check_sizes(x: Tensor, w: Coded, grouped: bool, transposed: bool) -> None:
    if len(w.shape) != 2 + grouped:
        rule = "[experts, out_features, in_features]" if grouped else "[out_features, in_features]"
        raise ValueError(f"quant_state.shape must be {rule}, got {list(w.shape)}")
    if x.dim() == 0 or x.shape[-1] != w.shape[-2 if transposed else -1]:
        raise ValueError(
            f"the last size of A must be the last of quant_state.shape {list(w.shape)}, got {list(x.shape)}"
        )


def _check_rows(x: Tensor, experts: int, counts: Tensor, gather: Tensor | None, top_k: int) -> None:
    check_tensor("counts", counts, _INDICES, x.device, shape=(experts,))
    check_int("top_k", top_k, 1)
    if gather is not None:
        check_tensor("gather", gather, _INDICES, x.device, shape=(gather.numel(),))
    elif top_k != 1:
        raise ValueError(f"top_k must be 1 without gather, got {top_k}")
    if not x.is_cpu:  # a GPU does not wait to look
        return
    sizes, rows = counts.tolist(), len(x if gather is None else gather)
    if min(sizes, default=0) < 0 or sum(sizes) > rows:
        raise ValueError(f"counts must be at least 0 and add up to at most {rows} rows, got {sizes}")
    if gather is not None and sum(sizes):
        for index in map(int, gather[: sum(sizes)].aminmax()):
            if not 0 <= index < len(x) * top_k:
                raise ValueError(
                    f"gather must be at least 0 and below {len(x) * top_k} in the counted rows, got {index}"
                )


def _is_usual(x: Tensor, bias: Tensor | None, w: Coded, transposed: bool) -> bool:
    """Whether a kernel can take a dense product as it is. False for a faulty one.

    On a small layer the general path's checks take longer than the kernel. These are the same rules with no wording.
    """
    codes, table, absmax, nested_absmax, nested_table, offset, shape, blocksize, nested_blocksize, _ = w
    if len(shape) != 2 or len(sizes := x.shape) != 2 or (dtype := x.dtype) not in FLOATS:
        return False
    (N, K), device, single = shape, x.device, torch.float32
    if not (type(N) is type(K) is type(blocksize) is int and N > 0 and K > 0 and blocksize in BLOCKSIZES_4BIT):
        return False
    if not (sizes[0] and sizes[1] == (N if transposed else K) and x.layout is torch.strided and x.is_contiguous()):
        return False
    blocks = -(-N * K // blocksize)
    wanted: list[Any] = [(codes, torch.uint8, (N * K + 1) // 2), (table, single, 16)]
    if nested_absmax is nested_table is offset is None:
        wanted.append((absmax, single, blocks))
    elif type(nested_blocksize) is int and nested_blocksize > 0:
        wanted += (absmax, torch.uint8, blocks), (nested_absmax, single, -(-blocks // nested_blocksize))
        wanted += (nested_table, single, 256), (offset, single, 1)
    else:
        return False
    if bias is not None:
        wanted.append((bias if bias.dim() == 1 else None, dtype, K if transposed else N))
    for tensor, its_dtype, count in wanted:
        if tensor is None or tensor.dtype is not its_dtype or tensor.numel() != count or tensor.device != device:
            return False
        if tensor.layout is not torch.strided or not tensor.is_contiguous():
            return False
    return True


def _run_product(
    kernels: ModuleType,
    x: Tensor,
    bias: Tensor | None,
    counts: Tensor | None,
    gather: Tensor | None,
    top_k: int,
    transposed: bool,
    *weight: Any,
) -> Tensor:
    """x Wᵀ + bias, or x W if `transposed`; with `counts`, expert by expert."""
    w = Coded._make(weight)
    if counts is gather is None and _is_usual(x, bias, w, transposed):
        return kernels.matmul_4bit(x, w, bias, transposed)
    w = w.checked(x.device)
    check_tensor("A", x, FLOATS)
    check_choice("the number of A's dimensions", x.dim(), (2,))
    check_choice("the bits of a code", w.bits, (4,))
    _check_sizes(x, w, counts is not None, transposed)
    if bias is not None:
        check_tensor("bias", bias, (x.dtype,), x.device, shape=(*w.shape[:-2], w.shape[-1 if transposed else -2]))
        bias = bias.contiguous()
    if counts is not None:
        _check_rows(x, w.shape[0], counts, gather, top_k)
    elif gather is not None:
        raise ValueError("gather needs counts, got None")
    if w.size == 0 or (x if gather is None else gather).shape[0] == 0:
        return _without_products(_empty_product(x, bias, counts, gather, top_k, transposed, *w), bias, counts)
    if counts is None:
        return kernels.matmul_4bit(x.contiguous(), w, bias, transposed)
    gather = None if gather is None else gather.contiguous()
    return kernels.grouped_matmul_4bit(x.contiguous(), w, counts.contiguous(), gather, top_k, bias, transposed)


def _without_products(y: Tensor, bias: Tensor | None, counts: Tensor | None) -> Tensor:
    if bias is None:
        return y.zero_()
    return y.copy_(bias if counts is None else F.pad(bias, (0, 0, 0, 1))[expert_of_each_row(counts, len(y))])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None) -> None:
    x, _, counts, gather, ctx.top_k, ctx.transposed, *weight = inputs
    ctx.save_for_backward(counts, gather, *weight[:6])
    ctx.layout, ctx.x_rows = weight[6:], x.shape[0]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    counts, gather, *tensors = ctx.saved_tensors
    grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_x = product(grad, None, counts, None, 1, not ctx.transposed, *tensors, *ctx.layout)
        if gather is not None:
            grad_x = sum_by(grad_x, gather // ctx.top_k, ctx.x_rows).to(grad.dtype)
    if ctx.needs_input_grad[1] and counts is None:
        grad_bias = grad.sum(0)
    elif ctx.needs_input_grad[1]:
        grad_bias = sum_by(grad, expert_of_each_row(counts, grad.shape[0]), counts.shape[0]).to(grad.dtype)
    return grad_x, grad_bias, *[None] * 14


product = OPS.define(
    "matmul_4bit",
    f"(Tensor x, Tensor? bias, Tensor? counts, Tensor? gather, int top_k, bool transposed, {SCHEMA}) -> Tensor",
    _empty_product,
    _backward,
    _keep,
    run=_run_product,
    shortcut=True,
)


def _at_once(A: Any, B: Any, state: Any, bias: Any, low_first: bool) -> Tensor | None:
    """The product, if no argument needs converting for the op; or else None."""
    if type(state) is not QuantState or type(A) is not Tensor or getattr(B, "dtype", None) is not torch.uint8:
        return None
    table, absmax, shape, inner, sizes = state.code, state.absmax, state.shape, state.state2, A.shape
    if type(table) is not Tensor or type(absmax) is not Tensor or table.requires_grad or absmax.requires_grad:
        return None
    if not (shape and state.blocksize and sizes and sizes[-1] == shape[-1] > 0 and table.numel() == 16):
        return None
    if bias is not None and getattr(bias, "dtype", None) is not A.dtype:
        return None
    scales, code, blocksize = (None, None, 256) if inner is None else (inner.absmax, inner.code, inner.blocksize or 0)
    weight = B, table, absmax, scales, code, state.offset, shape, state.blocksize, blocksize, low_first
    if len(sizes) == 2:
        return product(A, bias, None, None, 1, False, *weight)
    return product(A.reshape(-1, sizes[-1]), bias, None, None, 1, False, *weight).view(*sizes[:-1], shape[0])


def _multiply(
    A: Tensor,
    B: Tensor,
    state: QuantState,
    bias: Tensor | None,
    low_first: bool,
    counts: Tensor | None = None,
    gather: Tensor | None = None,
    top_k: int = 1,
) -> Tensor:
    check_tensor("A", A, FLOATS)
    w = coded_4bit("B", B, state, low_first)
    _check_sizes(A, w, counts is not None, False)
    if bias is not None:
        check_tensor("bias", bias, FLOATS)
        bias = bias.to(A.dtype)
    if A.dim() == 2 or counts is not None:
        return product(A, bias, counts, gather, top_k, False, *w)
    y = product(A.flatten(0, -2) if A.dim() > 1 else A[None], bias, None, None, 1, False, *w)
    return y.view(*A.shape[:-1], y.shape[1])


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
    if (y := _at_once(A, B, quant_state, bias, low_nibble_first)) is None:
        y = _multiply(A, B, quant_state, bias, low_nibble_first)
    return y if out is None else deliver(("out", out, y))[0]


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
    counts: Tensor,
    *,
    gather: Tensor | None = None,
    top_k: int = 1,
    bias: Tensor | None = None,
    low_nibble_first: bool = False,
) -> Tensor:
    """For rows sorted by expert, row i is `W[e] @ A[gather[i] // top_k] + bias[e]`. Gradients reach A and bias.

    B holds the codes of a stack W [experts, out, in], and `counts` says how many rows each expert has. Rows past their
    sum are 0. Without `gather` the rows are those of A. The CPU refuses counts and indices that are out of range. A GPU
    does not wait to look: it cuts the counts to the rows there are, and gives NaN for a row whose index is outside A.
    """
    check_tensor("counts", counts, _INDICES)
    if gather is not None:
        check_tensor("gather", gather, _INDICES)
    return _multiply(A, B, quant_state, bias, low_nibble_first, counts, gather, top_k)
