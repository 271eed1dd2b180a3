"""bitsandbytes' NF4 and FP4."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from qkit_blockwise import QuantState, cpu_product, dequantize_4bit, grouped_matmul_4bit, matmul_4bit, quantize_4bit
from torch import Tensor

from .base import Axis, Cut, QuantizedWeight, Split, WeightFormat, check_sizes, part_shape, taller
from .grouped import Rows

NESTED_BLOCK = 256
STATE_KEYS = "absmax", "quant_map", "nested_absmax", "nested_quant_map"


@dataclass(frozen=True)
class FourBitFormat(WeightFormat):
    """Tensors: `weight`, `absmax` and `quant_map`; if `nested`, also `nested_absmax`, `_quant_map` and `_offset`."""

    out_features: int
    in_features: int
    blocksize: int = 64
    nested: bool = False
    calibrates, stacks, frozen = False, True, (*STATE_KEYS, "nested_offset")
    native_rows = 96

    def __post_init__(self) -> None:
        check_sizes(out_features=self.out_features, in_features=self.in_features, blocksize=self.blocksize)
        if self.blocksize not in [32 << i for i in range(8)]:
            raise ValueError(f"blocksize must be a power of two from 32 to 4096, got {self.blocksize}")

    def quantize(self, weight: Tensor, hessian: Tensor | None, seed: int = 0) -> QuantizedWeight:
        packed, state = quantize_4bit(weight.detach(), None, None, self.blocksize, self.nested, self.name)
        if weight.dim() == 3:  # one run of codes for the whole stack, whose first axis tells the number of experts
            packed = packed.view(len(weight), -1, 1)
        return self.rounded(tensors_of(packed, state), weight)

    def quantize_stack(self, weights: Tensor, hessians: Sequence[Tensor | None], seed: int = 0) -> QuantizedWeight:
        self.stored_stack(len(weights))
        return self.quantize(weights, None)

    def _stored(self, *experts: int) -> dict[str, Tensor]:
        blocks = -(-math.prod((*experts, *self.shape)) // self.blocksize)
        floats = {"absmax": (blocks,), "quant_map": (16,)}
        codes = {"weight": (*experts, -(-math.prod(self.shape) // 2), 1)}
        if self.nested:
            codes["absmax"] = floats.pop("absmax")
            floats |= {
                "nested_absmax": (-(-blocks // NESTED_BLOCK),),
                "nested_quant_map": (256,),
                "nested_offset": (1,),
            }
        kinds = (codes, torch.uint8), (floats, torch.float32)
        return {
            key: torch.empty(shape, dtype=kind, device="meta") for each, kind in kinds for key, shape in each.items()
        }

    def stored(self) -> dict[str, Tensor]:
        return self._stored()

    def stored_stack(self, experts: int) -> dict[str, Tensor]:
        if math.prod(self.shape) % 2:
            raise ValueError(f"an expert must have an even number of weights in {self.name}, got {list(self.shape)}")
        return self._stored(experts)

    def quant_state(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> tuple[Tensor, QuantState]:
        """The codes and their state, as qkit-blockwise takes them."""
        packed = tensors["weight"]
        shape = (*packed.shape[:-2], *self.shape)
        state = QuantState(tensors["absmax"], shape, tensors["quant_map"], self.blocksize, self.name, dtype)
        if self.nested:
            inner = tensors["nested_absmax"], None, tensors["nested_quant_map"], NESTED_BLOCK, None, torch.float32
            state.state2, state.offset = QuantState(*inner), tensors["nested_offset"][0]
        return (packed if packed.dim() == 2 else packed.flatten(0, 1)), state

    def matmul(self, x: Tensor, tensors: Mapping[str, Tensor], bias: Tensor | None) -> Tensor:
        return matmul_4bit(x, *self.quant_state(tensors, x.dtype), bias=bias)

    def grouped_matmul(self, x: Tensor, tensors: Mapping[str, Tensor], bias: Tensor | None, rows: Rows) -> Tensor:
        weight = self.quant_state(tensors, x.dtype)
        return grouped_matmul_4bit(x, *weight, rows.counts, gather=rows.gather, top_k=rows.top_k, bias=bias)

    def cpu_product(self, tensors: Mapping[str, Tensor], bias: Tensor | None) -> Any:
        return cpu_product(*self.quant_state(tensors, torch.float32), bias)

    def dequantize(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return dequantize_4bit(*self.quant_state(tensors, torch.float32))

    def joined(self, others: Sequence[WeightFormat]) -> tuple[WeightFormat, Sequence[str]] | None:
        return (
            None
            if self.nested
            else taller(self, others, self.blocksize // math.gcd(self.in_features, self.blocksize), "weight", "absmax")
        )

    def split(self, axis: Axis, parts: int) -> Split:
        """Nested scales are decoded, which changes no weight: their blocks would straddle the cuts."""
        out_features, in_features = part_shape(self.shape, axis, parts, (1, self.blocksize))
        if parts > 1 and out_features * in_features % self.blocksize:
            rule = f"each part's matrices must be whole blocks of {self.blocksize} weights"
            raise ValueError(f"{rule}, got {[out_features, in_features]}: use another number of ranks or format")

        def unnested(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
            codes = tensors["absmax"]
            scales = tensors["nested_absmax"].repeat_interleave(NESTED_BLOCK)[: len(codes)]
            absmax = tensors["nested_quant_map"][codes.int()] * scales + tensors["nested_offset"]
            return {"weight": tensors["weight"], "absmax": absmax, "quant_map": tensors["quant_map"]}

        by_row = axis == "inputs" and not in_features % self.blocksize
        cuts = dict.fromkeys(("weight", "absmax"), Cut(1, (out_features, -1)) if by_row else Cut(0))
        part = replace(self, out_features=out_features, in_features=in_features, nested=False)
        return Split(self, part, cuts, unnested if self.nested else dict)


class NF4Format(FourBitFormat):
    name = "nf4"


class FP4Format(FourBitFormat):
    name = "fp4"


def tensors_of(packed: Tensor, state: Any) -> dict[str, Tensor]:
    tensors = {"weight": packed, "absmax": state.absmax, "quant_map": state.code.clone()}
    if state.nested:
        inner, offset = state.state2, state.offset.reshape(1)
        tensors |= {"nested_absmax": inner.absmax, "nested_quant_map": inner.code.clone(), "nested_offset": offset}
    return tensors
