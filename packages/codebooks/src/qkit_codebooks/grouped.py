"""The product and the whole layer for stacked experts, on rows sorted by expert."""

import math
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import reference
from ._checks import check_float, check_int, check_same_device, check_shape, check_tensor
from ._gpu.cuda import bytesum
from ._ops import OPS, kernels_for
from ._runtime.checks import check_choice
from ._runtime.experts import expert_of_each_row, sum_by
from .padding import pad_layer
from .spec import MatrixSpec, TrellisLayer, spec_of
from .steps import GATES, Steps
from .transform import sharded_hadamard

MOST_ROWS = 2**30  # kernels count rows in 32 bits, and add two such counts
_ROUTING = "Tensor counts, str spec, Tensor? gather, int top_k"


def _check_operands(
    x: Tensor,
    trellis: Tensor,
    tlut: Tensor | None,
    counts: Tensor,
    spec: MatrixSpec,
    gather: Tensor | None,
    top_k: int,
    gated: bool = False,
) -> None:
    check_float("x", x)
    if x.dim() != 2 or x.shape[1] != spec.in_features * (1 + gated):
        width = f"{'2 * ' * gated}in_features={spec.in_features * (1 + gated)}"
        raise ValueError(f"x must have shape [tokens, {width}], got {list(x.shape)}")
    if check_tensor("trellis", trellis).dtype != torch.int16:
        raise TypeError(f"trellis must be int16, got {trellis.dtype}")
    if trellis.shape[1:] != spec.trellis_shape or len(trellis) == 0:
        tiles, words = spec.trellis_shape
        raise ValueError(f"trellis must have shape [experts > 0, {tiles}, {words}], got {list(trellis.shape)}")
    spec.code.check_table(tlut)
    for name, indices in ({"counts": counts} | ({} if gather is None else {"gather": gather})).items():
        if check_tensor(name, indices).dtype not in (torch.int16, torch.int32, torch.int64):
            raise TypeError(f"{name} must be int16, int32 or int64, got {indices.dtype}")
    check_shape("counts", counts, trellis.shape[:1])
    check_int("top_k", top_k, 1, 2**15)
    if gather is None and top_k != 1:
        raise ValueError(f"top_k divides the entries of gather, so without gather it must be 1, got {top_k}")
    if gather is not None and (gather.dim() != 1 or gather.shape[0] > MOST_ROWS):
        raise ValueError(f"gather must have shape [rows] with at most {MOST_ROWS} rows, got {list(gather.shape)}")
    if x.shape[0] * top_k > MOST_ROWS:
        raise ValueError(f"the rows of x times top_k must be at most {MOST_ROWS}, got {x.shape[0]} times {top_k}")
    check_same_device("x", x, trellis=trellis, tlut=tlut, counts=counts, gather=gather)


def _check_routing(x: Tensor, counts: Tensor, gather: Tensor | None, top_k: int) -> None:
    """Only on the CPU, where looking at the values costs no wait."""
    if not x.is_cpu:
        return
    sizes, rows = counts.tolist(), len(x if gather is None else gather)
    if min(sizes) < 0:
        raise ValueError(f"counts must not be negative, got {min(sizes)}")
    if sum(sizes) > rows:
        raise ValueError(f"counts must add up to at most the {rows} rows, got {sum(sizes)}")
    if gather is not None and sum(sizes):
        for gate in map(int, gather[: sum(sizes)].aminmax()):
            if not 0 <= gate < len(x) * top_k:
                raise ValueError(f"gather must lie in [0, {len(x) * top_k}) in every row of an expert, got {gate}")


def _new_output(x: Tensor, *arguments: Any) -> Tensor:
    spec, gather, _ = arguments[-3:]
    return x.new_empty((x if gather is None else gather).shape[0], spec_of(spec).out_features)


def _run_matmul(kernels: ModuleType, x: Tensor, *arguments: Any) -> Tensor:
    *stored, counts, spec, gather, top_k = arguments
    _check_routing(x, counts, gather, top_k)
    return kernels_for(kernels, x.dtype).grouped_trellis_matmul(x, *stored, counts, spec_of(spec), gather, top_k)


