"""The decoded matrix, and the layer built on it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..padding import pad_layer
from ..spec import MatrixSpec, TrellisLayer
from ..steps import Steps
from .packing import from_tiles, unpack_matrix
from .states import decode
from .transform import hadamard


def decode_matrix(trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec) -> Tensor:
    """D [out_features, in_features], in the dtype that `decode` gives."""
    tiles = decode(unpack_matrix(trellis, spec), tlut, spec.code).flatten(2)
    return from_tiles(tiles, spec)[: spec.out_features, : spec.in_features]


def trellis_matmul(x: Tensor, trellis: Tensor, tlut: Tensor | None, spec: MatrixSpec) -> Tensor:
    """x Dᵀ, computed in float32 or better and returned in the dtype of x."""
    wide = torch.promote_types(x.dtype, torch.float32)
    return (x.to(wide) @ decode_matrix(trellis, tlut, spec).to(wide).T).to(x.dtype)


def trellis_linear(
    x: Tensor, trellis: Tensor, tlut: Tensor | None, SU: Tensor, SV: Tensor, bias: Tensor | None, spec: MatrixSpec
) -> Tensor:
    """SV ⊙ (G_out D G_inᵀ (SU ⊙ x)) + bias, computed in float32 or better and returned in the dtype of x."""
    if spec.transforms_padding:
        x, SU, SV, bias = pad_layer(x, SU, SV, bias, spec)
        return trellis_linear(x, trellis, tlut, SU, SV, bias, spec.padded())[..., : spec.out_features]
    y = x.to(torch.promote_types(x.dtype, torch.float32)) * SU
    y = hadamard(y.unflatten(-1, (spec.in_shards, -1)), transpose=True).flatten(-2)
    y = trellis_matmul(y, trellis, tlut, spec)
    y = hadamard(y.unflatten(-1, (spec.out_shards, -1))).flatten(-2) * SV
    return (y if bias is None else y + bias).to(x.dtype)


def fused_trellis_linear(
    x: Tensor,
    layers: Sequence[TrellisLayer],
    *,
    gated: bool = False,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    norm: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """Computed in float32 or better, and returned in the dtype of x."""
    z, total = Steps.of(gated, residual, alpha, norm, eps).apply(x)
    return torch.cat([trellis_linear(z, *layer) for layer in layers], -1).to(x.dtype), total
