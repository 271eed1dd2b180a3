"""The operations on a GPU: picks among the kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime import cards, nvrtc
from .._runtime.nvrtc import aligned
from ..spec import MatrixSpec, TrellisLayer
from .cuda import bytesum
from .cuda import factored as cuda_layers
from .cuda import matmul as cuda_matmul
from .cuda import transform as cuda_transform
from .cuda import viterbi as cuda_viterbi
from .grouped import grouped_transposed_matmul, grouped_trellis_linear, grouped_trellis_matmul
from .triton import matmul as triton_matmul
from .triton import transform as triton_transform
from .triton import viterbi as triton_viterbi

PORTABLE_BATCH = 16  # as `cuda_matmul.MOST_ROWS`, for Triton, whose passes take 16 rows

transforms = triton_transform.covers


def viterbi(x: Tensor, values: Tensor, K: int, overlap: Tensor | None) -> Tensor:
    count, V = values.shape
    states = x.new_empty(len(x), x.shape[1] // V, dtype=torch.int32)
    arguments = x, values.contiguous(), count.bit_length() - 1, K * V, overlap, states
    if not (nvrtc.usable(x.device) and cuda_viterbi.viterbi(*arguments)):
        triton_viterbi.viterbi(*arguments)
    return states


def _transform(x: Tensor, out: Tensor, transpose: bool, shards: int, scales: Any, bias: Any, row_scale: Any) -> Tensor:
    """With scales, the transposed transform is a layer's first step, and the other its last."""
    if cuda_transform.covers(x, shards, scales, bias):  # at these sizes the matrix is symmetric
        cuda_transform.transform(x, out, scales, bias, row_scale, transpose and scales is not None)
    else:
        triton_transform.transform(x, out, transpose, shards, scales, bias, row_scale)
    return out


def hadamard(x: Tensor, transpose: bool) -> Tensor:
    return _transform(x, x.new_empty(x.shape), transpose, 1, None, None, None)


def _dense(trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec, dtype: torch.dtype) -> Tensor:
    if tlut is not None and dtype.itemsize == 2 and cuda_matmul.covers(spec, tlut):
        return cuda_matmul.decode(trellis, tlut, spec, dtype)[: spec.out_features, : spec.in_features]
    if spec.is_tuned_bytesum and dtype.itemsize == 2 and nvrtc.usable(trellis.device):
        return bytesum.decode(trellis, spec, dtype)[: spec.out_features, : spec.in_features]
    return triton_matmul.decode(trellis, tlut, spec, dtype)


def decode_matrix(trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec, dtype: torch.dtype) -> Tensor:
    return _dense(trellis, tlut, spec, dtype).contiguous()


def _product(x: Tensor, trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec, in_layer: bool) -> Tensor:
    """x Dᵀ. Inside a layer x comes straight from the transform with the padded width, and float32 sums are kept."""
    dtype = torch.float32 if in_layer else x.dtype
    if tlut is not None and x.itemsize == 2 and len(x) <= cuda_matmul.MOST_ROWS and cuda_matmul.covers(spec, tlut):
        missing = spec.padded_shape[1] - x.shape[1]
        x = aligned(F.pad(x, (0, missing)) if missing else x)
        return cuda_matmul.matmul(x[None], [(aligned(trellis), aligned(tlut), spec)], dtype, settled=in_layer)
    if len(x) <= PORTABLE_BATCH:
        return triton_matmul.matmul(x[:, : spec.in_features], trellis, tlut, spec, dtype)
    return x[:, : spec.in_features] @ _dense(trellis, tlut, spec, x.dtype).T


def trellis_matmul(x: Tensor, trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec) -> Tensor:
    return _product(x, trellis, tlut, spec, in_layer=False)


def trellis_linear(
    x: Tensor, trellis: Tensor, tlut: Tensor | None, SU: Tensor, SV: Tensor, bias: Tensor | None, spec: MatrixSpec
) -> Tensor:
    if bytesum.covers(x, layers := [TrellisLayer(trellis, tlut, SU, SV, bias, spec)]):
        return bytesum.run(x, layers)[0]
    if cuda_layers.covers(x, layers):
        return cuda_layers.run(x, layers)[0]
    # Any copy must come before the first transform: the matmul reads the weights without waiting.
    trellis, tlut = aligned(trellis), None if tlut is None else aligned(tlut)
    # Both 16-bit types meet the weights in float16, each row at its own scale: bfloat16 would cost three bits.
    width, dtype = spec.padded_shape[1], torch.float16 if x.itemsize == 2 else torch.float32
    rotated = (x.new_empty if width == spec.in_features else x.new_zeros)(len(x), width, dtype=dtype)
    scale, y = x.new_empty(len(x), dtype=torch.float32), x.new_empty(len(x), spec.out_features)
    product = _product(
        _transform(x, rotated, True, spec.in_shards, SU, None, scale), trellis, tlut, spec, in_layer=True
    )
    return _transform(product, y, False, spec.out_shards, SV, bias, scale)
