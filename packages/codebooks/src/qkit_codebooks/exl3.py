"""EXL3's matrices as ours, and back. Each tile's ring keeps its bits, and only the order of their words changes."""

import torch
from torch import Tensor

from ._checks import check_tensor
from ._runtime.checks import check_choice
from .code import EXL3_MODES, HALF_WIDTHS, Code
from .reference.packing import load_rings, store_rings
from .spec import MatrixSpec

_BLOCK, _TILE = 128, 16


def exl3_spec(codebook: str, bits: float, out_features: int, in_features: int) -> MatrixSpec:
    """The spec of a layer in one of EXL3's codebooks: "3inst", "mcg" or "mul1"."""
    check_choice("codebook", codebook, EXL3_MODES)
    check_choice(f"bits of codebook {codebook!r}", bits, (*range(1, 9), *HALF_WIDTHS * (codebook == "mul1")))
    code = Code(16, bits if bits in HALF_WIDTHS else int(bits), 1, codebook, 0)  # type: ignore[arg-type]
    return MatrixSpec(code, out_features, in_features, "blocks", blocks=(_BLOCK, _BLOCK))


def _stored_shape(spec: MatrixSpec) -> tuple[int, int, int]:
    if spec != exl3_spec(spec.code.decode_mode, spec.code.K, *spec.shape):
        raise ValueError(f"spec must be one that exl3_spec makes, got {spec}")
    return spec.padded_shape[1] // _TILE, spec.padded_shape[0] // _TILE, spec.trellis_shape[1]


def _swapped(words: Tensor) -> Tensor:
    """EXL3 reads its rings in words of 32 bits, whose upper half comes second in memory."""
    return words.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)


def from_exl3(trellis: Tensor, spec: MatrixSpec) -> Tensor:
    """Our `trellis` from EXL3's, which is int16 [inputs / 16, outputs / 16, 16 * bits]."""
    shape = _stored_shape(spec)
    if check_tensor("trellis", trellis).dtype != torch.int16 or trellis.shape != shape:
        raise ValueError(f"trellis must be int16 {list(shape)}, got {trellis.dtype} {list(trellis.shape)}")
    return store_rings(_swapped(trellis.transpose(0, 1)), spec)


def to_exl3(trellis: Tensor, spec: MatrixSpec) -> Tensor:
    """The inverse of `from_exl3`."""
    across, down, words = _stored_shape(spec)
    spec.check(trellis, None)
    return _swapped(load_rings(trellis, spec)).view(down, across, words).transpose(0, 1).contiguous()
