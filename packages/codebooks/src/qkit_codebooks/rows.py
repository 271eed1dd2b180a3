"""Single rows of a packed matrix, as an embedding's lookup needs them."""

import functools
from dataclasses import replace
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from ._checks import check_float, check_same_device, check_tensor
from ._cpu import kernels as cpu_kernels
from ._ops import OPS
from .matmul import decode_matrix
from .spec import MatrixSpec, spec_of
from .transform import sharded_hadamard

_MOST_WEIGHTS = 1 << 24  # that are decoded at a time


@functools.lru_cache(maxsize=256)
def _of_strips(key: str, count: int) -> MatrixSpec:
    spec = spec_of(key)
    return replace(spec, out_features=spec.td_x * count, in_features=spec.padded_shape[1])


def _run_rows(kernels: ModuleType, ids: Tensor, trellis: Tensor, key: str) -> Tensor:
    """A row shares its rings with the others of its strip of tiles, so the strip is decoded."""
    spec, out = spec_of(key), _new_rows(ids, trellis, key)
    # A GPU must not be waited for. As in nn.Embedding, its indexing traps such an id instead.
    if ids.is_cpu and (outside := (ids < 0) | (ids >= spec.out_features)).any():
        raise IndexError(f"ids must lie in [0, {spec.out_features}), got {ids[outside][0].item()}")
    if kernels is cpu_kernels and spec.is_tuned_bytesum:
        return cpu_kernels.decode_rows(ids, trellis, spec, out)
    strips, side = trellis.reshape(spec.padded_shape[0] // spec.td_x, -1), spec.td_x
    step = max(_MOST_WEIGHTS // (side * out.shape[1]) // 4, 1) * 4
    for start in range(0, len(ids), step):
        part = ids[start : start + step]
        wanted = F.pad(part // side, (0, -len(part) % 4))  # a matrix has a multiple of four strips
        few = _of_strips(key, len(wanted))
        words = strips.index_select(0, wanted).view(few.trellis_shape)
        # The values of a byte-sum code are exact in float16, which the tuned kernel writes.
        dense = decode_matrix(words, None, few, torch.float16)
        places = torch.arange(0, side * len(part), side, device=ids.device) + part % side
        out[start : start + step] = dense.index_select(0, places)
    return out


def _new_rows(ids: Tensor, trellis: Tensor, key: str) -> Tensor:
    return ids.new_empty(ids.shape[0], spec_of(key).padded_shape[1], dtype=torch.float32)


_rows = OPS.define("decode_rows", "(Tensor ids, Tensor trellis, str spec) -> Tensor", _new_rows, run=_run_rows)


def trellis_rows(ids: Tensor, trellis: Tensor, SU: Tensor, SV: Tensor, spec: MatrixSpec) -> Tensor:
    """The rows `ids` of a layer's weight, as float32 [..., in_features]. Differentiable in SU and SV.

    The matrix must be in a byte-sum code with no transform over its rows, which `blocks=(1, ...)` asks for.
    """
    if spec.mixes_rows or spec.code.decode_mode != "bytesum":
        found = f"{spec.code.decode_mode!r} with blocks={spec.blocks}"
        raise ValueError(f"spec must have the 'bytesum' code and blocks=(1, ...), got {found}")
    if check_tensor("ids", ids).dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ids must be int32 or int64, got {ids.dtype}")
    spec.check(trellis, None)
    check_float("SU", SU, (spec.in_features,))
    check_float("SV", SV, (spec.out_features,))
    check_same_device("ids", ids, trellis=trellis, SU=SU, SV=SV)
    rows = sharded_hadamard(_rows(flat := ids.flatten(), trellis, spec.key), spec.in_shards)[:, : spec.in_features]
    return (rows * SU.float() * SV.index_select(0, flat).float()[:, None]).reshape(*ids.shape, spec.in_features)
