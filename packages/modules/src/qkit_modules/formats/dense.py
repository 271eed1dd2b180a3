"""Weights as they are, for experts that are not quantized. It has no name, so no checkpoint or command has it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime import cards, native
from .base import Axis, Cut, QuantizedWeight, Split, WeightFormat, part_shape, taller
from .grouped import Rows

_SLABS = 16  # of a large weight, for one row: on AMD's processors MKL spreads only a batch over threads


def _in_blocks(x: Tensor, weights: Tensor, counts: Tensor, owner: Tensor) -> Tensor:
    """Pads each expert's rows to whole blocks for one `bmm`. It copies weights, but its shapes are fixed."""
    rows, experts = len(x), len(weights)
    size, most = -(-rows // experts), min(rows, 2 * experts + 1)
    counts = torch.cat([counts, rows - counts.sum(0, keepdim=True)])
    blocks = (counts + size - 1) // size
    ends = blocks.cumsum(0)
    place = torch.arange(rows, device=x.device) + ((ends - blocks) * size - (counts.cumsum(0) - counts))[owner]
    expert = torch.searchsorted(ends, torch.arange(most, device=x.device), right=True).clamp(max=experts - 1)
    padded = x.new_zeros(most * size, x.shape[1]).index_copy(0, place, x).view(most, size, -1)
    return (padded @ weights[expert].mT).flatten(0, 1)[place]


@dataclass(frozen=True)
class DenseFormat(WeightFormat):
    out_features: int
    in_features: int
    usual_bits, calibrates, stacks = 16, False, True
    native_rows = 8

    @classmethod
    def plan(cls, shape: tuple[int, int], bits: float, effort: str) -> Self:
        return cls(*shape)

    def quantize(self, weight: Tensor, hessian: Tensor | None, seed: int = 0) -> QuantizedWeight:
        return QuantizedWeight(self, {"weight": weight.detach()}, 0.0)

    def quantize_stack(self, weights: Tensor, hessians: Sequence[Tensor | None], seed: int = 0) -> QuantizedWeight:
        return self.quantize(weights, None)

    def stored(self) -> dict[str, Tensor]:
        return {"weight": torch.empty(self.shape, device="meta")}

    def stored_stack(self, experts: int) -> dict[str, Tensor]:
        return {"weight": torch.empty(experts, *self.shape, device="meta")}

    def matmul(self, x: Tensor, tensors: Mapping[str, Tensor], bias: Tensor | None) -> Tensor:
        weight = tensors["weight"].to(x.dtype)
        one_row = x.is_cpu and x.dtype == torch.float32 and x.numel() == self.in_features
        if one_row and bias is None and weight.numel() >= 1 << 22 and not len(weight) % _SLABS:
            slabs = weight.unflatten(0, (_SLABS, -1)).mT
            return torch.bmm(x.reshape(1, -1).expand(_SLABS, 1, -1), slabs).view(*x.shape[:-1], -1)
        return F.linear(x, weight, None if bias is None else bias.to(x.dtype))

    def grouped_matmul(self, x: Tensor, tensors: Mapping[str, Tensor], bias: Tensor | None, rows: Rows) -> Tensor:
        weights, ends = tensors["weight"].to(x.dtype), rows.counts.cumsum(0)
        x = x if rows.gather is None else x[rows.gather.clamp(min=0) // rows.top_k]
        if not len(x):
            return x @ weights[0].T
        owner = torch.searchsorted(ends, torch.arange(len(x), device=x.device), right=True)
        live = (owner < len(weights))[:, None]
        x = x.where(live, 0)  # so that the gradient, too, is zero where `grouped_mm` writes nothing
        native = x.is_cuda and x.dtype == torch.bfloat16 and cards.card_of(x.device).arch // 10 in (9, 10)
        if native and not any(size % 8 for size in self.shape):
            y = F.grouped_mm(x, weights.mT, offs=ends.int())
        else:
            y = _in_blocks(x, weights, rows.counts.long(), owner)
        return (y if bias is None else y + bias.to(y.dtype)[owner.clamp(max=len(weights) - 1)]).where(live, 0)

    def cpu_product(self, tensors: Mapping[str, Tensor], bias: Tensor | None) -> Any:
        weight = tensors["weight"]
        fits = weight.shape[-2:] == self.shape and (bias is None or bias.shape == weight.shape[:-1])
        if not (
            fits
            and all(t is None or (t.is_cpu and t.dtype == torch.float32 and t.is_contiguous()) for t in (weight, bias))
        ):
            return None
        return native.Product("qkit_dense_product", *self.shape, weight, bias)

    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors["weight"].float()

    def joined(self, others: Sequence[WeightFormat]) -> tuple[WeightFormat, Sequence[str]] | None:
        return taller(self, others, 1, "weight")

    def split(self, axis: Axis, parts: int) -> Split:
        part = type(self)(*part_shape(self.shape, axis, parts))
        return Split(self, part, {"weight": Cut(1 if axis == "inputs" else 0)})


def unpacked(weight: Tensor) -> QuantizedWeight:
    """A dense matrix, for code that takes any format."""
    return DenseFormat(*weight.shape).quantize(weight, None)
