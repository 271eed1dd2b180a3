"""The layers that need no calibration. Each is built like an nn.Linear, and quantizes a dense weight that it loads."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..formats import QuantizedWeight, WeightFormat
from ..formats.four_bit import FourBitFormat, FP4Format, NF4Format
from ..formats.int8 import Int8Format
from ..formats.mxfp4 import MXFP4Format
from .bitsandbytes_keys import read_4bit, read_int8, write_layer
from .linear import QuantizedLinear
from .packed import PackedModule, autocast

Device = torch.device | str | None


class Rounding(PackedModule):
    """Holds one weight, and quantizes a dense one that it loads."""

    # Whether `state_dict` has bitsandbytes' keys. In a transformers model it cannot: they name no attribute.
    bnb_keys = False

    format: WeightFormat
    weight: Tensor

    def _exported(self) -> dict[str, Tensor]:
        return write_layer(self.format, self.tensors())

    def _imported(self, entries: dict[str, Tensor]) -> QuantizedWeight | None:
        """Takes the packed weight out of this layer's entries of a state dict, if they have bitsandbytes' keys."""
        return None

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.bnb_keys and not self.weight.is_meta:
            for name in self.tensors():
                del destination[prefix + name]
            destination.update({prefix + key: tensor for key, tensor in self._exported().items()})

    def _translated(self, entries: dict[str, Tensor]) -> dict[str, Tensor]:
        """This layer's entries of a state dict, with bitsandbytes' keys or a dense weight turned into its tensors."""
        if found := self._imported(entries):
            if found.format != self.format:
                raise ValueError(f"weight must be stored as {self.format}, got {found.format}")
            return entries | found.tensors
        weight = entries.get("weight")
        if weight is not None and weight.is_floating_point() and weight.shape == self.format.shape:
            return entries | (self.format.stored() if weight.is_meta else self.format.quantize(weight, None).tensors)
        return entries

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        entries = {key.removeprefix(prefix): tensor for key, tensor in state_dict.items() if key.startswith(prefix)}
        try:
            entries = self._translated(entries)
        except (TypeError, ValueError) as error:
            rest[-1].append(f"{prefix}{error}")
            return
        super()._load_from_state_dict({prefix + key: tensor for key, tensor in entries.items()}, prefix, *rest)


class _RoundedLinear(Rounding, QuantizedLinear):
    def _start(self, format: WeightFormat, bias: bool, device: Device) -> None:
        dense = nn.Linear(format.shape[1], format.shape[0], bias, device)
        tensors = format.stored() if dense.weight.is_meta else format.quantize(dense.weight, None).tensors
        QuantizedLinear.__init__(self, format, tensors, dense.bias)

    @classmethod
    def from_packed(cls, format: WeightFormat, tensors: Mapping[str, Tensor], bias: Tensor | None = None) -> Self:
        layer = cls.__new__(cls)
        QuantizedLinear.__init__(layer, format, tensors, bias)
        return layer


class MXFP4Linear(_RoundedLinear):
    """A linear layer in MXFP4, at 4.25 bits a weight."""

    serves = MXFP4Format

    def __init__(self, in_features: int, out_features: int, bias: bool = True, device: Device = None) -> None:
        self._start(MXFP4Format(out_features, in_features), bias, device)


def four_bit_kind(quant_type: str) -> type[FourBitFormat]:
    if quant_type not in ("nf4", "fp4"):
        raise ValueError(f"quant_type must be 'nf4' or 'fp4', got {quant_type!r}")
    return NF4Format if quant_type == "nf4" else FP4Format


class Linear4bit(_RoundedLinear, nn.Linear):
    """bitsandbytes' layer in NF4 or FP4, with its arguments and the keys of its state dict.

    Args:
        compute_dtype: What x is cast to for the product; by default its own dtype, which the result always has.
        compress_statistics: Quantize the scales too, which saves 0.37 bits a weight.
        quant_storage: The dtype as which the state dict presents the packed bytes.
    """

    serves = FourBitFormat
    format: FourBitFormat
    bias: Any
    compute_dtype: torch.dtype | None = None
    quant_storage = torch.uint8
    _is_hf_initialized = True  # transformers would fill the weight of any other nn.Linear with random numbers

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        kind = four_bit_kind(quant_type)
        if compute_dtype not in (None, torch.float32, torch.float16, torch.bfloat16):
            raise ValueError(f"compute_dtype must be None, float32, float16 or bfloat16, got {compute_dtype}")
        if (size := (input_features * output_features + 1) // 2) % quant_storage.itemsize:
            raise ValueError(f"quant_storage must divide the weight's {size} bytes, got {quant_storage}")
        self._start(kind(output_features, input_features, nested=bool(compress_statistics)), bias, device)
        self.compute_dtype, self.quant_storage, self.bnb_keys = compute_dtype, quant_storage, True

    @property
    def is_plain(self) -> bool:
        return type(self) in (Linear4bit, LinearNF4, LinearFP4) and self.compute_dtype is None

    def reset_parameters(self) -> None:
        self.load_state_dict(nn.Linear(self.in_features, self.out_features, self.bias is not None).state_dict())

    def _product(self, x: Tensor) -> Tensor:
        if self.compute_dtype in (None, x.dtype):
            return self.format.matmul(x, self.tensors(), self.bias)
        return self.format.matmul(x.to(self.compute_dtype), self.tensors(), self.bias).to(x.dtype)

    def _exported(self) -> dict[str, Tensor]:
        return super()._exported() | {"weight": self.weight.view(-1).view(self.quant_storage)[:, None]}

    def _imported(self, entries: dict[str, Tensor]) -> QuantizedWeight | None:
        return read_4bit(type(self.format), entries)


class LinearNF4(Linear4bit):
    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        settings = compute_dtype, compress_statistics, "nf4", quant_storage, device
        super().__init__(input_features, output_features, bias, *settings)


class LinearFP4(Linear4bit):
    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        settings = compute_dtype, compress_statistics, "fp4", quant_storage, device
        super().__init__(input_features, output_features, bias, *settings)


class Linear8bitLt(_RoundedLinear):
    """bitsandbytes' LLM.int8 layer, with its arguments and the keys of its state dict.

    Args:
        has_fp16_weights: Keep a float weight that trains, and quantize it on every call. This saves no memory.
        threshold: Input columns with a magnitude of this or more are multiplied in floating point; 0 for none.
        index: It is only kept, as in bitsandbytes.
    """

    serves = Int8Format
    format: Int8Format
    has_fp16_weights = False
    index: int | None = None
    state = SimpleNamespace()  # accelerate knows this class by its name, and clears bitsandbytes' caches here

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        has_fp16_weights: bool = True,
        threshold: float = 0.0,
        device: Device = None,
        index: int | None = None,
    ) -> None:
        self._start(Int8Format(output_features, input_features, threshold), bias, device)
        self.has_fp16_weights, self.bnb_keys, self.index = has_fp16_weights, not has_fp16_weights, index
        if has_fp16_weights:
            del self.weight, self.SCB, self.parts[""]
            self.weight = nn.Linear(input_features, output_features, False, device).weight

    @property
    def is_plain(self) -> bool:
        return type(self) is Linear8bitLt and not self.has_fp16_weights

    def tensors(self, part: str = "") -> dict[str, Tensor]:
        return self.format.encode(self.weight) if self.has_fp16_weights else super().tensors(part)

    def _imported(self, entries: dict[str, Tensor]) -> QuantizedWeight | None:
        return read_int8(self.format.threshold, entries) if {"weight_format", "SCB"} <= entries.keys() else None

    def _translated(self, entries: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.has_fp16_weights and "SCB" in entries:
            raise ValueError("weight is quantized, so the layer must have has_fp16_weights=False")
        return entries if self.has_fp16_weights else super()._translated(entries)

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x := autocast(x))
        if self.weight.requires_grad and torch.is_grad_enabled():  # adds zero, and the dense layer's weight gradient
            y = y + F.linear(x.detach(), (self.weight - self.weight.detach()).to(x.dtype))
        return y
