"""MXFP4: on a GPU through qkit-layouts, and on a CPU through qkit-blockwise, as a 16-entry table with block scales."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from qkit_blockwise import QuantState, cpu_product, grouped_matmul_4bit, matmul_4bit
from qkit_layouts import MXFP4Weight, dequantize_mx, grouped_mxfp4_matmul, mxfp4_matmul, quantize_mx
from torch import Tensor

from .base import Axis, Cut, QuantizedWeight, Split, WeightFormat, check_sizes, part_shape, taller
from .grouped import Gate, Rows

_BLOCK = 32
_GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device="cpu")
_ELEMENTS = torch.cat([_GRID, -_GRID])
_SCALES = torch.arange(256, device="cpu").to(torch.uint8).view(torch.float8_e8m0fnu).float()
_NESTED_BLOCK = 256


def _is_swizzled(tensors: Mapping[str, Tensor]) -> bool:
    return tensors["weight"].dim() == tensors["scales"].dim()


@dataclass(frozen=True)
class MXFP4Format(WeightFormat):
    """Tensors: `weight` [out, blocks, 16] and `scales` [out, blocks], as in gpt-oss. A GPU holds both swizzled."""

    out_features: int
    in_features: int
    name, calibrates, stacks = "mxfp4", False, True
    reserved: ClassVar = {"scales": 255}
    native_rows = 96

    def __post_init__(self) -> None:
        check_sizes(out_features=self.out_features, in_features=self.in_features)

    @property
    def _blocks(self) -> int:
        return -(-self.in_features // _BLOCK)

    def _padded(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"x must have shape [..., in_features={self.in_features}], got {list(x.shape)}")
        return F.pad(x, (0, -self.in_features % _BLOCK)) if self.in_features % _BLOCK else x

    def quantize(self, weight: Tensor, hessian: Tensor | None, seed: int = 0) -> QuantizedWeight:
        data, scales = quantize_mx(self._padded(weight).contiguous(), scale_mode="mse")
        return self.rounded({"weight": data.unflatten(-1, (-1, _BLOCK // 2)), "scales": scales}, weight)

    def quantize_stack(self, weights: Tensor, hessians: Sequence[Tensor | None], seed: int = 0) -> QuantizedWeight:
        return self.quantize(weights, None)

    def stored(self) -> dict[str, Tensor]:
        return {key: tensor[0] for key, tensor in self.stored_stack(1).items()}

    def stored_stack(self, experts: int) -> dict[str, Tensor]:
        scales = torch.empty(experts, self.out_features, self._blocks, dtype=torch.uint8, device="meta")
        return {"weight": scales.new_empty(*scales.shape, _BLOCK // 2), "scales": scales}

    def _swizzled(self, tensors: Mapping[str, Tensor]) -> MXFP4Weight:
        if _is_swizzled(tensors):
            return MXFP4Weight(tensors["weight"], tensors["scales"], self.out_features, _BLOCK * self._blocks)
        return MXFP4Weight.pack(tensors["weight"], tensors["scales"])

    def arranged(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        if not tensors["weight"].is_cuda:
            return self.as_stored(tensors)
        weight = self._swizzled(tensors)
        return {"weight": weight.data, "scales": weight.scales}

    def as_stored(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        if not _is_swizzled(tensors):
            return tensors
        data, scales = self._swizzled(tensors).unpack()
        return {"weight": data.unflatten(-1, (-1, _BLOCK // 2)), "scales": scales}

    def _blockwise(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, QuantState]:
        """The scale bytes serve as nested codes, so that nothing is converted."""
        tensors = self.as_stored(tensors)
        scales, shape = tensors["scales"].reshape(-1), (*tensors["scales"].shape[:-1], _BLOCK * self._blocks)
        ones = _GRID.new_ones(-(-len(scales) // _NESTED_BLOCK))
        inner = QuantState(ones, None, _SCALES, _NESTED_BLOCK, None, torch.float32)
        return tensors["weight"].reshape(-1, 1), QuantState(
            scales, shape, _ELEMENTS, _BLOCK, None, None, _GRID[0], inner
        )

    def matmul(self, x: Tensor, tensors: Mapping[str, Tensor], bias: Tensor | None) -> Tensor:
        if x.is_cpu:
            return matmul_4bit(self._padded(x), *self._blockwise(tensors), bias=bias, low_nibble_first=True)
        return mxfp4_matmul(self._padded(x), self._swizzled(tensors), bias)

    def grouped_matmul(
        self, x: Tensor, tensors: Mapping[str, Tensor], bias: Tensor | None, rows: Rows, **fused: Any
    ) -> Tensor:
        x, options = self._padded(x), {"gather": rows.gather, "top_k": rows.top_k, "bias": bias, **fused}
        if x.is_cpu:
            return grouped_matmul_4bit(x, *self._blockwise(tensors), rows.counts, low_nibble_first=True, **options)
        return grouped_mxfp4_matmul(x, self._swizzled(tensors), rows.counts, **options)

    def gated_matmul(
        self, x: Tensor, tensors: Mapping[str, Tensor], bias: Tensor | None, rows: Rows, gate: Gate
    ) -> Tensor:
        if x.is_cpu:
            return gate(self.grouped_matmul(x, tensors, bias, rows))
        return self.grouped_matmul(x, tensors, bias, rows, activation=gate.kind, alpha=gate.alpha, limit=gate.limit)

    def cpu_product(self, tensors: Mapping[str, Tensor], bias: Tensor | None) -> Any:
        return (
            None if self.in_features % _BLOCK else cpu_product(*self._blockwise(tensors), bias, low_nibble_first=True)
        )

    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        tensors = self.as_stored(tensors)
        values = dequantize_mx(tensors["weight"].flatten(-2), tensors["scales"], dtype=torch.float32)
        return values[..., : self.in_features]

    def joined(self, others: Sequence[WeightFormat]) -> tuple[WeightFormat, Sequence[str]] | None:
        return taller(self, others, 32, "weight", "scales")  # swizzled scales come in tiles of 32 rows

    def split(self, axis: Axis, parts: int) -> Split:
        part = type(self)(*part_shape(self.shape, axis, parts, (1, _BLOCK)))
        return Split(self, part, dict.fromkeys(("weight", "scales"), Cut(1 if axis == "inputs" else 0)))
