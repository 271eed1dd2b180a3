"""The operations on a GPU: picks among the kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec import MatrixSpec
from . import cuda_matmul, cuda_viterbi, triton_matmul, triton_transform, triton_viterbi
from .nvrtc import aligned, usable

# Each pass over 32 rows (16 in Triton) decodes the matrix again; past these, decoding it once for cuBLAS is faster.
TUNED_BATCH, PORTABLE_BATCH = 96, 16

transforms = triton_transform.covers


def viterbi(x: Tensor, values: Tensor, K: int, overlap: Tensor | None) -> Tensor:
    count, V = values.shape
    states = x.new_empty(len(x), x.shape[1] // V, dtype=torch.int32)
    arguments = x, values.contiguous(), count.bit_length() - 1, K * V, overlap, states
    if not (usable(x.device) and cuda_viterbi.viterbi(*arguments)):
        triton_viterbi.viterbi(*arguments)
    return states


def hadamard(x: Tensor, transpose: bool) -> Tensor:
    out = x.new_empty(x.shape)
    triton_transform.transform(x.contiguous(), out, transpose)
    return out


def _dense(trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec, dtype: torch.dtype) -> Tensor:
    if tlut is not None and dtype.itemsize == 2 and cuda_matmul.covers(spec, tlut):
        return cuda_matmul.decode(trellis, tlut, spec, dtype)[: spec.out_features, : spec.in_features]
    return triton_matmul.decode(trellis, tlut, spec, dtype)


def decode_matrix(trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec, dtype: torch.dtype) -> Tensor:
    return _dense(trellis, tlut, spec, dtype).contiguous()


def _product(x: Tensor, trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec, in_layer: bool) -> Tensor:
    """x Dᵀ. Inside a layer x comes straight from the transform with the padded width, and float32 sums are kept."""
    dtype = torch.float32 if in_layer else x.dtype
    if tlut is not None and x.itemsize == 2 and len(x) <= TUNED_BATCH and cuda_matmul.covers(spec, tlut):
        missing = spec.padded_shape[1] - x.shape[1]
        x = aligned(F.pad(x, (0, missing)) if missing else x)
        return cuda_matmul.matmul(x, aligned(trellis), aligned(tlut), spec, dtype, settled=in_layer)
    if len(x) <= PORTABLE_BATCH:
        return triton_matmul.matmul(x[:, : spec.in_features], trellis, tlut, spec, dtype)
    return x[:, : spec.in_features] @ _dense(trellis, tlut, spec, x.dtype).T


def trellis_matmul(x: Tensor, trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec) -> Tensor:
    return _product(x, trellis, tlut, spec, in_layer=False)


def trellis_linear(
    x: Tensor, trellis: Tensor, tlut: Tensor | None, SU: Tensor, SV: Tensor, bias: Tensor | None, spec: MatrixSpec
) -> Tensor:
    # Any copy must come before the first transform: the matmul reads the weights without waiting.
    trellis, SU, SV = aligned(trellis), SU.contiguous(), SV.contiguous()
    tlut, bias = None if tlut is None else aligned(tlut), None if bias is None else bias.contiguous()
    # Both 16-bit types meet the weights in float16, each row at its own scale: bfloat16 would cost three bits.
    width, dtype = spec.padded_shape[1], torch.float16 if x.itemsize == 2 else torch.float32
    rotated = (x.new_empty if width == spec.in_features else x.new_zeros)(len(x), width, dtype=dtype)
    scale, y = x.new_empty(len(x), dtype=torch.float32), x.new_empty(len(x), spec.out_features)
    triton_transform.transform(x.contiguous(), rotated, True, spec.in_shards, pre=SU, row_scale=scale, normalise=True)
    product = _product(rotated, trellis, tlut, spec, in_layer=True)
    triton_transform.transform(product, y, False, spec.out_shards, post=SV, bias=bias, row_scale=scale)
    return y
