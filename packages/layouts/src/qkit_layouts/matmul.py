"""Matmuls that read swizzled MXFP4 weights directly."""

import math
from numbers import Real

import torch
from torch import Tensor

from ._checks import FLOATS, INTEGERS, check_shape, check_tensor
from ._formats import HALVES, INTERLEAVED, PLAIN
from ._matmul_op import matmul
from ._runtime.checks import check_choice, check_int
from .weight import MOST_ROWS, MXFP4Weight

# Each with its default alpha and limit.
_ACTIVATIONS = {None: (PLAIN, 1.0, math.inf), "swiglu": (HALVES, 1.0, math.inf), "gpt-oss": (INTERLEAVED, 1.702, 7.0)}


def _check_operands(x: Tensor, weight: MXFP4Weight, bias: Tensor | None, rank: int) -> None:
    if not isinstance(weight, MXFP4Weight):
        raise TypeError(f"weight must be an MXFP4Weight (see MXFP4Weight.pack), got {type(weight).__name__}")
    if weight.data.dim() != rank:
        raise ValueError(f"weight must be {'[N, K]' if rank == 2 else '[experts, N, K]'}, got {list(weight.shape)}")
    check_tensor("x", x, FLOATS, weight.data)
    if x.dim() == 0 or x.shape[-1] != weight.in_features:
        raise ValueError(f"x must end in the weight's {weight.in_features} inputs, got shape {list(x.shape)}")
    if bias is not None:
        check_tensor("bias", bias, FLOATS, x)
        check_shape("bias", bias, (*weight.data.shape[:-2], weight.out_features), "one for each row of the weight")


def _activation(name: str | None, alpha: float | None, limit: float | None, n: int) -> tuple[int, float, float]:
    check_choice("activation", name, _ACTIVATIONS)
    if name is None and (alpha is not None or limit is not None):
        raise ValueError(f"alpha and limit need an activation, got alpha={alpha} and limit={limit} without one")
    if name is not None and n % 2:
        raise ValueError(f"activation={name!r} needs an even number of weight rows (gate and up), got {n}")
    kind, usual_alpha, usual_limit = _ACTIVATIONS[name]
    alpha, limit = usual_alpha if alpha is None else alpha, usual_limit if limit is None else limit
    if not (isinstance(alpha, Real) and isinstance(limit, Real) and abs(alpha) < 1e38 and limit > 0):
        raise ValueError(f"alpha must be a finite number and limit a positive one, got {alpha!r} and {limit!r}")
    return kind, float(alpha), float(limit) if limit < 1e38 else math.inf


def _check_indices(counts: Tensor, gather: Tensor | None, rows: int, gates: int) -> None:
    if counts.numel() and (counts.min() < 0 or counts.double().sum() > rows):
        raise ValueError(f"counts must not be negative, and must add up to at most the {rows} rows, got {counts}")
    if gather is not None and (live := gather[: int(counts.sum())].long()).numel():
        low, high = int(live.min()), int(live.max())
        if low < 0 or high >= gates:
            raise ValueError(
                f"gather must be in [0, {gates}), the rows of x times top_k, got {low if low < 0 else high}"
            )


def mxfp4_matmul(x: Tensor, weight: MXFP4Weight, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for x [..., K] and a weight [N, K], summed in float32. Differentiable in x and bias."""
    _check_operands(x, weight, bias, 2)
    rows = x.reshape(check_int("the number of rows in x", math.prod(x.shape[:-1]), 0, MOST_ROWS), x.shape[-1])
    tensors = weight.data[None], weight.scales[None], None, None, None if bias is None else bias[None], None
    out = matmul(rows, *tensors, weight.out_features, weight.scale_warps, 1, PLAIN, 1.0, math.inf, x.dtype)
    return out.view(*x.shape[:-1], weight.out_features)


def grouped_mxfp4_matmul(
    x: Tensor,
    weight: MXFP4Weight,
    counts: Tensor,
    *,
    gather: Tensor | None = None,
    top_k: int = 1,
    bias: Tensor | None = None,
    activation: str | None = None,
    alpha: float | None = None,
    limit: float | None = None,
    gate_weights: Tensor | None = None,
) -> Tensor:
    """For rows sorted by expert, row i is `gate_weights[i] * activation(weight[e] @ x[gather[i] // top_k] + bias[e])`.

    Sums are float32, and the result has x's dtype. Differentiable in x, bias and gate_weights. The CPU refuses counts
    and indices that are out of range. A GPU does not wait to look: it cuts the counts to the rows there are, and gives
    NaN for a row whose index is outside x.

    Args:
        x: [tokens, K].
        weight: [experts, N, K].
        counts: [experts], how many rows each has. Rows past their sum come out as zeros.
        gather: [rows], flat gate ids (token * top_k + slot). Without it, the rows are those of x.
        bias: [experts, N].
        activation: Halves the width to `gate * sigmoid(alpha * gate) * up`, with gate at most `limit` and up within
            ±limit. With "swiglu" the gates are the first N / 2 features, alpha is 1 and there is no limit. With
            "gpt-oss" they are the even features, up is `up + 1`, alpha is 1.702 and the limit 7.
        alpha, limit: Replace the activation's own.
        gate_weights: [rows].
    """
    _check_operands(x, weight, bias, 3)
    if x.dim() != 2:
        raise ValueError(f"x must be [tokens, K], got shape {list(x.shape)}")
    check_tensor("counts", counts, INTEGERS, x)
    check_shape("counts", counts, weight.data.shape[:1], "one for each expert")
    rows, top_k = check_int("the number of rows in x", x.shape[0], 0, MOST_ROWS), check_int("top_k", top_k, 1, 2**15)
    if gather is not None:
        check_tensor("gather", gather, INTEGERS, x)
        check_shape("gather", gather, (gather.numel(),), "one for each row")
        check_int("the rows of x times top_k", rows * top_k, 0, MOST_ROWS)
        rows = check_int("the length of gather", gather.shape[0], 0, MOST_ROWS)
    elif top_k != 1:
        raise ValueError(f"top_k divides the entries of gather, so without gather it must be 1, got {top_k}")
    if gate_weights is not None:
        check_tensor("gate_weights", gate_weights, FLOATS, x)
        check_shape("gate_weights", gate_weights, (rows,), "one for each row")
    gated = _activation(activation, alpha, limit, weight.out_features)
    if x.is_cpu and not torch.compiler.is_compiling() and type(counts) is Tensor:
        _check_indices(counts, gather, rows, x.shape[0] * top_k)
    tensors = weight.data, weight.scales, counts, gather, bias, gate_weights
    return matmul(x, *tensors, weight.out_features, weight.scale_warps, top_k, *gated, x.dtype)
