"""The operations on the CPU, through the C++ beside this file. Arithmetic is in float32, or in integers."""

import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime._compat import private
from .._runtime.native import Product, call
from ..bytesum import EXL3_HASHES
from ..factors import LARGEST_DENSE, factor, factor_order
from ..reference.grouped import each_expert
from ..spec import LAYOUTS, MatrixSpec

FUSED_BATCH, BYTESUM_BATCH = 8, 64  # beyond these, for float32, decoding a panel for the library's matmul is faster
PANEL_WEIGHTS = 1 << 19  # 2 MB, so that a panel is still in cache when it is multiplied


def _floats(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.float().contiguous()


def viterbi(x: Tensor, values: Tensor, K: int, overlap: Tensor | None) -> Tensor:
    (count, V), rows = values.shape, len(x)
    shape = x.shape[1] // V, count.bit_length() - 1, K * V, V, min(torch.get_num_threads(), rows)
    scratch = x.new_empty(call("qkit_viterbi_scratch", *shape))
    states = x.new_empty(rows, shape[0], dtype=torch.int32)
    call("qkit_viterbi", _floats(values), x, overlap, states, scratch, rows, *shape)
    return states


def _transform(x: Tensor, out: Tensor, transpose: bool, shards: int, *pre_post_bias: Tensor | None) -> Tensor:
    rows, n = len(x), x.shape[1] // shards
    order, workers = factor_order(n), max(min(torch.get_num_threads(), x.numel() >> 14), 1)
    tensors = (
        *map(_floats, (x, *pre_post_bias)),
        factor(order, transpose, torch.float32),
        out,
        out.new_empty(workers, n),
    )
    call("qkit_transform", *tensors, rows, shards, n, order, out.stride(0), workers)
    return out


def transforms(n: int) -> bool:
    """Whether the transform's kernel covers this size."""
    return factor_order(n) <= LARGEST_DENSE


def hadamard(x: Tensor, transpose: bool) -> Tensor:
    return _transform(x, x.new_empty(x.shape, dtype=torch.float32), transpose, 1, None, None, None).to(x.dtype)


@functools.cache
def _fields(spec: MatrixSpec) -> Tensor:
    """`Spec` of matrix.h."""
    code, groups = spec.code, [size // side for size, side in zip(spec.padded_shape, spec.group, strict=True)]
    hashes = [*EXL3_HASHES.get(code.decode_mode, code.multipliers), 0][:2]
    frame = [*itertools.chain(*code.frame or [[1] * 4]), *[0] * 8][:8]
    numbers = [
        code.L,
        int(code.K),
        int(2 * code.K),
        code.V,
        code.mode_index,
        code.tlut_bits,
        *hashes,
        *frame,
        LAYOUTS.index(spec.layout),
    ]
    return torch.tensor([*numbers, spec.td_x, spec.td_y, *groups], device="cpu")


def _decode(spec: MatrixSpec, trellis: Tensor, tlut: Tensor | None, out: Tensor, first: int, rows: int) -> None:
    """Writes that many rows of the padded matrix."""
    name, side = "qkit_bytesum_decode" if spec.is_tuned_bytesum else "qkit_decode", spec.group[0]
    call(name, _fields(spec), trellis, tlut, out, first // side, rows // side)


def decode_matrix(trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec, dtype: torch.dtype) -> Tensor:
    out = trellis.new_empty(spec.padded_shape, dtype=torch.float32)
    _decode(spec, trellis.contiguous(), _floats(tlut), out, 0, len(out))
    return out[: spec.out_features, : spec.in_features].to(dtype).contiguous()


def decode_rows(ids: Tensor, trellis: Tensor, spec: MatrixSpec, out: Tensor) -> Tensor:
    call("qkit_bytesum_rows", _fields(spec), trellis.contiguous(), ids.long().contiguous(), len(ids), out)
    return out


def _product(x: Tensor, trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec) -> Tensor:
    """x Dᵀ for contiguous float32 x of the padded width."""
    matrix, y = (trellis.contiguous(), _floats(tlut)), x.new_empty(len(x), spec.out_features)
    if spec.layout == "kernel" and len(x) <= FUSED_BATCH:
        call("qkit_matmul", _fields(spec), *matrix, x, y, *y.shape)
        return y
    (height, width), side = spec.padded_shape, spec.group[0]
    step = min(max(max(PANEL_WEIGHTS // width, len(x)) // side, 1) * side, height)
    panel = x.new_empty(step, width)
    for first in range(0, height, step):
        _decode(spec, *matrix, panel, first, min(step, height - first))
        torch.mm(x, panel[: spec.out_features - first].T, out=y[:, first : first + step])
    return y


def sums_bytes(spec: MatrixSpec) -> bool:
    return spec.is_tuned_bytesum and spec.code.decode_mode in ("bytesum", "mul1")


@functools.cache
def has_vnni() -> bool:
    return bool(private("cpu._is_vnni_supported")())


def bytesum_product(
    trellis: Tensor, SU: Any, SV: Any, bias: Tensor | None, spec: MatrixSpec, planes: int, in_bytes: bool = False
) -> Product:
    """`Layer` of layer.cpp."""
    tensors = _fields(spec), trellis.contiguous(), *map(_floats, (SU, SV, bias))
    return Product("qkit_bytesum_product", *spec.shape, *tensors, *spec.blocks, int(has_vnni()), planes, int(in_bytes))


def _in_integers(x: Tensor, trellis: Tensor, SU: Any, SV: Any, bias: Tensor | None, spec: MatrixSpec) -> Tensor | None:
    """None where floats are faster. float32 takes two integers, so that the result is as good as in float32."""
    if not sums_bytes(spec) or (x.dtype == torch.float32 and len(x) > BYTESUM_BATCH):
        return None
    product = bytesum_product(trellis, SU, SV, bias, spec, x.itemsize // 2)
    rows, y = (
        x.new_empty(len(x), product.row_bytes, dtype=torch.uint8),
        x.new_empty(len(x), spec.out_features, dtype=torch.float32),
    )
    call("qkit_bytesum_linear", product.address, _floats(x), len(x), rows, y)
    return y.to(x.dtype)


def trellis_matmul(x: Tensor, trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec) -> Tensor:
    if (y := _in_integers(x, trellis, None, None, None, spec)) is not None:
        return y
    padded = F.pad(x.float(), (0, spec.padded_shape[1] - spec.in_features)).contiguous()
    return _product(padded, trellis, tlut, spec).to(x.dtype)


def trellis_linear(
    x: Tensor, trellis: Tensor, tlut: Tensor | None, SU: Tensor, SV: Tensor, bias: Tensor | None, spec: MatrixSpec
) -> Tensor:
    if (y := _in_integers(x, trellis, SU, SV, bias, spec)) is not None:
        return y
    rotated = x.new_zeros(len(x), spec.padded_shape[1], dtype=torch.float32)
    y = _product(_transform(x, rotated, True, spec.in_shards, SU, None, None), trellis, tlut, spec)
    return _transform(y, y, False, spec.out_shards, None, SV, bias).to(x.dtype)


def grouped_trellis_matmul(
    x: Tensor, trellis: Tensor, tlut: Tensor | None, counts: Tensor, spec: MatrixSpec, gather: Tensor | None, top_k: int
) -> Tensor:
    table = _floats(tlut)

    def run(rows: Tensor, e: int) -> Tensor:
        return trellis_matmul(rows, trellis[e], table, spec)

    return each_expert(run, x, counts, gather, top_k, spec.out_features)


def grouped_transposed_matmul(
    y: Tensor, trellis: Tensor, tlut: Tensor | None, counts: Tensor, spec: MatrixSpec
) -> Tensor:
    def run(rows: Tensor, e: int) -> Tensor:
        return (rows.float() @ decode_matrix(trellis[e], tlut, spec, torch.float32)).to(y.dtype)

    return each_expert(run, y, counts, None, 1, spec.in_features)


def grouped_trellis_linear(
    x: Tensor,
    trellis: Tensor,
    tlut: Tensor | None,
    SU: Tensor,
    SV: Tensor,
    bias: Tensor | None,
    counts: Tensor,
    spec: MatrixSpec,
    gather: Tensor | None,
    top_k: int,
) -> Tensor:
    table = _floats(tlut)

    def run(rows: Tensor, e: int) -> Tensor:
        return trellis_linear(rows, trellis[e], table, SU[e], SV[e], None if bias is None else bias[e], spec)

    return each_expert(run, x, counts, gather, top_k, spec.out_features)