def _run_linear(kernels: ModuleType, x: Tensor, *arguments: Any) -> Tensor:
    *stored, counts, key, gather, top_k = arguments
    _check_routing(x, counts, gather, top_k)
    spec = spec_of(key)
    kernels = kernels_for(kernels, x.dtype, spec.in_features // spec.in_shards, spec.out_features // spec.out_shards)
    return kernels.grouped_trellis_linear(x, *stored, counts, spec, gather, top_k)


def _run_transposed(kernels: ModuleType, y: Tensor, *arguments: Any) -> Tensor:
    return kernels_for(kernels, y.dtype).grouped_transposed_matmul(y, *arguments[:-1], spec_of(arguments[-1]))


def _new_input(y: Tensor, *arguments: Any) -> Tensor:
    return y.new_empty(y.shape[0], spec_of(arguments[-1]).in_features)


_transposed = OPS.define(
    "grouped_transposed_matmul",
    "(Tensor y, Tensor trellis, Tensor? tlut, Tensor counts, str spec) -> Tensor",
    _new_input,
    run=_run_transposed,
)


def _sources(ctx: Any, rows: int, counts: Tensor, gather: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's expert and token. A row without one names a spare, one past the last."""
    if ctx.needs_input_grad[2]:
        raise RuntimeError("tlut requires a gradient, but stacked experts give it none: pass tlut.detach()")
    experts = expert_of_each_row(counts, rows)
    tokens = torch.arange(rows, device=counts.device) if gather is None else gather.long() // ctx.top_k
    return experts, tokens.where((experts < counts.shape[0]) & (tokens >= 0) & (tokens < ctx.tokens), ctx.tokens)


def _pick(table: Tensor, index: Tensor) -> Tensor:
    return F.pad(table, (0, 0, 0, 1)).index_select(0, index)


def _keep_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, trellis, tlut, counts, ctx.key, gather, ctx.top_k = inputs
    ctx.save_for_backward(trellis, tlut, counts, gather)
    ctx.tokens = x.shape[0]


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    trellis, tlut, counts, gather = ctx.saved_tensors
    _, tokens = _sources(ctx, grad.shape[0], counts, gather)
    return sum_by(_transposed(grad, trellis, tlut, counts, ctx.key), tokens, ctx.tokens), *(None,) * 6


_matmul = OPS.define(
    "grouped_trellis_matmul",
    f"(Tensor x, Tensor trellis, Tensor? tlut, {_ROUTING}) -> Tensor",
    _new_output,
    _matmul_backward,
    _keep_operands,
    run=_run_matmul,
)


def _keep_layer(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, trellis, tlut, SU, SV, _, counts, ctx.key, gather, ctx.top_k = inputs
    ctx.save_for_backward(x if SU.requires_grad or SV.requires_grad else None, trellis, tlut, SU, SV, counts, gather)
    ctx.tokens = x.shape[0]


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, trellis, tlut, SU, SV, counts, gather), spec = ctx.saved_tensors, spec_of(ctx.key)
    needs_x, _, _, needs_SU, needs_SV, needs_bias = ctx.needs_input_grad[:6]
    (experts, tokens), count = _sources(ctx, grad.shape[0], counts, gather), counts.shape[0]
    # float16 has too little range for the gradients in between, which SV makes small.
    product_dtype = torch.float32 if grad.dtype == torch.float16 else grad.dtype
    grad = grad.to(torch.promote_types(grad.dtype, torch.float32))
    grad_x = grad_SU = grad_SV = None
    if needs_x or needs_SU:
        w = sharded_hadamard(grad * _pick(SV, experts), spec.out_shards, transpose=True)
        back = _transposed(w.to(product_dtype), trellis, tlut, counts, ctx.key)
        z = sharded_hadamard(back.to(grad.dtype), spec.in_shards)
        grad_x = sum_by(z * _pick(SU, experts), tokens, ctx.tokens) if needs_x else None
        grad_SU = sum_by(z * _pick(x, tokens), experts, count) if needs_SU else None
    if needs_SV:  # recomputed, since SV may hold zeros and so cannot be divided out of the output
        ones = torch.ones_like(SV)
        unscaled = _linear(x.to(product_dtype), trellis, tlut, SU, ones, None, counts, ctx.key, gather, ctx.top_k)
        grad_SV = sum_by(grad * unscaled, experts, count)
    return grad_x, None, None, grad_SU, grad_SV, sum_by(grad, experts, count) if needs_bias else None, *(None,) * 4


_linear = OPS.define(
    "grouped_trellis_linear",
    f"(Tensor x, Tensor trellis, Tensor? tlut, Tensor SU, Tensor SV, Tensor? bias, {_ROUTING}) -> Tensor",
    _new_output,
    _linear_backward,
    _keep_layer,
    run=_run_linear,
)


def _run_gated(kernels: ModuleType, x: Tensor, kind: str, alpha: float, limit: float, *arguments: Any) -> Tensor:
    *stored, counts, key, gather, top_k = arguments
    steps, layers = Steps(kind, alpha=alpha, limit=limit), [TrellisLayer._make((*stored, spec_of(key)))]
    has_rows = len(x) and (gather is None or len(gather))
    if kernels is not reference and x.is_cuda and has_rows and bytesum.covers(x, layers):
        return bytesum.run(x, layers, steps, bytesum.Routing(counts, gather, top_k))[0]
    return _run_linear(kernels, steps.apply(x)[0].to(x.dtype), *arguments)


_gated = OPS.define(
    "gated_grouped_trellis_linear",
    "(Tensor x, str kind, float alpha, float limit, Tensor trellis, Tensor? tlut, Tensor SU, Tensor SV, Tensor? bias, "
    f"{_ROUTING}) -> Tensor",
    _new_output,
    run=_run_gated,
)


def _checked_gate(gate: tuple[str, float, float]) -> tuple[str, float, float]:
    if not isinstance(gate, tuple) or len(gate) != 3:
        raise TypeError(f"gate must be a tuple of a kind, alpha and a limit, got {gate!r}")
    check_choice("the kind of gate", gate[0], GATES[1:])
    if not (-math.inf < gate[1] < math.inf and gate[2] > 0):
        raise ValueError(f"gate must have a finite alpha and a positive limit, got {gate[1]} and {gate[2]}")
    return gate[0], float(gate[1]), float(gate[2])


def grouped_trellis_matmul(
    x: Tensor,
    trellis: Tensor,
    tlut: Tensor | None,
    counts: Tensor,
    spec: MatrixSpec,
    *,
    gather: Tensor | None = None,
    top_k: int = 1,
) -> Tensor:
    """For rows sorted by expert, row i is `trellis_matmul` of `x[gather[i] // top_k]` with its expert's matrix.

    Differentiable in x, but not in `tlut`. The CPU refuses counts and indices that are out of range. A GPU does not
    wait to look: it cuts the counts to the rows there are, and gives NaN for a row whose index is outside x.

    Args:
        x: [tokens, in_features]. The result [rows, out_features] has its dtype.
        trellis: [experts, *spec.trellis_shape].
        tlut: The one table of all the experts, or None for a computed code.
        counts: [experts], how many rows each has. Rows past their sum come out as zeros, whatever `gather` holds.
        gather: [rows], flat gate ids (token * top_k + slot). Without it, the rows are those of x.
    """
    _check_operands(x, trellis, tlut, counts, spec, gather, top_k)
    return _matmul(x, trellis, tlut, counts, spec.key, gather, top_k)


def grouped_trellis_linear(
    x: Tensor,
    trellis: Tensor,
    tlut: Tensor | None,
    SU: Tensor,
    SV: Tensor,
    bias: Tensor | None,
    counts: Tensor,
    spec: MatrixSpec,
    *,
    gather: Tensor | None = None,
    top_k: int = 1,
    gate: tuple[str, float, float] | None = None,
) -> Tensor:
    """For rows sorted by expert, row i is `trellis_linear` of `x[gather[i] // top_k]` with its expert's tensors.

    SU is [experts, in_features]; SV and bias are [experts, out_features]. Differentiable in these and in x.
    The other arguments are those of `grouped_trellis_matmul`.

    Args:
        gate: (kind, alpha, limit). x is then twice as wide, and the experts read `g * sigmoid(alpha * g) * up`, with g
            at most `limit` and up within ±limit. In "swiglu" g is the first half of x. In "gpt-oss" it is the even
            features, and up has 1 added. With no gradient, a byte-sum code's GPU kernels do this on their way.
    """
    _check_operands(x, trellis, tlut, counts, spec, gather, top_k, gate is not None)
    if not spec.mixes_rows:
        raise ValueError(f"spec of stacked experts must have a transform on its outputs, got blocks={spec.blocks}")
    check_float("SU", SU, (len(trellis), spec.in_features))
    check_float("SV", SV, (len(trellis), spec.out_features))
    if bias is not None:
        check_float("bias", bias, (len(trellis), spec.out_features))
    check_same_device("x", x, SU=SU, SV=SV, bias=bias)
    if gate is not None:
        kind, alpha, limit = _checked_gate(gate)
        trains = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, tlut, SU, SV, bias))
        if not (trains or spec.transforms_padding):
            return _gated(x, kind, alpha, limit, trellis, tlut, SU, SV, bias, counts, spec.key, gather, top_k)
        x = Steps(kind, alpha=alpha, limit=limit).apply(x)[0].to(x.dtype)
    if spec.transforms_padding:
        x, SU, SV, bias = pad_layer(x, SU, SV, bias, spec)
        y = _linear(x, trellis, tlut, SU, SV, bias, counts, spec.padded().key, gather, top_k)
        return y[:, : spec.out_features].contiguous()
    return _linear(x, trellis, tlut, SU, SV, bias, counts, spec.key, gather, top_k)
