"""The product and the whole layer for stacked experts, on rows sorted by expert."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ._checks import check_float, check_int, check_same_device, check_shape, check_tensor
from ._dispatch import forms_for, operation
from .spec import MatrixSpec, spec_of

MOST_ROWS = 2**30  # kernels count rows in 32 bits, and add two such counts
_ROUTING = "Tensor counts, str spec, Tensor? gather, int top_k"


def _check_operands(
    x: Tensor, trellis: Tensor, tlut: Tensor | None, counts: Tensor, spec: MatrixSpec, gather: Tensor | None, top_k: int
) -> None:
    check_float("x", x)
    if x.dim() != 2 or x.shape[1] != spec.in_features:
        raise ValueError(f"x must have shape [tokens, in_features={spec.in_features}], got {list(x.shape)}")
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


@operation("grouped_trellis_matmul", f"(Tensor x, Tensor trellis, Tensor? tlut, {_ROUTING}) -> Tensor")
def _matmul(forms: ModuleType, x: Tensor, *arguments: Any) -> Tensor:
    *stored, counts, spec, gather, top_k = arguments
    _check_routing(x, counts, gather, top_k)
    return forms_for(forms, x.dtype).grouped_trellis_matmul(x, *stored, counts, spec_of(spec), gather, top_k)


@operation(
    "grouped_trellis_linear",
    f"(Tensor x, Tensor trellis, Tensor? tlut, Tensor SU, Tensor SV, Tensor? bias, {_ROUTING}) -> Tensor",
)
def _linear(forms: ModuleType, x: Tensor, *arguments: Any) -> Tensor:
    *stored, counts, key, gather, top_k = arguments
    _check_routing(x, counts, gather, top_k)
    spec = spec_of(key)
    forms = forms_for(forms, x.dtype, spec.in_features // spec.in_shards, spec.out_features // spec.out_shards)
    return forms.grouped_trellis_linear(x, *stored, counts, spec, gather, top_k)


_matmul.register_fake(_new_output)
_linear.register_fake(_new_output)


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

    Differentiable in x. The CPU refuses counts and indices that are out of range. A GPU does not wait to look: it
    cuts the counts to the rows there are, and gives NaN for a row whose index is outside x.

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
) -> Tensor:
    """For rows sorted by expert, row i is `trellis_linear` of `x[gather[i] // top_k]` with its expert's tensors.

    SU is [experts, in_features]; SV and bias are [experts, out_features]. Differentiable in these and in x.
    The other arguments are those of `grouped_trellis_matmul`.
    """
    _check_operands(x, trellis, tlut, counts, spec, gather, top_k)
    check_float("SU", SU, (len(trellis), spec.in_features))
    check_float("SV", SV, (len(trellis), spec.out_features))
    if bias is not None:
        check_float("bias", bias, (len(trellis), spec.out_features))
    check_same_device("x", x, SU=SU, SV=SV, bias=bias)
    return _linear(x, trellis, tlut, SU, SV, bias, counts, spec.key, gather, top_k)
