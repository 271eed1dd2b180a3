"""bitsandbytes' LLM.int8."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from qkit_blockwise import int8_linear, int8_vectorwise_quant
from torch import Tensor

from .base import Axis, Cut, QuantizedWeight, Split, WeightFormat, check_sizes, part_shape, taller


@dataclass(frozen=True)
class Int8Format(WeightFormat):
    """Tensors: `weight`, as one column so that its shape is not the dense one, and each row's scale `SCB`."""

    out_features: int
    in_features: int
    threshold: float = 6.0
    name, usual_bits, calibrates, frozen = "int8", 8, False, ("SCB",)

    def __post_init__(self) -> None:
        check_sizes(out_features=self.out_features, in_features=self.in_features)
        if not self.threshold >= 0:
            raise ValueError(f"threshold must be at least 0, got {self.threshold}")

    def encode(self, weight: Tensor) -> dict[str, Tensor]:
        codes, scales, _ = int8_vectorwise_quant(weight.detach().half())
        return {"weight": codes.reshape(-1, 1), "SCB": scales}

    def quantize(self, weight: Tensor, hessian: Tensor | None, seed: int = 0) -> QuantizedWeight:
        if (largest := weight.abs().max().item()) > torch.finfo(torch.float16).max:
            raise ValueError(f"weight must fit float16 to be stored in int8, got a magnitude of {largest:g}")
        return self.rounded(self.encode(weight), weight)

    def stored(self) -> dict[str, Tensor]:
        return {
            "weight": torch.empty(math.prod(self.shape), 1, dtype=torch.int8, device="meta"),
            "SCB": torch.empty(self.out_features, dtype=torch.float32, device="meta"),
        }

    def matmul(self, x: Tensor, tensors: Mapping[str, Tensor], bias: Tensor | None) -> Tensor:
        return int8_linear(x, tensors["weight"].view(self.shape), tensors["SCB"], bias, threshold=self.threshold)

    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors["weight"].view(self.shape) * (tensors["SCB"][:, None] / 127)

    def joined(self, others: Sequence[WeightFormat]) -> tuple[WeightFormat, Sequence[str]] | None:
        return taller(self, others, 1, "weight", "SCB")

    def split(self, axis: Axis, parts: int) -> Split:
        part = type(self)(*part_shape(self.shape, axis, parts), self.threshold)
        if axis == "experts":
            raise ValueError(f"{type(self).__name__} cannot hold experts")
        cuts = {"weight": Cut(1, self.shape)} if axis == "inputs" else {"weight": Cut(0), "SCB": Cut(0)}
        return Split(self, part, cuts)
