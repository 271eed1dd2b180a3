"""Trellis codes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from qkit_codebooks import Code, Codebook, MatrixSpec, quantize_matrix, rotated_matrix, trellis_linear
from torch import Tensor

from .base import QuantizedWeight, WeightFormat

# Bits per weight -> (L by effort, V, decode mode), each with a table of 2^9 rows. From 5 bits on, the 2048 points that
# such a table gives a pair of weights are too few, so each weight takes a step of its own.
_L = {"fast": 12, "best": 16}
CODES = {bits: (_L, 2 if bits <= 4 else 1, "lattice") for bits in range(1, 9)}
_TABLE_BITS = 9
# A short trellis forgets its past quickly: a first pass of 64 weights costs it under 0.5% in error.
_SHORT_L, _SHORT_SEAM = 12, 64


@dataclass(frozen=True)
class TrellisFormat(WeightFormat):
    """Tensors: `weight` (QTIP's `trellis`), `SU`, `SV` and, unless the code is computed, `tlut`."""

    spec: MatrixSpec
    name = "trellis"

    @property
    def shape(self) -> tuple[int, int]:
        return self.spec.shape

    @classmethod
    def plan(cls, shape: tuple[int, int], bits: float, effort: str) -> Self:
        if bits not in CODES:
            raise ValueError(f"bits must be a whole number from 1 to 8, got {bits:g}")
        lengths, V, mode = CODES[int(bits)]
        if effort not in lengths:
            raise ValueError(f"effort must be one of {', '.join(lengths)}, got {effort!r}")
        return cls(MatrixSpec(Code(lengths[effort], int(bits), V, mode, _TABLE_BITS), *shape))

    def quantize(self, weight: Tensor, hessian: Tensor | None, seed: int = 0) -> QuantizedWeight:
        spec, code = self.spec, self.spec.code
        result = quantize_matrix(
            weight,
            hessian,
            Codebook(code.L, code.K, code.V, code.decode_mode, code.tlut_bits, multipliers=code.multipliers),
            layout=spec.layout,
            td_x=spec.td_x,
            td_y=spec.td_y,
            rcp=spec.rcp,
            tp_rank=spec.tp_rank,
            seam=_SHORT_SEAM if code.L <= _SHORT_L else None,
            seed=seed,
        )
        tensors = {"weight": result.trellis, "SU": result.SU, "SV": result.SV}
        if result.tlut is not None:
            tensors["tlut"] = result.tlut
        return QuantizedWeight(type(self)(result.spec), tensors, result.proxy_error, result.note)

    def stored(self) -> dict[str, Tensor]:
        spec = self.spec
        tensors = {
            "weight": torch.empty(spec.trellis_shape, dtype=torch.int16, device="meta"),
            "SU": torch.empty(spec.in_features, dtype=torch.float32, device="meta"),
            "SV": torch.empty(spec.out_features, dtype=torch.float32, device="meta"),
        }
        if spec.code.has_table:
            tensors["tlut"] = torch.empty(1 << spec.code.tlut_bits, spec.code.V, dtype=torch.float16, device="meta")
        return tensors

    def constants(self) -> dict[str, Tensor]:
        spec, code = self.spec, self.spec.code
        numbers = [code.L, code.K, code.V, code.mode_index, code.tlut_bits, *code.multipliers]
        numbers += [int(spec.layout == "kernel"), spec.td_x, spec.td_y]
        settings = {"code": numbers, "rcp": spec.rcp, "tp_rank": spec.tp_rank}
        return {name: torch.tensor(value, dtype=torch.int64, device="cpu") for name, value in settings.items()}

    def matmul(self, x: Tensor, tensors: Mapping[str, Tensor], bias: Tensor | None) -> Tensor:
        return trellis_linear(x, tensors["weight"], tensors.get("tlut"), tensors["SU"], tensors["SV"], bias, self.spec)

    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        rotated = rotated_matrix(tensors["weight"], tensors.get("tlut"), self.spec)
        return (tensors["SV"][:, None] * rotated * tensors["SU"]).float()

    def to_dict(self) -> dict[str, Any]:
        return self.spec.to_dict()

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        return cls(MatrixSpec.from_dict(data))
