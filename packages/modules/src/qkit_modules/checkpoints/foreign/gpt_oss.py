"""The experts of gpt-oss, in MXFP4."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ...formats import QuantizedWeight
from ...formats.mxfp4 import MXFP4Format
from ...layers.bitsandbytes_keys import take
from .base import Container


class GptOss(Container):
    format = MXFP4Format

    def read(self, config: Mapping[str, Any], tensors: dict[str, Tensor]) -> dict[str, QuantizedWeight]:
        if (config.get("quantization_config") or {}).get("quant_method") != "mxfp4":
            return {}
        found = {}
        for name in [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]:
            blocks = tensors.pop(f"{name}_blocks")
            if blocks.dim() != 4:
                raise ValueError(f"{name}_blocks must have shape [experts, out, blocks, 16], got {list(blocks.shape)}")
            packed = {"weight": blocks, **take(tensors, f"{name}_", ("scales",))}
            found[name] = QuantizedWeight(MXFP4Format(blocks.shape[1], 32 * blocks.shape[2]), packed, math.nan)
        return found

    def config(self, format: Any, model_type: str, dense_layers: Sequence[str]) -> dict[str, Any] | None:
        if model_type != "gpt_oss" or format.in_features % 32:
            return None
        return {"quant_method": "mxfp4", "modules_to_not_convert": list(dense_layers)}

    def write(self, format: Any, name: str, tensors: Mapping[str, Tensor], stacked: bool) -> dict[str, Tensor] | None:
        tensors = format.as_stored(tensors)
        return {f"{name}_blocks": tensors["weight"], f"{name}_scales": tensors["scales"]} if stacked else None
