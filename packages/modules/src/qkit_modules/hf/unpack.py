"""Gives a quantized model dense layers again."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..layers import PackedModule, attribute


def _empty_twins(model: Any) -> dict[str, nn.Module]:
    """The modules that the architecture builds, on the meta device. A checkpoint must hold what they expect."""
    with torch.device("meta"):
        return dict(type(model)(model.config).named_modules())


def _fill(twin: Any, part: str, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
    weight = weight.mT if isinstance(twin, Conv1D) or (part and twin.is_transposed) else weight
    for key, tensor in {"weight": weight, "bias": bias}.items():
        if tensor is not None:
            setattr(twin, attribute(part, key), nn.Parameter(tensor.detach().to(dtype).contiguous(), False))


def restore_layers(model: Any, layers: Mapping[str, nn.Linear]) -> None:
    """Gives merged layers, each of which is an nn.Linear, the class that the architecture has there."""
    twins = _empty_twins(model)
    for name, layer in layers.items():
        _fill(twins[name], "", layer.weight, layer.bias, layer.weight.dtype)
        model.set_submodule(name, twins[name].train(layer.training))


@torch.no_grad()
def decode_layers(model: Any, dtype: torch.dtype) -> None:
    twins = _empty_twins(model)
    for name in [name for name, module in model.named_modules() if isinstance(module, PackedModule)]:
        module = model.get_submodule(name)
        for part, (format, _) in module.parts.items():
            weight, bias = format.dequantize(module.tensors(part)), getattr(module, attribute(part, "bias"))
            _fill(twins[name], part, weight, bias, dtype)
        model.set_submodule(name, twins[name].train(module.training))
