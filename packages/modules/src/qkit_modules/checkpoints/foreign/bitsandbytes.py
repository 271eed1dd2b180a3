"""bitsandbytes' checkpoints, in 4 and 8 bits."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ...formats import QuantizedWeight
from ...formats.four_bit import FP4Format, NF4Format
from ...formats.int8 import Int8Format
from ...layers.bitsandbytes_keys import read_4bit, read_int8, write_layer
from .base import Container


class _Bitsandbytes(Container):
    def write(self, format: Any, name: str, tensors: Mapping[str, Tensor], stacked: bool) -> dict[str, Tensor] | None:
        return None if stacked else {f"{name}.{key}": tensor for key, tensor in write_layer(format, tensors).items()}


class NF4(_Bitsandbytes):
    format: Any = NF4Format

    def read(self, config: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, QuantizedWeight]:
        """The tensors name their format, so the config adds nothing."""
        prefixes = [key.partition("weight.quant_state.")[0] for key in tensors if "weight.quant_state." in key]
        return {
            each.removesuffix("."): weight for each in prefixes if (weight := read_4bit(self.format, tensors, each))
        }

    def config(self, format: Any, model_type: str, dense_layers: Sequence[str]) -> dict[str, Any] | None:
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "bnb_4bit_quant_type": format.name,
            "bnb_4bit_use_double_quant": format.nested,
            "bnb_4bit_quant_storage": "uint8",
            "llm_int8_skip_modules": list(dense_layers),
        }


class FP4(NF4):
    format = FP4Format


class Int8(_Bitsandbytes):
    format = Int8Format

    def read(self, config: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, QuantizedWeight]:
        if not (settings := config.get("quantization_config") or {}).get("load_in_8bit"):
            return {}
        prefixes = [key.removesuffix("SCB") for key in tensors if key.rpartition(".")[2] == "SCB"]
        threshold = settings.get("llm_int8_threshold", 6.0)
        return {each.removesuffix("."): read_int8(threshold, tensors, each) for each in prefixes}

    def config(self, format: Any, model_type: str, dense_layers: Sequence[str]) -> dict[str, Any] | None:
        settings = {"llm_int8_threshold": float(format.threshold), "llm_int8_skip_modules": list(dense_layers)}
        return {"quant_method": "bitsandbytes", "load_in_8bit": True, **settings}
